"""Calibration: microbenchmarks, run by all ranks at once, that measure the rates of the cost model."""

import functools
import time
from collections.abc import Callable, Sequence

import numpy as np

from ...distributed.launch import LAUNCH
from ...ir.builder import Builder
from ...ir.graph import Value
from ...ir.primitives.collective import AllGather, AllReduce, Collective, ReduceScatter
from ...ir.primitives.contraction import contract
from ...ir.primitives.shape import reshape
from ...ir.primitives.windows import Fold, Window
from ...ir.types import FLOAT32, Shape, TensorType
from ...options import DeviceChoice
from ...sharding.cluster import Cluster, Device, NumPy
from ..probing import NEVER, Calibration, all_reduce_max, beyond, probed_groups, rounded, timed, with_links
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


class Probes(Calibration):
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
        self._links = [_collectives(ranks) for ranks in probed_groups()]
        self.round()

    def round(self) -> list[float]:
        seconds = [timed(self._matmuls), timed([self._stream])]
        seconds += [
            timed([probe] * _REPEATS) / _REPEATS
            for probe in (self._arithmetic, self._nothing, self._numpy, self._numpy_calls)
        ]
        for small, large in self._links:  # within a host, and then among all
            seconds += [timed(large), -all_reduce_max([-self._latency(small) if large else -NEVER])[0]]
        return all_reduce_max(seconds)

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

    def cluster(self, rounds: Sequence[Sequence[float]], per_host: int) -> Cluster:
        return cluster_of(rounds, LAUNCH.ranks, per_host)


def cluster_of(rounds: Sequence[Sequence[float]], ranks: int, per_host: int | None = None) -> Cluster:
    """The Cluster that the rounds of `ranks` ranks measured. One rank has no link to measure."""
    matmuls, stream, arithmetic, nothing, numpy, numpy_calls, *links = np.median(rounds, axis=0)

    device = Device(
        gflops=rounded(3 * 2 * _SIDE**3 / matmuls / 1e9),
        memory_gb_per_second=rounded(3 * _STREAMED * FLOAT32.itemsize / stream / 1e9),
        vector_gflops=rounded(2 * _TERMS * _CACHED / beyond(arithmetic, nothing) / 1e9),
        numpy=NumPy(
            call_microseconds=rounded(1e6 * beyond(numpy_calls, nothing) / 3),
            element_nanoseconds=rounded(1e9 * beyond(numpy, numpy_calls) / (3 * 2 * _CACHED)),
        ),
    )
    return with_links(device, links, _SENT, ranks, per_host or ranks)


def create(choice: DeviceChoice) -> Probes:
    return Probes()
