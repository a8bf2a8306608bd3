"""Dependence analysis of operations, dead code elimination, and an initial schedule."""

from collections import defaultdict
from collections.abc import Sequence

from ....ir.primitives.indexing import CheckIndices
from .statements import Operation, PrimitiveCall, Statement
from .views import Buffer

Dependencies = dict[Operation, list[Operation]]
"""The predecessors of each operation, in topological order."""

MOMENT = 2.0**-20
"""The time between an operation and one that follows it at once. Nodes of the graph are 1 apart."""


def _is_ordered(operation: Operation) -> bool:
    return isinstance(operation, PrimitiveCall) and operation.primitive.has_effects


def _writes_result(operation: Operation) -> bool:
    return any(target.buffer.home != "arena" for target in operation.targets)


def without_dead(operations: Sequence[Operation]) -> list[Operation]:
    needed: set[Buffer] = set()
    kept = []
    for operation in reversed(operations):
        if (
            _writes_result(operation)
            or _is_ordered(operation)
            or any(x.buffer in needed for x in operation.targets)
        ):
            kept.append(operation)
            needed.update(operand.buffer for operand in operation.operands)
    return kept[::-1]


def find_dependencies(operations: Sequence[Operation]) -> Dependencies:
    writers: dict[Buffer, list[Operation]] = defaultdict(list)
    readers: dict[Buffer, list[Operation]] = defaultdict(list)
    last_ordered: list[Operation] = []
    last_check: list[Operation] = []
    dependencies: Dependencies = {}
    for operation in operations:
        before = [writer for operand in operation.operands for writer in writers[operand.buffer]]
        for target in operation.targets:
            if target.buffer.home == "state":  # A step that refuses its input leaves the state as it was.
                before += readers[target.buffer] + last_check
            elif isinstance(operation, Statement) and operation.continues:
                before += writers[target.buffer]
            writers[target.buffer].append(operation)
        for operand in operation.operands:
            readers[operand.buffer].append(operation)
        if _is_ordered(operation):
            before, last_ordered = before + last_ordered, [operation]
        if isinstance(operation, PrimitiveCall) and isinstance(operation.primitive, CheckIndices):
            before, last_check = before + last_check, [operation]
        dependencies[operation] = list(dict.fromkeys(before))
    return dependencies


def update_pass(operations: Sequence[Operation]) -> set[Operation]:
    """The operations after the last backward pass that are free to run earlier."""
    computing = [operation for operation in operations if not _writes_result(operation)]
    last = next((operation for operation in reversed(computing) if operation.attribution.tags.backward), None)
    following = operations[operations.index(last) + 1 :] if last else ()
    return {operation for operation in following if not _is_ordered(operation)}


def first_times(dependencies: Dependencies) -> dict[Operation, float]:
    """The graph's order, but with results written and scalars computed as early as they can be.

    An optimizer's step size is then ready when the first gradient is, which lets the two fuse.
    """
    times: dict[Operation, float] = {}
    for position, (operation, before) in enumerate(dependencies.items(), 1):
        if _writes_result(operation) or (isinstance(operation, Statement) and operation.target.size == 1):
            times[operation] = max((times[earlier] for earlier in before), default=0) + MOMENT
        else:
            times[operation] = position
    return times
