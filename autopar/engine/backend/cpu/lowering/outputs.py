"""Copy elision for a step's results: one that a copy couldn't fuse with is computed in the caller's array."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ....ir.primitives.reduction import ALONG_AXIS
from .statements import Operation, Statement, is_native
from .views import Buffer, View


def computed_in_outputs(
    operations: list[Operation], targets: Sequence[Buffer], results: Sequence[View]
) -> list[View]:
    """Rewrite `operations` to use such outputs in place of their results' buffers. Returns the results anew."""
    homes = {
        result.buffer: target
        for target, result in zip(targets, results, strict=True)
        if (target.home, result.buffer.home) == ("output", "arena")
        and result.is_contiguous
        and result.size == result.buffer.type.size
    }
    if not homes:
        return list(results)
    writers, users = defaultdict[Buffer, list[Operation]](list), defaultdict[Buffer, list[int]](list)
    for position, operation in enumerate(operations):
        for view in operation.targets:
            writers[view.buffer].append(operation)
        for view in (*operation.targets, *operation.operands):
            users[view.buffer].append(position)
    homes = {
        buffer: home
        for buffer, home in homes.items()
        if not _takes_copy(writers[buffer]) and all(_is_kernel(operations[user]) for user in users[buffer])
    }

    def moved(views: Sequence[View]) -> tuple[View, ...]:
        return tuple(view._replace(buffer=homes.get(view.buffer, view.buffer)) for view in views)

    for position in {user for buffer in homes for user in users[buffer]}:
        operation = operations[position]
        written, operands = moved(operation.targets), moved(operation.operands)
        if isinstance(operation, Statement):
            operations[position] = replace(operation, target=written[0], operands=operands)
        else:
            operations[position] = replace(operation, targets=written, operands=operands)
    return list(moved(results))


def _takes_copy(writers: Sequence[Operation]) -> bool:
    """Whether a copy of what they write would join their kernel."""
    return len(writers) == 1 and isinstance(writers[0], Statement) and not writers[0].accumulates


def _is_kernel(operation: Operation) -> bool:
    """Only a kernel looks up its addresses at every step, as an output's needs."""
    if isinstance(operation, Statement):
        return True
    return isinstance(operation.primitive, ALONG_AXIS) and is_native(operation.operands[0].dtype)
