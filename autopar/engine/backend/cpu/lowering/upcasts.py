"""Upcasts are repeated in each kernel that reads them, so that what passes between kernels keeps its 16 bits."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ....ir.types import is_float
from .fusion import Group
from .statements import Operation, Statement
from .views import Buffer


def with_repeated_upcasts(parts: Sequence[Sequence[Group]]) -> list[list[Group]]:
    """The groups of each part, which are changed in place. One that was only an upcast is left out."""
    groups = [group for part in parts for group in part]
    writers: dict[Buffer, list[Operation]] = defaultdict(list)
    readers: dict[Buffer, dict[Group, None]] = defaultdict(dict)
    for group in groups:
        for operation in group.operations:
            for view in operation.targets:
                writers[view.buffer].append(operation)
            for view in operation.operands:
                readers[view.buffer][group] = None
    for group in groups:
        for upcast in filter(_is_whole_upcast, group.statements):
            wide, narrow = upcast.target.buffer, upcast.operands[0].buffer
            others = [each for each in readers[wide] if each is not group]
            is_single = len(writers[wide]) == len(writers[narrow]) == 1
            if is_single and others and all(_reads_each_element_once(each, wide) for each in others):
                for each in others:
                    each.operations = [new for old in each.operations for new in _with_own(upcast, old)]
                if group not in readers[wide]:
                    group.operations = [x for x in group.operations if x.targets != upcast.targets]
    return [[group for group in part if group.operations] for part in parts]


def _is_whole_upcast(statement: Statement) -> bool:
    """Whether it widens a 16-bit float from one temporary into another that has the same layout."""
    if statement.operation != "convert":
        return False
    target, (source,) = statement.target, statement.operands
    return (
        is_float(source.dtype)
        and source.dtype.itemsize == 2 < target.dtype.itemsize
        and source.buffer.home == target.buffer.home == "arena"
        and source._replace(buffer=target.buffer) == target
        and source.buffer.type.size == target.buffer.type.size == target.size
    )


def _reads_each_element_once(group: Group, buffer: Buffer) -> bool:
    return all(
        isinstance(each, Statement)
        and view in each.elementwise_operands
        and view.size == group.size
        and 0 not in view.strides
        for each in group.operations
        for view in each.operands
        if view.buffer is buffer
    )


def _with_own(upcast: Statement, operation: Operation) -> list[Operation]:
    """The operation, after an upcast of its own for each view of the shared one that it reads."""
    wide, narrow = upcast.target.buffer, upcast.operands[0].buffer
    if all(view.buffer is not wide for view in operation.operands):
        return [operation]
    own = {
        view: view._replace(buffer=Buffer(wide.type)) for view in operation.operands if view.buffer is wide
    }
    upcasts = [
        Statement("convert", x, (x._replace(buffer=narrow),), operation.attribution) for x in own.values()
    ]
    return [*upcasts, replace(operation, operands=tuple(own.get(view, view) for view in operation.operands))]
