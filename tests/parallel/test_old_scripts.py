"""Networks in the style of MindSpore 1.x compile for many devices in one process."""

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, _checkparam, context, nn, parallel
from autopar.common.api import _cell_graph_executor
from autopar.common.seed import _get_graph_seed
from autopar.communication import GlobalComm, create_group, destroy_group, init, release
from autopar.ops import GradOperation, PrimitiveWithInfer
from autopar.ops import operations as P
from autopar.parallel import build_searched_strategy, merge_sliced_parameter
from tests.parallel.helpers import slices_by_op

pytestmark = pytest.mark.filterwarnings("ignore:.*has no effect in autopar")


def ones(*shape, dtype=np.float32):
    return Tensor(np.ones(shape, dtype))


def on(devices, rank=0, mode="semi_auto_parallel"):
    context.set_auto_parallel_context(parallel_mode=mode, device_num=devices, global_rank=rank)


class Unrunnable(PrimitiveWithInfer):
    def infer_shape(self, x):
        return [1]

    def infer_dtype(self, x):
        return x

    def get_bprop(self):
        return lambda x, out, dout: (x * dout,)


class Apply(nn.Cell):
    """The op, on a weight and the inputs."""

    def __init__(self, op, weight, *constants):
        super().__init__()
        self.op, self.weight, self.constants = op, Parameter(weight, name="weight"), constants

    def construct(self, *inputs):
        return self.op(self.weight, *inputs, *self.constants)


class WithGradients(nn.Cell):
    def __init__(self, network):
        super().__init__()
        self.network, self.weights = network, network.trainable_params()

    def construct(self, *inputs):
        def loss(*inputs):
            return Unrunnable()(self.network(*inputs))

        return GradOperation(get_all=True, get_by_list=True)(loss, self.weights)(*inputs)


def compiled(network, *inputs):
    net = WithGradients(network)
    _cell_graph_executor.compile(net, *inputs, phase="train", auto_parallel_mode=True)
    return net


@pytest.mark.parametrize(
    ("op", "strategy", "operands", "constants"),
    [
        (P.MatMul(), ((2, 4), (4, 1)), [(16, 32), (32, 8)], ()),
        (P.MatMul(transpose_b=True), ((2, 1), (2, 1)), [(16, 32), (8, 32)], ()),
        (P.BiasAdd(), ((4, 2), (2,)), [(16, 32), (32,)], ()),
        (P.Sub(), ((4, 1), (1, 2)), [(16, 1), (1, 32)], ()),
        (P.Pow(), ((4, 2), ()), [(16, 32)], (2.0,)),
        (P.ReduceMean(), ((2, 2, 2),), [(4, 4, 4)], (-1,)),
        (P.Conv2D(8, 3, pad_mode="same"), ((2, 2, 1, 2), (1, 2, 1, 1)), [(4, 4, 8, 8), (8, 4, 3, 3)], ()),
    ],
)
def test_pins_come_back_by_op(op, strategy, operands, constants):
    on(16, 11)
    weight, *inputs = (ones(*shape) for shape in operands)
    net = compiled(
        Apply(op.shard(strategy).add_prim_attr("primitive_target", "CPU"), weight, *constants), *inputs
    )
    found = slices_by_op(net)
    assert found[f"WithGradients/network-Apply/{op.name}"] == [list(slices) for slices in strategy if slices]


def test_the_strategy_of_one_hot_is_that_of_its_result():
    on(8)
    one_hot = P.OneHot().shard(((1, 8), (), ()))
    net = Apply(
        lambda weight, labels: weight * one_hot(labels, 4096, Tensor(1.0), Tensor(0.0)), ones(64, 4096)
    )
    assert parallel.plan(net, ones(64, dtype=np.int32)).to_dict()["parameters"] == {"weight": [1, 8]}


def test_the_strategy_of_a_range_is_that_of_its_result():
    on(8)
    op, cell = P.Range().shard(((4,),)), nn.Range(4096.0)
    cell.range_x.shard(((4,),))
    for numbers in (cell, lambda: op(Tensor(0.0), Tensor(4096.0), Tensor(1.0))):
        net = Apply(lambda weight, make: weight * make(), ones(4096), numbers)
        net.compile()
        assert "slices=(4,)" in str(net._compiled().latest.graph)


def test_what_places_an_op_by_hand_warns():
    on(2)
    lookup = P.EmbeddingLookup().shard(((2, 1), (1, 1)))
    with pytest.warns(UserWarning, match="set_stage has no effect"):
        net = Apply(lookup.set_stage(0), ones(8, 4), 0)
    assert parallel.plan(net, ones(4, 2, dtype=np.int32)).to_dict(False)["parameters"] == {"weight": [2, 1]}


def test_blocks_are_merged_by_a_saved_plan(tmp_path):
    on(4)
    context.set_auto_parallel_context(strategy_ckpt_save_file=tmp_path / "plan", full_batch=True)
    Apply(P.ScatterUpdate().shard(((1, 4),)), ones(64, 4099)).compile(Tensor([0]), ones(1, 4099))
    strategy, whole = build_searched_strategy(tmp_path / "plan"), np.arange(64 * 4099).reshape(64, -1)

    def merged(blocks, *by):
        return merge_sliced_parameter([Parameter(block, "weight") for block in blocks], *by).asnumpy()

    np.testing.assert_array_equal(merged(np.array_split(whole, 4, 1), strategy), whole)
    np.testing.assert_array_equal(merged([whole] * 4, strategy), whole)
    np.testing.assert_array_equal(merged(np.array_split(whole, 3)), whole)
    with pytest.raises(ValueError, match=r"rank 0's block of 'weight' should have shape \(64, 1025\)"):
        merged(np.split(whole, 4), strategy)
    with pytest.raises(ValueError, match="for 4 ranks, but 'weight' has 2 blocks"):
        merged([whole] * 2, strategy)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("labels", [[2.0, 0.0], [[2], [0]], [[2.0], [0.0]]])
def test_sparse_labels_may_be_floats_or_a_column(labels, reduction):
    loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction=reduction)
    found = loss(np.log(np.float32([[1, 1, 2], [1, 3, 4]])), Tensor(labels))
    assert found.item() == pytest.approx(getattr(np, reduction)(np.log([2, 8])))


def test_a_fraction_is_no_class():
    with pytest.raises(IndexError):
        P.SparseSoftmaxCrossEntropyWithLogits()(ones(2, 3), Tensor([0.5, 1.0]))


def test_the_matmul_cell_transposes_matrices_and_not_vectors():
    a, b = np.random.default_rng(0).random((2, 5, 3, 3), np.float32)
    np.testing.assert_allclose(nn.MatMul(True)(a, b[0]), a.swapaxes(1, 2) @ b[0], rtol=1e-5)
    np.testing.assert_allclose(nn.MatMul(True, True)(a[0, 0], b), a[0, 0] @ b.swapaxes(1, 2), rtol=1e-5)


@pytest.mark.parametrize(
    "strategy", [((8,), (8, 1)), ((0, 1), (1, 1)), ((2, 4), (2, 1)), ((16, 1), (1, 1)), ((1, 1),) * 3]
)
def test_a_bad_pin_fails_when_compiled(strategy):
    on(8)
    net = Apply(P.MatMul().shard(strategy), ones(16, 32))
    with pytest.raises(RuntimeError, match="For 'MatMul'"):
        compiled(net, ones(32, 8))


class Batches:
    def __init__(self, *columns):
        self.columns = columns

    def get_dataset_size(self):
        return 1

    def create_tuple_iterator(self, num_epochs=-1):
        return iter([self.columns])


def test_a_model_compiles_for_the_whole_batch():
    context.set_context(precompile_only=True)
    init()
    assert GlobalComm.INITED
    release()
    on(64, 63)
    net = nn.SequentialCell(nn.Flatten(), nn.Dense(32, 128))
    net[1].matmul.shard(((1, 1), (64, 1)))
    loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True)
    loss.one_hot.shard(((64, 1), (), ()))
    model = autopar.Model(net, loss, nn.Momentum(net.trainable_params(), 0.1, 0.9))
    model.train(2, Batches(ones(2, 4, 8), ones(2, dtype=np.int32)), dataset_sink_mode=False)
    assert model.train_network._compiled().latest.graph.inputs[0].shape == (128, 4, 8)
    assert model.train_network.parameter_layout_dict["1.weight"][2] == [2, 32]
    assert model.predict(ones(2, 4, 8)) is None
    assert model.infer_predict_layout(ones(1, 4, 8))["1.weight"][2] == [2, 32]


def test_communication_ops_compile_for_any_job():
    on(64, 5, "hybrid_parallel")
    create_group("odd", range(1, 64, 2))
    gather, exchange = P.AllGather("odd"), P.AlltoAll(64, 0, 1)
    net = Apply(lambda weight, x: exchange(gather(weight * x)), ones(2, 3))
    compiled(net, ones(3)), net.compile(ones(3))
    assert net._compiled().latest.graph.outputs[0].shape == (1, 192)
    on(64, 4, "hybrid_parallel")
    with pytest.raises(ValueError, match="rank 4 is not in the group 'odd'"):
        net.compile(ones(3))
    destroy_group("odd")


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (lambda: P.AllReduce("mean"), "'op' should be one of"),
        (lambda: P.AllGather("none")(ones(2)), "there is no group 'none'"),
        (lambda: P.ReduceScatter()(ones(6)), "should divide among the group's 4 ranks"),
        (lambda: P.Broadcast(4)((ones(2),)), "'root_rank' should be one of"),
        (lambda: P.AlltoAll(2, 0, 0)(ones(4)), "'split_count' should be the group's size, 4"),
        (lambda: create_group("twice", [0, 0]), "different ranks from 0 to 3"),
        (lambda: create_group("far", [0, 4]), "different ranks from 0 to 3"),
    ],
)
def test_wrong_communication_is_refused(use, reason):
    on(4, mode="hybrid_parallel")
    with pytest.raises(ValueError, match=reason):
        use()


def test_settings_are_kept_until_reset():
    parallel.set_algo_parameters(fully_use_devices=False)
    assert parallel.get_algo_parameters("fully_use_devices") is False
    parallel.reset_algo_parameters()
    assert parallel.get_algo_parameters("fully_use_devices") is True
    with pytest.raises(ValueError, match="from 1 to 1024"):
        parallel.set_algo_parameters(tensor_slice_align_size=0)


def test_what_a_scripts_own_dropout_layer_uses():
    name = nn.ReLU().cls_name
    assert _checkparam.check_value_type("keep_prob", 0.5, [float], name) == 0.5
    with pytest.raises(TypeError, match="For 'ReLU', 'count' should be int, but got True"):
        _checkparam.check_value_type("count", True, int, name)
    with pytest.raises(TypeError, match="'size' should be int, but got 0"):
        _checkparam.args_type_check(size=int)(lambda size: size)(0.5)

    def mask(seed):
        return P.DropoutGenMask(*_get_graph_seed(seed, "dropout"))((128,), 0.5).asnumpy().tolist()

    assert mask(1) == mask(1) != mask(2) and mask(0) != mask(0)
    on(8)
    generate, apply = P.DropoutGenMask().shard(((8, 1),)), P.DropoutDoMask().shard(((2, 4),))
    with pytest.warns(UserWarning, match="pin of DropoutGenMask has no effect"):
        net = compiled(Apply(lambda weight: apply(weight, generate(weight.shape, 0.5), 0.5), ones(16, 16)))
    found = slices_by_op(net)
    assert [slices[0] for name, slices in found.items() if "DropoutDoMask" in name] == [[2, 4]]


def test_candidates_are_sampled_uniformly():
    true = Tensor([[0], [3]], autopar.int32)
    sampled, of_true, of_sampled = P.UniformCandidateSampler(1, 4000, False, 4)(true)
    np.testing.assert_allclose(np.bincount(sampled.asnumpy()), [1000] * 4, rtol=0.1)
    assert (of_true.asnumpy().tolist(), of_sampled.shape) == ([[1000], [1000]], (4000,))
    others = P.UniformCandidateSampler(1, 4, True, 6, remove_accidental_hits=True)(true)[0]
    assert (sorted(others.asnumpy()), others.dtype) == ([1, 2, 4, 5], autopar.int32)


def test_clipping_by_a_norm():
    x = Tensor([[3.0, 4.0], [0.3, 0.4], [0.0, 0.0]])
    np.testing.assert_allclose(
        nn.ClipByNorm(1)(x, Tensor([1.0])), [[0.6, 0.8], [0.3, 0.4], [0, 0]], rtol=1e-6
    )
    np.testing.assert_allclose(nn.ClipByNorm()(x[0], Tensor([2.5])), [1.5, 2], rtol=1e-6)


def test_what_only_other_hardware_has_warns():
    with pytest.warns(UserWarning, match="sparse_opt has no effect"):
        nn.LazyAdam([Parameter(ones(2))]).sparse_opt.add_prim_attr("primitive_target", "CPU")
