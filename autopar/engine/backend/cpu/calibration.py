"""Calibration: microbenchmarks, run by all ranks at once, that measure the rates of the cost model."""

import functools
import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from ...distributed.launch import LAUNCH
from ...distributed.world import join
from ...ir.builder import Builder
from ...ir.graph import Value
from ...ir.primitives.collective import AllGather, AllReduce, Collective, ReduceScatter
from ...ir.primitives.contraction import contract
from ...ir.primitives.shape import reshape
from ...ir.primitives.windows import Fold, Window
from ...ir.types import FLOAT32, Shape, TensorType
from ...sharding.cluster import Cluster, Device, Link, NumPy
from .collectives.mpi import Bound, bind_collective
from .executable import CpuExecutable, allocate
from .lowering import lower

_SIDE = 768
_STREAMED = 8 << 20
"""The elements of each array of the bandwidth probe. Together they exceed a rank's share of the cache."""
_CACHED = 1 << 15
_SENT = 2 << 20
_TERMS = 8
_LATENCY_SAMPLES = 16
_NEVER = 1e9
"""The latency that a rank reports if it is alone on its host."""
_REPEATS = 50
"""The repeats of each probe that takes microseconds."""


def _filled(shape: Shape) -> np.ndarray:
    """A random array. Unwritten pages would all map to one page, and zeros may multiply faster."""
    return np.random.default_rng(0).random(dtype=FLOAT32, out=allocate(TensorType(shape, FLOAT32)))


def _program(function: Callable[..., Value], *shapes: Shape) -> Callable[[], object]:
    """A compiled call that overwrites an array of the last shape with `function` of arrays of the others."""
    with Builder() as builder:
        state = [builder.input(TensorType(shape, FLOAT32)) for shape in shapes]
        graph = builder.finish([], [], state, [*state[:-1], function(*state[:-1])])
    return functools.partial(CpuExecutable(lower(graph), bind_collective).run, [], list(map(_filled, shapes)))


def _polynomial(x: Value) -> Value:
    return functools.reduce(lambda total, term: total * x + term, range(2, 2 + _TERMS), x)


def _in_numpy(x: Value) -> Value:
    """Three unary ops that fall back to NumPy."""
    fold = Fold(0, Window(x.type.size, 1))
    return functools.reduce(lambda y, _: fold(reshape(y, (*y.shape, 1))), range(3), x)


def hosts_of_job() -> list[int]:
    """For each rank, a number for its host."""
    return join().hosts if LAUNCH.ranks > 1 else [0]


def _collectives(ranks: tuple[int, ...]) -> tuple[Bound, list[Bound]]:
    """An all-reduce of one number, and three large collectives."""
    if len(ranks) == 1:
        return lambda: None, []
    group, part = (ranks, LAUNCH.rank), _SENT // len(ranks)
    sizes, whole = (part,) * len(ranks), part * len(ranks)

    def bound(collective: Collective, sent: int, received: int) -> Bound:
        return bind_collective(collective, [_filled((sent,))], [_filled((received,))])

    return bound(AllReduce(*group), 1, 1), [
        bound(AllReduce(*group), whole, whole),
        bound(ReduceScatter(*group, sizes), whole, part),
        bound(AllGather(*group, sizes), part, whole),
    ]


class Probes:
    """The microbenchmarks. Every rank builds them, and runs each `round` with the others.

    The probes are interleaved, so a slow spell of the machine affects all alike, and medians ignore a short one.
    """

    def __init__(self) -> None:
        square = (_SIDE, _SIDE)
        # A dense layer's three matmuls, which read their operands in different orders.
        self._matmuls = [
            _program(functools.partial(contract, loops), square, square, square)
            for loops in ("ik,jk->ij", "ik,kj->ij", "ki,kj->ij")
        ]
        self._stream = _program(Value.__add__, *[(_STREAMED,)] * 3)
        self._arithmetic, self._nothing = (_program(_polynomial, (size,), (size,)) for size in (_CACHED, 1))
        self._numpy, self._numpy_calls = (_program(_in_numpy, (size,), (size,)) for size in (_CACHED, 1))
        self._interlude = _program(functools.partial(contract, "ik,kj->ij"), *[(_SIDE // 3,) * 2] * 3)
        hosts = hosts_of_job()
        neighbours = tuple(rank for rank, host in enumerate(hosts) if host == hosts[LAUNCH.rank])
        self._links = [_collectives(ranks) for ranks in dict.fromkeys([neighbours, tuple(range(len(hosts)))])]
        self.round()

    def round(self) -> list[float]:
        """The seconds of each probe, as the slowest rank sees them."""
        seconds = [_timed(self._matmuls), _timed([self._stream])]
        seconds += [
            _timed([probe] * _REPEATS) / _REPEATS
            for probe in (self._arithmetic, self._nothing, self._numpy, self._numpy_calls)
        ]
        for small, large in self._links:  # within a host, and then among all
            seconds += [_timed(large), -_all_reduce_max([-self._latency(small) if large else -_NEVER])[0]]
        return _all_reduce_max(seconds)

    def _latency(self, small: Bound) -> float:
        """The latency of a small collective after a kernel, as in a step: with cold caches and skewed ranks.

        The slowest rank is the one that waits least.
        """
        waited = 0.0
        for _ in range(_LATENCY_SAMPLES):
            self._interlude()
            start = time.perf_counter()
            small()
            waited += time.perf_counter() - start
        return waited / _LATENCY_SAMPLES

    def rounds(self, seconds: float) -> list[list[float]]:
        """Run as many rounds as fit in the time, and at least one."""
        end, found = time.monotonic() + seconds, [self.round()]
        while _all_reduce_max([time.monotonic() - end])[0] < 0:
            found.append(self.round())
        return found


def cluster_of(rounds: Sequence[Sequence[float]], ranks: int, per_host: int | None = None) -> Cluster:
    """The Cluster that the rounds of `ranks` ranks measured. One rank has no link to measure."""
    matmuls, stream, arithmetic, nothing, numpy, numpy_calls, *links = np.median(rounds, axis=0)

    def beyond(whole: float, overhead: float) -> float:
        return max(whole - overhead, whole / 10)  # On a crowded machine, noise can exceed the difference.

    device = Device(
        gflops=_rounded(3 * 2 * _SIDE**3 / matmuls / 1e9),
        memory_gb_per_second=_rounded(3 * _STREAMED * FLOAT32.itemsize / stream / 1e9),
        vector_gflops=_rounded(2 * _TERMS * _CACHED / beyond(arithmetic, nothing) / 1e9),
        numpy=NumPy(
            call_microseconds=_rounded(1e6 * beyond(numpy_calls, nothing) / 3),
            element_nanoseconds=_rounded(1e9 * beyond(numpy, numpy_calls) / (3 * 2 * _CACHED)),
        ),
    )

    def seconds_a_byte(ranks: int, sending: float, latency: float) -> float:
        # An all-reduce sends twice as much as either of the other two.
        return beyond(sending, 3 * latency) / (4 * (ranks - 1) * (_SENT // ranks) * FLOAT32.itemsize)

    def link(latency: float, byte: float) -> Link:
        return Link(_rounded(1e6 * latency), _rounded(1e-9 / byte))

    per_host = per_host or ranks
    near = seconds_a_byte(per_host, *links[:2]) if per_host > 1 else 0
    within = link(links[1], near) if per_host > 1 else Link()
    if per_host == ranks:
        return Cluster(device, within)
    # The cost model has only this share of the bytes cross between hosts, and the rest stay within them.
    crossing = (-(-ranks // per_host) - 1) / (ranks - 1)
    far = beyond(seconds_a_byte(ranks, *links[2:]), (1 - crossing) * near) / crossing
    return Cluster(device, within, link(links[3], far), per_host)


def _timed(calls: Sequence[Callable[[], object]]) -> float:
    _all_reduce_max([0])  # The ranks start together.
    start = time.perf_counter()
    for call in calls:
        call()
    return time.perf_counter() - start


def _all_reduce_max(numbers: Sequence[float]) -> list[float]:
    """The elementwise maximum over the ranks."""
    array = np.array(numbers, float)
    if LAUNCH.ranks > 1:
        world = join()
        world.wait(world.ranks, world.everyone.Allreduce, world.mpi.IN_PLACE, array, world.mpi.MAX)
    return array.tolist()


def _rounded(number: float) -> float:
    return round(float(number), 2 - math.floor(math.log10(number)))
