"""Defaults, argument order and values that are MindSpore 2.10's. The expected numbers were recorded from it."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import autopar
from autopar import Parameter, Tensor, amp, nn, ops


def counting(*shape):
    return Tensor(np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape))


@pytest.mark.parametrize(
    ("make", "fan_in"),
    [
        (lambda: nn.Dense(9, 400), 9),
        (lambda: nn.Conv1d(4, 400, 3, has_bias=True), 12),
        (lambda: nn.Conv2d(4, 400, 2, group=2, has_bias=True), 8),
        (lambda: nn.Conv2d(3, 400, 2, has_bias=True, data_format="NHWC"), 12),
        (lambda: nn.Conv3d(2, 400, 2, has_bias=True), 16),
        (lambda: nn.Conv2dTranspose(2, 400, 2, has_bias=True), 1600),
        (lambda: nn.MultiheadAttention(200, 2).out_proj, 200),
    ],
)
def test_weights_and_biases_start_uniform_by_fan_in(make, fan_in):
    autopar.set_seed(0)
    layer, bound = make(), fan_in**-0.5
    for parameter in (layer.weight, layer.bias):
        assert stats.kstest(parameter.asnumpy().ravel(), stats.uniform(-bound, 2 * bound).cdf).pvalue > 0.001


def test_the_positions_of_arguments():
    assert nn.Dropout(0.9, 0.2).p == 0.2
    assert (
        nn.Conv1d(1, 1, 1, 1, "same", 0, 1, 1, False, None, None, autopar.float16).weight.dtype
        is autopar.float16
    )
    layer = nn.Conv3dTranspose(1, 1, 3, 2, "pad", 1, 1, 1, 1, True)
    assert (layer(counting(1, 1, 2, 2, 2)).shape, layer.bias.shape) == ((1, 1, 4, 4, 4), (1,))


def sparse_loss(reduction):
    return nn.SoftmaxCrossEntropyWithLogits(True, reduction)


VALUES = {
    "output_padding": lambda: nn.Conv2dTranspose(1, 1, 3, 2, "pad", 1, (1, 0), 1, 1, True, "ones", "ones")(
        counting(1, 1, 2, 2)
    ),
    "BCELoss": lambda: nn.BCELoss()(Tensor([0.25, 0.5]), Tensor([1.0, 0.0])),
    "classes last": lambda: sparse_loss("mean")(counting(2, 2, 2), Tensor([[0, 1], [1, 1]], autopar.int32)),
    "same in 3-D": lambda: nn.AvgPool3d(2, 2, "same")(counting(1, 1, 2, 3, 3)),
    "same in 2-D": lambda: nn.AvgPool2d(2, 2, "same")(counting(1, 1, 3, 3)),
    "no batch": lambda: nn.MaxPool1d(2)(counting(2, 3)),
}
EXPECTED_VALUES = {
    # PyTorch's: 2.10 on a CPU leaves the last row at zero.
    "output_padding": [[[[2.0, 4.0, 3.0], [5.0, 11.0, 7.0], [4.0, 8.0, 5.0], [4.0, 8.0, 5.0]]]],
    "BCELoss": 1.039721,
    "classes last": 0.563262,
    "same in 3-D": [[[[[7.5, 4.5], [6.0, 3.375]]]]],
    "same in 2-D": [[[[3.0, 4.5], [7.5, 9.0]]]],
    "no batch": [[2.0, 3.0], [5.0, 6.0]],
}


@pytest.mark.parametrize("name", VALUES)
def test_layer(name, mode):
    assert_allclose(VALUES[name]().asnumpy(), np.float32(EXPECTED_VALUES[name]), rtol=1e-5, strict=True)


def decay():
    return nn.ExponentialDecayLR(0.5, 0.5, 1)


OPTIMIZERS = {
    "SGD spares gamma": lambda p: nn.SGD(p, 0.1, weight_decay=0.5),
    "FTRL decays gamma": lambda p: nn.FTRL(p, 0.1, 0.1, weight_decay=0.5),
    "AMSGrad": lambda p: nn.Adam(p, 0.1, beta2=0.5, use_amsgrad=True),
    "AdaFactor with a list": lambda p: nn.AdaFactor(p, [0.1, 0.2, 0.3], relative_step=False),
    "scheduled decay": lambda p: nn.AdamWeightDecay([{"params": p}], 0.1, weight_decay=decay()),
}
EXPECTED_WEIGHTS = {
    "SGD spares gamma": [1.87, -3.15],
    "FTRL decays gamma": [1.50819, -1.919],
    "AMSGrad": [1.781844, -3.3],
    "AdaFactor with a list": [1.955543, -3.0951],
    "scheduled decay": [0.874228, -3.963106],
}


def after_three_steps(make):
    weight = Parameter(Tensor([2.0, -3.0]), "gamma")
    optimizer = make([weight])
    for size in (1.0, 0.1, 0.2):
        optimizer((Tensor([size, 0.5]),))
    return weight


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name, mode):
    assert_allclose(after_three_steps(OPTIMIZERS[name]).asnumpy(), EXPECTED_WEIGHTS[name], rtol=1e-4)


def test_a_scheduled_penalty_is_that_of_each_step():
    weight = after_three_steps(lambda p: nn.SGD([{"params": p}], 1.0, weight_decay=decay()))
    assert weight[0].item() == pytest.approx(((2 * 0.5 - 1) * 0.75 - 0.1) * 0.875 - 0.2)


def test_what_a_script_reads_of_an_optimizer():
    optimizer = nn.SGD([Parameter(Tensor(1.0), "w")], [0.5, 0.25], weight_decay=0.5, loss_scale=4.0)
    optimizer((Tensor(1.0),))
    assert optimizer.learning_rate(optimizer.global_step).tolist() == [0.25]
    assert optimizer.get_weight_decay().item() == 2
    with pytest.raises(AttributeError, match="a Cell of the step"):
        optimizer.weight_decay = 0.0


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda p: nn.LazyAdam(p, 0.1), [0.9, 0.92559, 1]),
        (lambda p: nn.FTRL(p, 0.1, 0.1), [0.60314, 0.60314, 1]),
    ],
)
def test_a_sparse_gradient_leaves_the_other_rows_alone(make, expected, mode):
    table = nn.EmbeddingLookup(3, 1, "ones")
    step = nn.TrainOneStepCell(table, make(table.trainable_params()))
    for row in (0, 1):
        step(Tensor([row]))
    assert_allclose(table.embedding_table.asnumpy().ravel(), expected, rtol=1e-4)


def test_a_step_can_give_its_gradients(mode):
    net = nn.Dense(2, 1, "ones", "zeros")
    loss, gradients = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params()), return_grad=True)(
        counting(1, 2)
    )
    assert (loss.item(), gradients["weight"].tolist(), gradients["bias"].tolist()) == (3, [[1, 2]], [1])


def test_stages_can_be_set_by_path():
    net = nn.SequentialCell(nn.ReLU(), nn.ReLU())
    nn.PipelineCell(net, 2, {"1": 1})
    assert [cell.pipeline_stage for cell in net] == [0, 1]
    with pytest.raises(ValueError, match="stage_config"):
        nn.PipelineCell(net, 2, {"head": 1})


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("label", [3, -1, -100])
def test_a_sparse_label_out_of_range_is_refused(reduction, label, mode):
    with pytest.raises(IndexError):
        sparse_loss(reduction)(counting(2, 3), Tensor([0, label])).asnumpy()


@pytest.mark.parametrize(
    "layer", [nn.Norm(), nn.Norm(1), nn.Norm((0, 1), True), lambda x: nn.RMSELoss()(x, 0 * x)]
)
def test_the_gradient_of_a_norm_at_zero_is_zero(layer, mode):
    assert autopar.grad(layer)(ops.zeros((2, 2))).tolist() == [[0, 0], [0, 0]]


def test_the_mean_of_integer_losses_is_a_fraction():
    assert nn.LossBase().get_loss(Tensor([1, 2])).item() == 1.5


class Scaled(nn.Cell):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def construct(self, x):
        return self.layer(x) * 1e4


@pytest.mark.parametrize("level", ["O1", "auto"])
def test_only_the_layers_of_a_selective_level_compute_in_float16(level, mode):
    net = amp.auto_mixed_precision(Scaled(nn.Dense(1, 1, "ones", "zeros")), level)
    twin = copy.deepcopy(net)
    net.layer.weight.set_data(2.0)
    assert [each(Tensor([[2049.0]])).item() for each in (net, twin)] == [4096e4, 2048e4]


def test_level_o2_normalizes_in_float32(mode):
    norm = nn.LayerNorm((2,), gamma_init=1e5, beta_init=1e5)
    assert amp.auto_mixed_precision(norm, "O2")(Tensor([[0.0, 1.0]]))[0, 0].item() == pytest.approx(0, abs=1)


def test_a_loss_scaler_keeps_the_dtype_of_gradients():
    scaler, half = amp.StaticLossScaler(2.0**17), Tensor([0.25], autopar.float16)
    scaled = scaler.scale(half)
    assert (scaled.dtype, scaled.item(), scaler.unscale(scaled).dtype) == (half.dtype, 2**15, half.dtype)
    assert scaler.scale(Tensor(2, autopar.float16)).item() == 2**18


def test_a_cell_prints_as_a_tree():
    net = nn.SequentialCell(nn.ReLU(), nn.SequentialCell(nn.Dense(72, 2)))
    assert str(net).splitlines() == [
        "SequentialCell(",
        "  (0): ReLU()",
        "  (1): SequentialCell(",
        "    (0): Dense(input_channels=72, output_channels=2, has_bias=True)",
        "  )",
        ")",
    ]


def test_dtypes_with_pythons_names_are_left_out_of_a_star_import():
    assert (autopar.bool, autopar.int, autopar.float) == (autopar.bool_, autopar.int32, autopar.float32)
    assert not {"bool", "int", "float"} & {*autopar.__all__, *autopar.dtype.__all__, *autopar.common.__all__}


def test_what_scripts_ask_and_set_before_they_train():
    net = nn.Dense(2, 2)
    assert net.weight.cache_enable is False
    with pytest.warns(UserWarning, match="set_jit_config has no effect"):
        net.set_jit_config(autopar.JitConfig(jit_level="O1"))
    with pytest.warns(UserWarning, match="Model.build has no effect"):
        autopar.Model(net).build([], epoch=2)
