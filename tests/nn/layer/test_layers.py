"""What the op table can't show: layers' parameters, defaults, state and refusals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import autopar
from autopar import Tensor, nn, ops
from autopar.common.initializer import initializer

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def ones(*shape):
    return Tensor(np.ones(shape, np.float32))


def shapes(layer):
    return {name: parameter.shape for name, parameter in layer.parameters_and_names()}


@pytest.mark.parametrize(
    ("make", "weight", "before", "after"),
    [
        (lambda: nn.Conv1d(4, 6, 3, 2), (6, 4, 1, 3), (2, 4, 7), (2, 6, 4)),
        (lambda: nn.Conv1d(4, 6, 3, 1, "pad", 2), (6, 4, 1, 3), (2, 4, 7), (2, 6, 9)),
        (lambda: nn.Conv2d(4, 6, 3, group=2), (6, 2, 3, 3), (2, 4, 5, 6), (2, 6, 5, 6)),
        (
            lambda: nn.Conv2d(4, 6, (3, 2), pad_mode="valid", dilation=2),
            (6, 4, 3, 2),
            (2, 4, 5, 6),
            (2, 6, 1, 4),
        ),
        (lambda: nn.Conv2d(4, 6, 3, 2, data_format="NHWC"), (6, 3, 3, 4), (2, 5, 6, 4), (2, 3, 3, 6)),
        (
            lambda: nn.Conv3d(1, 2, 2, pad_mode="pad", padding=1),
            (2, 1, 2, 2, 2),
            (1, 1, 2, 3, 4),
            (1, 2, 3, 4, 5),
        ),
        (lambda: nn.Conv1dTranspose(4, 6, 3, 2), (4, 6, 1, 3), (2, 4, 5), (2, 6, 10)),
        (
            lambda: nn.Conv2dTranspose(4, 6, 4, 2, "pad", 1, group=2),
            (4, 3, 4, 4),
            (2, 4, 3, 5),
            (2, 6, 6, 10),
        ),
        (lambda: nn.Conv2dTranspose(4, 6, (3, 1), 2, "valid"), (4, 6, 3, 1), (2, 4, 3, 5), (2, 6, 7, 10)),
        (
            lambda: nn.Conv3dTranspose(2, 3, 3, 2, "pad", 1, output_padding=1),
            (2, 3, 3, 3, 3),
            (1, 2, 1, 2, 3),
            (1, 3, 2, 4, 6),
        ),
    ],
)
def test_convolution_shapes(make, weight, before, after):
    layer = make()
    assert shapes(layer) == {"weight": weight}
    assert layer(ones(*before)).shape == after


def test_strided_convolution_with_a_bias(mode):
    layer = nn.Conv2d(2, 2, 3, 2, "pad", 1, has_bias=True, weight_init="ones", bias_init=0.5)
    expected = np.array([[8, 12, 8], [12, 18, 12], [8, 12, 8]]) + 0.5
    assert_array_equal(layer(ones(2, 2, 5, 5)).asnumpy(), np.broadcast_to(expected, (2, 2, 3, 3)))


def test_a_tie_in_max_pooling_goes_to_the_first(mode):
    x = Tensor([[[[0.0, 1, 2, 2], [1, 1, 2, 2]]]])
    assert_array_equal(autopar.grad(nn.MaxPool2d(2, 2))(x).asnumpy(), [[[[0, 1, 1, 0], [0, 0, 0, 0]]]])


def test_pooling_takes_a_format_fourth():
    assert nn.AvgPool2d(2, 2, "valid", "NHWC")(ones(1, 4, 6, 3)).shape == (1, 2, 3, 3)


def test_batch_norm_moves_its_statistics_once_a_step_and_only_in_training(mode):
    layer, x = nn.BatchNorm2d(3), normal(4, 3, 2, 2) + 5
    assert [parameter.name for parameter in layer.trainable_params()] == ["gamma", "beta"]
    assert_allclose(layer(Tensor(x)).asnumpy(), x / np.sqrt(1 + 1e-5), rtol=1e-6)
    autopar.grad(layer.set_train())(Tensor(x))
    mean, variance = 0.1 * x.mean((0, 2, 3)), 0.9 + 0.1 * x.var((0, 2, 3), ddof=1)
    expected = (x - mean[:, None, None]) / np.sqrt(variance[:, None, None] + 1e-5)
    assert_allclose(layer.set_train(False)(Tensor(x)).asnumpy(), expected, rtol=1e-5)
    assert_allclose(layer.moving_variance.asnumpy(), variance, rtol=1e-5)


def test_statistics_carry_no_gradient(mode):
    gradient = autopar.grad(lambda x: ops.LayerNorm()(x, ones(4), ones(4))[1:])(Tensor(normal(3, 4)))
    assert not gradient.asnumpy().any()


def test_softmax_cross_entropy_has_mindspores_gradient_for_any_labels(mode):
    gradient = autopar.grad(nn.SoftmaxCrossEntropyWithLogits())(ones(2, 4), ones(2, 4))
    assert_allclose(gradient.asnumpy(), np.full((2, 4), -0.75))


def test_the_mean_loss_is_over_the_labels_that_count(mode):
    loss = nn.CrossEntropyLoss()(ones(3, 4), Tensor([1, -100, 2]))
    assert loss.item() == pytest.approx(np.log(4))


def test_a_loss_of_ones_own(mode):
    class Weighted(nn.loss.loss._Loss):
        def construct(self, logits, labels):
            return self.get_loss(logits - labels, Tensor([1.0, 3.0]))

    assert [Weighted(way)(3 * ones(2), ones(2)).tolist() for way in ("mean", "sum", None)] == [4, 8, [2, 6]]


@pytest.mark.parametrize(
    "make", [lambda: nn.Dropout(0.8), lambda: nn.Dropout(p=0.2), lambda: nn.Dropout1d(0.2)]
)
def test_dropout_keeps_its_share_and_draws_anew(mode, make):
    layer, x = make(), ones(40, 100, 2)
    assert (layer(x).asnumpy() == 1).all()
    first, second = (layer.set_train()(x).asnumpy() for _ in range(2))
    assert set(np.unique(first)) == {0, 1.25}
    assert (first > 0).mean() == pytest.approx(0.8, abs=0.03)
    assert (first != second).mean() == pytest.approx(0.32, abs=0.03)


def test_dropout_masks():
    output, mask = ops.Dropout(0.5)(ones(50, 7))
    assert_array_equal(output.asnumpy(), 2 * mask.asnumpy(), strict=True)
    packed = ops.DropoutGenMask()((50, 7), Tensor(0.25))
    bits = np.unpackbits(packed.asnumpy(), bitorder="little")
    assert packed.shape == (48,) and bits.mean() == pytest.approx(0.25, abs=0.08)
    assert_array_equal(
        ops.DropoutDoMask()(ones(50, 7), packed, Tensor(0.25)).asnumpy().ravel(), 4 * bits[:350]
    )


def test_a_seed_fixes_dropout(mode):
    draws = [ops.Dropout(0.5, 3)(ones(99))[0].tolist() for _ in range(2)]
    assert draws[0] == draws[1] != ops.Dropout(0.5, 4)(ones(99))[0].tolist()
    seeded = autopar.jit(lambda x: ops.dropout(x, seed=1))
    assert seeded(ones(99)).tolist() == seeded(ones(99)).tolist()


@pytest.mark.parametrize("shape", [(4,), (2, 4), (2, 3, 4)])
@pytest.mark.parametrize("pinned", [False, True])
def test_dense(mode, shape, pinned):
    weight, bias, x = normal(5, 4), normal(5), normal(*shape)
    layer = nn.Dense(4, 5, Tensor(weight), Tensor(bias), activation="relu")
    layer.matmul.shard(((1, 1), (1, 1)) if pinned else None)
    assert_allclose(layer(Tensor(x)).asnumpy(), np.maximum(x @ weight.T + bias, 0), atol=1e-6)


def test_to_float_computes_in_half_and_keeps_the_weights(mode):
    net = nn.SequentialCell(
        nn.Conv2d(1, 2, 3, has_bias=True, weight_init="he_normal"), nn.BatchNorm2d(2), nn.PReLU(2), nn.MaxPool2d(2),
        nn.GroupNorm(1, 2), nn.AvgPool2d(2), nn.Flatten(), nn.Dense(8, 4, "he_normal"),
        nn.LayerNorm((4,)), nn.RMSNorm(4),
    ).set_train()  # fmt: skip
    x = Tensor(normal(3, 1, 4, 4))
    single, half = net(x), net.to_float(autopar.float16)(x)
    assert half.dtype is autopar.float16
    assert {parameter.dtype for parameter in net.get_parameters()} == {autopar.float32}
    assert_allclose(half.asnumpy(), single.asnumpy(), atol=2e-2)
    assert nn.Embedding(3, 2).to_float(autopar.float16)(Tensor([1])).dtype is autopar.float16


@pytest.mark.parametrize("table", [lambda: "ones", lambda: ones(4, 2), lambda: initializer(1, (4, 2))])
@pytest.mark.parametrize("use_one_hot", [False, True])
def test_the_padding_row_starts_at_zero(mode, table, use_one_hot):
    layer = nn.Embedding(4, 2, use_one_hot, table(), padding_idx=2)
    assert layer(Tensor([[2, 3]])).tolist() == [[[0, 0], [1, 1]]]


def test_the_functions_padding_row_gets_no_gradient(mode):
    gradient = autopar.grad(lambda table: ops.embedding(Tensor([0, 2, 0]), table, -1))(ones(3, 1))
    assert gradient.tolist() == [[2], [0], [0]]


def test_embedding_lookup_clips_rows(mode):
    layer = nn.EmbeddingLookup(2, 2, Tensor([[3.0, 4], [0.3, 0.4]]), max_norm=1.0)
    assert_allclose(layer(Tensor([0, 1, 7])).asnumpy(), [[0.6, 0.8], [0.3, 0.4], [0, 0]], rtol=1e-6)


@pytest.mark.parametrize(
    ("operator", "expected"), [("SUM", [-7, 0, 4]), ("MEAN", [-1.75, 0, 4]), ("MAX", [-1, 0, 4])]
)
def test_fields(mode, operator, expected):
    layer = nn.MultiFieldEmbeddingLookup(4, 1, 3, Tensor([[-1.0], [-2], [3], [4]]), operator=operator)
    found = layer(Tensor([[0, 1, 2, 3]]), Tensor([[1.0, 3, 0, 1]]), Tensor([[0, 0, 0, 2]]))
    assert found.asnumpy().ravel().tolist() == expected


@pytest.mark.parametrize(("time", "merged"), [(1, None), (1, 0), (0, 1), (-2, 0)])
def test_time_distributed(mode, time, merged):
    dense, x = nn.Dense(4, 5), Tensor(normal(2, 3, 4))
    assert_allclose(nn.TimeDistributed(dense, time, merged)(x).asnumpy(), dense(x).asnumpy(), atol=1e-6)


def test_small_layers(mode):
    assert_array_equal(nn.Range(1, 8, 2)().asnumpy(), np.array([1, 3, 5, 7], np.int32), strict=True)
    assert nn.L1Regularizer(0.5)(Tensor([[1, -2], [-3, 4]])).item() == 5
    assert nn.Flatten()(ones(2, 3, 4)).shape == (2, 12)
    assert nn.Flatten()(ones(2)).shape == (2, 1)
    assert nn.Identity()(ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 3, padding=1), ValueError, "'padding' must be zero"),
        (lambda: nn.Conv2d(3, 4, 3, group=2), ValueError, "2 groups"),
        (lambda: nn.Conv2d(3, 4, 2.0), TypeError, "'kernel_size' should be int"),
        (lambda: nn.Conv2d(3, 4, 3, stride=0), ValueError, "'stride' should be at least 1"),
        (lambda: nn.Conv2d(3, 4, 3)(ones(1, 2, 5, 5)), ValueError, "has 2 channels"),
        (lambda: nn.Conv2d(3, 4, 3)(ones(3, 5, 5)), ValueError, "4 dimensions"),
        (lambda: nn.MaxPool2d(2, pad_mode="full"), ValueError, "'pad_mode' should be one of"),
        (lambda: nn.MaxPool2d(3)(ones(1, 1, 2, 2)), ValueError, "doesn't fit"),
        (lambda: ops.MaxPool(2)(Tensor(np.ones((1, 1, 2, 2), np.int16))), TypeError, "floats"),
        (lambda: nn.BatchNorm2d(3)(ones(2, 4, 2, 2)), ValueError, r"shape \(4,\)"),
        (lambda: nn.BatchNorm2d(3, momentum=2.0), ValueError, "'momentum'"),
        (lambda: nn.LayerNorm(4), TypeError, "'normalized_shape'"),
        (lambda: nn.LayerNorm((3, 4))(ones(2, 3, 4)), ValueError, "'begin_params_axis'"),
        (lambda: nn.GroupNorm(2, 3), ValueError, "2 groups"),
        (lambda: nn.Dense(2, 3, ones(2, 3)), ValueError, r"\(3, 2\)"),
        (lambda: nn.Dense(2, 3, activation="rellu"), KeyError, "no activation 'rellu'"),
        (lambda: nn.Dropout(0.0), ValueError, "'keep_prob'"),
        (lambda: nn.Pad(((0, 0), (-1, -1)))(ones(3, 3)), ValueError, "negative"),
        (lambda: nn.Pad(((0, 0), (1, 0)))(ones(3)), ValueError, "a pair for each axis"),
        (lambda: nn.Pad([(1, 1)]), TypeError, "tuple"),
        (lambda: nn.Pad(((2, 2),), "REFLECT")(ones(2)), ValueError, "too short"),
        (lambda: ops.ResizeBilinear((0, 2)), ValueError, "'size'"),
        (lambda: nn.MSELoss("average"), ValueError, "'reduction'"),
        (lambda: nn.CrossEntropyLoss()(ones(2, 3), Tensor([0, 3])), IndexError, "index 3"),
        (lambda: nn.CrossEntropyLoss()(ones(2, 3), ones(2)), TypeError, "integers"),
        (lambda: nn.SoftmaxCrossEntropyWithLogits()(ones(2, 3), Tensor([0, 1])), ValueError, "don't fit"),
        (lambda: nn.Embedding(3, 2)(Tensor([3])), IndexError, "index 3"),
        (lambda: nn.LSTM(2, 3)(ones(4, 1, 2), ones(1, 1, 3)), TypeError, "'hx'"),
    ],
)
def test_refusals(mode, call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_own_gradients_hold_under_a_tensor_condition():
    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.norm, self.loss = nn.BatchNorm1d(3), nn.SoftmaxCrossEntropyWithLogits(sparse=True)

        def construct(self, x, labels):
            if x.sum() > 0:
                return self.loss(self.norm(x), labels)
            return x.sum(1)

    found, x = [], normal(4, 3) + 3
    for mode in (autopar.GRAPH_MODE, autopar.PYNATIVE_MODE):
        autopar.set_context(mode=mode)
        net = Net().set_train()
        found.append(autopar.grad(net)(Tensor(x), Tensor([0, 2, 1, 1])).asnumpy())
        assert_allclose(net.norm.moving_mean.asnumpy(), 0.1 * x.mean(0), rtol=1e-5)
    assert_allclose(*found, atol=1e-5)


@pytest.mark.parametrize(("dtype", "worst"), [(np.float16, 24 * np.log(2)), (np.float32, 12 * np.log(10))])
def test_certain_predictions_have_finite_losses(mode, dtype, worst):
    losses = nn.BCELoss(reduction="none")(
        Tensor(np.array([0, 1, 0, 1], dtype)), Tensor(np.array([0, 1, 1, 0], dtype))
    )
    assert_allclose(losses.asnumpy(), [0, 0, worst, worst], rtol=1e-3)


def test_layers_keep_their_settings_as_mindspore_s_do():
    conv, norm = (
        nn.Conv2d(1, 1, 3, pad_mode="pad", padding=1, bias_init="ones"),
        nn.BatchNorm2d(1, momentum=0.75),
    )
    assert (conv.kernel_size, conv.padding, conv.bias_init) == ((3, 3), 1, "ones")
    assert (norm.momentum, norm.gamma_init, nn.MaxPool2d().pad_mode) == (0.25, "ones", "VALID")
    assert list(shapes(nn.Conv2d(1, 1, 3, weight_init=conv.weight))) == ["weight"]


@pytest.mark.parametrize("mode", ["pynative"], indirect=True)
@pytest.mark.parametrize("dtype", [autopar.float16, autopar.bfloat16])
def test_a_16_bit_batch_norm_s_averages_move_and_load(mode, dtype, tmp_path):
    layer = nn.BatchNorm1d(2, momentum=0.9999, dtype=dtype).set_train()
    for _ in range(3):
        assert layer(ones(4, 2).astype(dtype)).dtype == dtype
    assert_allclose(layer.moving_variance.asnumpy(), 0.9999**3, 1e-6)
    narrow = [{"name": name, "data": Tensor([2, 3], dtype)} for name in layer.parameters_dict()]
    autopar.save_checkpoint(narrow, path := str(tmp_path / "narrow.ckpt"))
    autopar.load_param_into_net(layer, autopar.load_checkpoint(path))
    assert_array_equal(layer.moving_variance.asnumpy(), np.float32([2, 3]), strict=True)
