"""The generator of cumulative sums. Each adds its terms one by one, floats in float64, as the reference does."""

from collections.abc import Sequence

from ....ir.primitives.reduction import running_total
from .body import KernelFrame
from .emitter import Index
from .functions import COMBINE
from .target import Target
from .vectors import Vector, VectorVariable

_CHAINS = 4
"""How many rows, or vectors of rows, are summed side by side, since each addition waits for the one before."""


def generate_scan(frame: KernelFrame, target: Target) -> None:
    function, (scan, store), (*outer, rows) = frame.function, frame.kernel.steps, frame.kernel.loops
    assert scan.depth and store.depth
    length, (reading, _), (writing, _) = scan.depth.size, scan.depth.strides, store.depth.strides
    accesses, total = (*scan.accesses, *store.accesses), running_total(scan.dtype)
    are_adjacent = all(access.strides[-1] == 1 for access in accesses)
    lanes = min(target.vector_bytes // 4, 1 << (rows - 1).bit_length()) if are_adjacent else 1

    def add_up(indices: Sequence[Index], first: Index, count: int) -> None:
        chains = []
        for start in range(0, count, lanes):
            source, result = (
                frame.pointer(access, scan.dtype) + function.dot([*indices, first + start], access.strides)
                for access in accesses
            )
            mask = Vector.first_lanes(function, count - start, lanes) if count - start < lanes else None
            # Adding to -0.0 changes no number, not even -0.0.
            chains.append((source, result, mask, VectorVariable(Vector.filled(function, -0.0, total, lanes))))
        with function.loop(length) as place:
            for source, result, mask, sums in chains:
                terms = (source + place * reading).load(lanes, mask=mask)
                sums.set(COMBINE["sum"](sums.get(), terms.to(total)))
                (result + place * writing).store(sums.get().to(scan.dtype), mask=mask)

    whole = rows - rows % (_CHAINS * lanes)
    with function.loops(outer) as indices:
        if whole:
            with function.loop(whole, _CHAINS * lanes) as first:
                add_up(indices, first, _CHAINS * lanes)
        if whole < rows:
            add_up(indices, function.index(whole), rows - whole)
