"""The collective primitives on every dtype, with unequal and empty parts, against NumPy."""

import functools
import itertools

import numpy as np
from harness import RANK, RANKS, run_checks

from autopar.engine.backend.cpu.collectives.mpi import bind_collective
from autopar.engine.ir.primitives.collective import (
    AllGather,
    AllReduce,
    AllToAll,
    BroadcastFrom,
    ReduceScatter,
)
from autopar.engine.ir.types import BFLOAT16, TensorType

EVERYONE = tuple(range(RANKS))
DTYPES = [*map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()), BFLOAT16]  # noqa: SIM905
COMBINE = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
CUTS = [(2, 0, 3), (1, 1, 1), (0, 0, 0), (70_001, 0, 5)]


def operand(rank, shape, dtype):
    return np.asarray(np.random.default_rng(rank).integers(0, 4, shape).astype(dtype))


def expect(primitive, sent, expected):
    type = primitive.infer(TensorType(sent.shape, sent.dtype))
    received, before = np.empty(type.shape, type.dtype), sent.copy()
    call = bind_collective(primitive, [sent], [received])
    for _ in range(2):
        received[...] = 1
        call()
        np.testing.assert_array_equal(received, np.asarray(expected, sent.dtype), strict=True)
        np.testing.assert_array_equal(sent, before)


def check_reductions():
    for dtype, (combine, function), sizes in itertools.product(DTYPES, COMBINE.items(), CUTS):
        if (dtype.kind == "c" and combine in ("max", "min")) or (sum(sizes) > 9 and combine == "min"):
            continue
        parts = [operand(rank, (sum(sizes), 2), dtype) for rank in EVERYONE]
        total = functools.reduce(function, parts)
        expect(AllReduce(EVERYONE, RANK, combine), parts[RANK], total)
        mine = np.split(total, np.cumsum(sizes))[RANK]
        expect(ReduceScatter(EVERYONE, RANK, sizes, combine), parts[RANK], mine)


def check_nan_wins_on_every_rank():
    for combine in ("max", "min"):
        sent = np.float32([np.nan if index == RANK else 1 for index in range(RANKS + 1)])
        expect(AllReduce(EVERYONE, RANK, combine), sent, [*[np.nan] * RANKS, 1])


def check_half_precision_is_summed_in_float32():
    expect(AllReduce(EVERYONE, RANK), np.array([2048, 1, 1][RANK], np.float16), 2050)
    expect(AllReduce(EVERYONE, RANK), np.array([256, 1, 1][RANK], BFLOAT16), 258)


def check_moves():
    for dtype, sizes in itertools.product(DTYPES, CUTS):
        parts = [operand(rank, (sizes[rank], 2), dtype) for rank in EVERYONE]
        expect(AllGather(EVERYONE, RANK, sizes), parts[RANK], np.concatenate(parts))
        expect(
            BroadcastFrom(EVERYONE, RANK, 2), operand(RANK, sizes[:1], dtype), operand(2, sizes[:1], dtype)
        )
        sends = [sizes[rank:] + sizes[:rank] for rank in EVERYONE]
        parts = [operand(rank, (sum(sizes), 2), dtype) for rank in EVERYONE]
        mine = [np.split(part, np.cumsum(send))[RANK] for part, send in zip(parts, sends, strict=True)]
        expect(
            AllToAll(EVERYONE, RANK, sends[RANK], tuple(map(len, mine))), parts[RANK], np.concatenate(mine)
        )


def check_part_of_the_ranks_in_any_order():
    if RANK != 1:
        expect(AllGather((2, 0), RANK, (1, 1)), np.int32([RANK]), [2, 0])
        expect(BroadcastFrom((2, 0), RANK, 0), np.int32([RANK + 5]), [5])


run_checks(globals())
