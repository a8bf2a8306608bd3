"""Small tensors, pinned to layouts on which sharded arithmetic is easily wrong, and known answers."""

import numpy as np
from harness import RANK, RANKS, alone, ar, close, held, is_sharded, noise, run_checks, set_mode, trainer

import autopar
from autopar import Parameter, Tensor, nn, ops
from autopar.common.api import compile_only
from autopar.common.initializer import initializer
from autopar.engine.ir.primitives.markers import ShardingConstraint


def split(tensor, axis):
    """The tensor, held split along `axis`, in a graph of the automatic modes."""
    slices = tuple(RANKS if other == axis else 1 for other in range(tensor.ndim))
    return ops.Mul().shard((slices, ()))(tensor, 1)


def run(function, *inputs):
    """Call the function, compiled, having seen that the plan splits what it pins."""
    function = function if isinstance(function, nn.Cell) else autopar.jit(function)
    compiled, _ = compile_only(function, inputs)
    planned = zip(compiled.graph.nodes, compiled.stage_plan.strategies, strict=True)
    pins = [
        (node.primitive.slices, way.outputs[0].slices)
        for node, way in planned
        if isinstance(node.primitive, ShardingConstraint)
    ]
    assert pins and all(asked == got for asked, got in pins), pins
    return function(*inputs)


def check_mean_over_unequal_and_empty_shards():
    mean = autopar.value_and_grad(lambda x: split(x, 0).mean())
    close(run(mean, ar(3, 4)), (5.5, np.full((3, 4), 1 / 12)))
    close(run(mean, ar(1, 4)), (1.5, np.full((1, 4), 1 / 4)))


def check_flattening_unequal_shards():
    close(run(lambda x: split(x, 0).reshape(30), ar(6, 5)), ar(30))
    close(run(lambda x, y: split(x, 0).reshape(30) + split(y, 0), ar(6, 5), ar(30)), 2 * ar(30))


def check_constant_joins_a_partial_sum_once():
    close(run(lambda x: split(x, 0).sum() + 10, ar(10)), 55)
    close(run(lambda x, ten: split(x, 0).sum() + ten, ar(10), Tensor(10.0)), 55)
    product = ops.MatMul().shard(((1, RANKS), (RANKS, 1)))
    close(
        run(lambda a, b, bias: product(a, b) + bias, ar(2, 5), ar(5, 3), ar(3)), ar(2, 5) @ ar(5, 3) + ar(3)
    )


def check_indices_along_a_split_axis_are_global():
    def best(x):
        x = split(x, 1)
        return ops.amax(x, 1), ops.argmax(x, 1)

    close(run(best, np.float32([[1, 9, 2, 3], [4, 0, 1, 7], [0, 5, 5, 1]])), ([9, 7, 5], [1, 3, 1]))


def check_dropout_draws_the_one_rank_masks():
    def drop(x):
        return ops.dropout(split(x, 0), 0.5)

    ones = np.ones((8, 64), np.float32)
    expected = alone(lambda: (drop(Tensor(ones)).asnumpy(), drop(Tensor(ones)).asnumpy()))
    set_mode(full_batch=True)
    first, second = run(drop, ones).asnumpy(), run(drop, ones).asnumpy()
    close((first, second), expected)
    assert len(np.unique(np.concatenate([first, second]), axis=0)) == 16


def check_ranks_with_copies_of_a_row_draw_one_mask():
    """Each rank gives other columns of the result, so masks that differed would show."""
    dropout = ops.Dropout(0.5).shard(((2 if RANKS == 4 else 1, 1),))
    ones = Tensor(np.ones((8, 64), np.float32))
    expected = alone(lambda: dropout(ones)[0].asnumpy())
    set_mode(full_batch=True)
    close(run(lambda x: split(dropout(x)[0], 1), ones), expected)


def check_embedding_gradient_reaches_only_its_rows():
    gradient = autopar.grad(lambda table, ids: ops.gather(split(table, 0), split(ids, 0), 0).sum())
    close(run(gradient, ar(8, 2), np.int32([1, 1, 6, 3])), np.transpose([[0, 2, 0, 1, 0, 0, 1, 0]] * 2))


def check_tied_weight_stays_one_tensor():
    weight = Parameter(initializer("ones", (5, 2)), "tied")
    output = ops.MatMul(transpose_b=True).shard(((1, 1), (RANKS, 1)))

    def loss():
        return output(weight[Tensor([0, 3])], weight).sum()

    expected = np.transpose([[7, 2, 2, 7, 2]] * 2)
    close(run(autopar.value_and_grad(loss, None, weight)), (20, expected))
    close(weight, np.ones((5, 2)))


def check_tied_weight_has_one_optimizer_state():
    network = nn.SequentialCell(nn.Embedding(5, 2, embedding_table="ones"), nn.Dense(2, 5, has_bias=False))
    network[1].weight = weight = network[0].embedding_table
    network[1].matmul.shard(((1, 1), (RANKS, 1)))
    optimizer = nn.Momentum(network.trainable_params(), 1.0, 0.9)
    close(run(nn.TrainOneStepCell(network, optimizer), Tensor([0, 3])).sum(), 20)
    gradient = np.transpose([[7, 2, 2, 7, 2]] * 2)
    close((weight, *optimizer.moments), (1 - gradient, gradient))
    assert network[0].embedding_table is network[1].weight


def check_stack_moves_the_split_axis():
    def stacked(a, b):
        return ops.stack([split(a, 1), split(b, 1)])

    def both_ways(a, b, sens):
        result, gradients = autopar.vjp(stacked, a, b)
        return result, *gradients(split(sens, 2))

    a, b = noise(2, 2, 4)
    close(run(both_ways, a, b, ar(2, 2, 4)), (np.stack([a, b]), ar(2, 4), ar(2, 4) + 8))


def check_strided_convolution():
    convolve = ops.Conv2D(2, 3, pad_mode="pad", pad=1, stride=2)
    both = autopar.value_and_grad(lambda x, kernel: convolve(split(x, 0), split(kernel, 0)), (0, 1))
    maps, _ = run(both, np.ones((2, 2, 5, 5), np.float32), np.ones((2, 2, 3, 3), np.float32))
    close(maps, np.broadcast_to([[8, 12, 8], [12, 18, 12], [8, 12, 8]], (2, 2, 3, 3)))
    inputs = Tensor(noise(2, 2, 5, 5)), Tensor(noise(2, 2, 3, 3))
    close(run(both, *inputs), alone(both, *inputs))


def check_masked_loss_weighs_tokens_and_not_ranks():
    def mean(losses, mask):
        mask = split(mask, 0)
        return (split(losses, 0) * mask).sum() / mask.sum()

    losses, mask = (
        np.float32([[1, 1, 1], [5, 9, 9], [9, 9, 9]]),
        np.float32([[1, 1, 1], [1, 0, 0], [0, 0, 0]]),
    )
    close(run(autopar.value_and_grad(mean), losses, mask), (2, mask / 4))


def check_global_norm_of_mixed_layouts():
    def clip(cut, copied):
        cut, copied = split(cut, 0), ops.Mul().shard(((1,), ()))(copied, 1)
        return ops.sqrt((cut * cut).sum() + (copied * copied).sum()), *ops.clip_by_global_norm(
            (cut, copied), 1.0
        )

    close(run(clip, np.full(4, 2, np.float32), np.float32([3])), (5, [0.4] * 4, [0.6]))


def check_an_overflow_on_one_rank_skips_the_update_on_all():
    class Weighted(nn.Cell):
        def __init__(self):
            super().__init__()
            self.weight, self.mul = Parameter(ops.ones(4)), ops.Mul().shard(((RANKS,), (RANKS,)))

        def construct(self, x):
            return self.mul(self.weight, x).sum()

    class Clipping(nn.Momentum):
        def construct(self, gradients):
            return super().construct(ops.clip_by_global_norm(gradients, 1.0))

    network = Weighted()
    optimizer = Clipping(network.trainable_params(), 1.0, 0.9)
    step = nn.TrainOneStepWithLossScaleCell(network, optimizer, nn.DynamicLossScaleUpdateCell(1024, 2, 100))
    for last, overflows, moved in [(np.inf, True, 0), (1, False, 0.5)]:
        _, overflow, scale = run(step, np.float32([1, 1, 1, last]))
        assert (overflow.item(), scale.item()) == (overflows, 512) and is_sharded(network.weight)
        close((network.weight, *optimizer.moments), ([1 - moved] * 4, [moved] * 4))


def check_a_prediction_between_steps_takes_the_layouts_of_training():
    def session(call):
        network = nn.SequentialCell(nn.Dense(8, 6, "ones"), nn.ReLU(), nn.Dense(6, 3))
        network[0].matmul.shard(((1, 1), (RANKS, 1)))
        network[2].matmul.shard(((1, RANKS), (1, RANKS)))
        step, x, y = trainer(network, nn.SGD, 0.5), Tensor(noise(8, 8)), Tensor(noise(8, 3, seed=1))
        calls = [(step, x, y), (network, x[:3])] * 2
        return network, tuple(call(*each).asnumpy() for each in calls)

    _, expected = alone(session, lambda cell, *inputs: cell(*inputs))
    set_mode(full_batch=True)
    network, found = session(run)
    close(found, expected)
    share = len(np.array_split(range(6), RANKS)[RANK])
    assert (held(network[0].weight), held(network[2].weight)) == ((share, 8), (3, share))


def check_a_pin_may_leave_ranks_empty():
    parts = max(2, RANKS - 1)

    def session():
        network = nn.SequentialCell(nn.Dense(5, 12), nn.Tanh(), nn.Dense(12, 3))
        network[0].matmul.shard(((1, 1), (parts, 1)))
        network[2].matmul.shard(((1, parts), (1, parts)))
        step = trainer(network)
        return tuple(float(step(noise(4, 5), noise(4, 3))) for _ in range(3)), network[0].weight

    losses, weight = session()
    assert held(weight) == (12 // parts if parts > RANK else 0, 5)
    close((losses, weight.asnumpy()), alone(session))


def check_semi_auto_parallel_keeps_pins():
    class Pinned(nn.Cell):
        def __init__(self):
            super().__init__()
            self.weight = Parameter(noise(6, 4 * RANKS))
            self.product = ops.MatMul().shard(((1, 1), (1, RANKS)))

        def construct(self, x):
            return self.product(x, self.weight)

    set_mode("semi_auto_parallel", dataset_strategy="full_batch")
    network = Pinned()
    close(network(ar(2, 6)), ar(2, 6) @ noise(6, 4 * RANKS))
    assert is_sharded(network.weight) and held(network.weight) == (6, 4)


run_checks(globals())
