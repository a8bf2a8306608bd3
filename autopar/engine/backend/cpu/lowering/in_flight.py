"""The buffers of asynchronous collectives, which must stay in place from the start to the wait."""

from collections.abc import Sequence
from dataclasses import replace

from ....ir.primitives.collective import Start, Wait
from .statements import Operation, PrimitiveCall
from .views import Buffer


def received_in_place(operations: Sequence[Operation]) -> list[Operation]:
    """Each start receives straight into its wait's result, and the wait keeps both buffers alive."""
    changed = list(operations)
    starts: dict[Buffer, tuple[int, PrimitiveCall]] = {}
    for position, call in enumerate(operations):
        match call:
            case PrimitiveCall(Start(), (handle,)):
                starts[handle.buffer] = position, call
            case PrimitiveCall(Wait(), results, (handle, *_)):
                started, start = starts.pop(handle.buffer)
                changed[started] = replace(start, targets=results)
                changed[position] = replace(call, operands=(*results, *start.operands))
    return changed
