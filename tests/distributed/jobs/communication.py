"""The communication ops and their gradients, against NumPy on every rank's data."""

import itertools

import numpy as np
from harness import RANK, RANKS, close, noise, raises, run_checks, set_mode

import autopar
from autopar import Parameter, Tensor, communication, context, mint, nn, ops
from autopar.communication import comm_func

MODES = (context.GRAPH_MODE, context.PYNATIVE_MODE)
UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
WORLD = tuple(range(RANKS))


def cases(members, group):
    """Each op, with what it gives the member at a place, from the inputs of all."""
    count = len(members)
    for name, ufunc in UFUNCS.items():
        yield ops.AllReduce(name, group), lambda xs, place, f=ufunc: f.reduce(xs)
        yield ops.ReduceScatter(name, group), lambda xs, place, f=ufunc: np.split(f.reduce(xs), count)[place]
    yield ops.AllGather(group), lambda xs, place: np.concatenate(xs)
    yield lambda x: ops.Broadcast(members[1], group)((x,))[0], lambda xs, place: xs[1]
    for split, concat in [(0, 0), (0, 2), (1, 0), (-1, -2)]:
        yield (
            ops.AlltoAll(count, split, concat, group),
            lambda xs, place, s=split, c=concat: np.concatenate(
                [np.split(x, count, s)[place] for x in xs], c
            ),
        )


def compare(members, group):
    count, place = len(members), members.index(RANK)
    xs, direction = (noise(count, count, 2 * count, count, seed=seed).astype(float) for seed in (0, 1))
    for mode, (op, oracle) in itertools.product(MODES, cases(members, group)):
        set_mode("hybrid_parallel", mode)
        close(op(Tensor(xs[place])), oracle(xs, place))
        weights = [noise(*oracle(xs, 0).shape, seed=each).astype(float) for each in range(count)]
        value, gradient = autopar.value_and_grad(lambda x, w, op=op: (op(x) * w).sum())(
            Tensor(xs[place]), Tensor(weights[place])
        )
        close(value, (oracle(xs, place) * weights[place]).sum())
        # The gradient is that of the sum of all members' results.
        step = 1e-6 * direction * (np.arange(count) == place).reshape(-1, 1, 1, 1)
        ahead, behind = (
            sum((oracle(point, each) * weights[each]).sum() for each in range(count))
            for point in (xs + step, xs - step)
        )
        close((gradient.asnumpy() * direction[place]).sum(), (ahead - behind) / 2e-6, 1e-4)


def check_ops_among_all_ranks():
    compare(WORLD, communication.GlobalComm.WORLD_COMM_GROUP)


def check_mint_writes_results_to_its_arguments():
    set_mode("hybrid_parallel", context.PYNATIVE_MODE)
    dist, xs = mint.distributed, noise(RANKS, RANKS, 2)

    def after(name, target, *args, **kwargs):
        getattr(dist, name)(target, *args, **kwargs)
        return ops.stack(target) if isinstance(target, list) else target

    def own():
        return Tensor(xs[RANK])

    close(after("all_reduce", own(), "max"), xs.max(0))
    close(after("reduce", own(), 1), xs.sum(0) if RANK == 1 else xs[RANK])
    close(after("broadcast", own(), 1), xs[1])
    close(after("all_gather", list(ops.zeros(xs.shape)), own()), xs)
    close(after("all_gather_into_tensor", ops.zeros((RANKS**2, 2)), own()), xs.reshape(-1, 2))
    close(after("reduce_scatter", ops.zeros(2), list(own())), xs.sum(0)[RANK])
    close(after("scatter", ops.zeros(2), list(own()) if RANK == 1 else None, 1), xs[1, RANK])
    close(after("all_to_all", list(own()), list(own())), xs[:, RANK])
    close(after("all_to_all_single", own(), own()), xs[:, RANK])
    dist.gather(own(), list(gathered := ops.zeros(xs.shape)), 1, async_op=True).wait()
    close(gathered, xs * (RANK == 1))
    group = dist.new_group([2, 0])
    assert (dist.get_process_group_ranks(group), dist.get_rank(group)) == ([0, 2], {0: 0, 2: 1}.get(RANK, -1))
    if RANK in (0, 2):
        close(after("all_reduce", own(), group=group), xs[0] + xs[2])
    dist.barrier()
    normalized = (xs - xs.mean((0, 1))) / xs.std((0, 1))
    close(mint.nn.SyncBatchNorm(2, eps=0.0).set_train()(own()), normalized[RANK], 1e-4)


def check_comm_func_gives_new_tensors():
    set_mode("hybrid_parallel", context.PYNATIVE_MODE)
    xs = noise(RANKS, RANKS, 2)
    total, handle = comm_func.all_reduce(own := Tensor(xs[RANK]), async_op=True)
    handle.wait()
    close(total, xs.sum(0))
    close(comm_func.all_gather_into_tensor(own)[0], xs.reshape(-1, 2))
    close(comm_func.reduce_scatter_tensor(own, "max")[0], xs.max(0)[RANK, None])
    close(comm_func.broadcast(own, 1), xs[1])
    comm_func.barrier()


def check_ops_in_a_group_that_the_others_know_nothing_of():
    if RANK in (0, 2):
        communication.create_group("ends", [2, 0])
        assert (communication.get_rank("ends"), communication.get_group_size("ends")) == (RANK == 0, 2)
        compare((2, 0), "ends")


def check_one_graph_with_groups_that_overlap():
    pairs = [pair for pair in itertools.pairwise(WORLD) if RANK in pair]
    for pair in pairs:
        communication.create_group(str(pair), pair)
    set_mode("stand_alone")
    total = autopar.jit(lambda x: ops.all_reduce(sum(ops.all_reduce(x, group=str(pair)) for pair in pairs)))
    for size in (1, 1, 100_000):
        expected = 2 * sum(map(sum, itertools.pairwise(WORLD)))
        close(total(np.full(size, RANK, np.float32)), np.full(size, expected))


def check_a_layer_that_is_split_by_hand_trains_as_the_whole_would():
    class Split(nn.Cell):
        def __init__(self):
            super().__init__()
            self.shared = Parameter(noise(4, 4), "shared")
            self.own = Parameter(noise(RANKS, 4, 2)[RANK], "own", layerwise_parallel=True)

        def construct(self, x):
            return ops.square(ops.AllGather()(x @ self.shared) @ self.own).sum()

    x, shared, own = noise(RANKS, 2, 4, seed=1), noise(4, 4), np.concatenate(noise(RANKS, 4, 2), 1)
    rows = x.reshape(-1, 4)
    slope = 2 * rows @ shared @ own
    for mode in MODES:
        set_mode("hybrid_parallel", mode)
        net = Split()
        nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.01))(Tensor(x[RANK]))
        close(net.shared, shared - 0.01 * rows.T @ slope @ own.T)
        close(net.own, np.split(own - 0.01 * (rows @ shared).T @ slope, RANKS, 1)[RANK])


def check_automatic_modes_communicate_only_outside_graphs():
    close(ops.all_reduce(Tensor(RANK)), sum(WORLD))
    with raises(RuntimeError, "already that of the whole batch"):
        autopar.jit(lambda x: ops.all_reduce(x) / RANKS)(noise(2))


run_checks(globals())
