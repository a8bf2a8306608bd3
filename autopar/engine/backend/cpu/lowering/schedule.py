"""What has to come before what, and a first order that respects it."""

from collections import defaultdict
from collections.abc import Sequence

from ....ir.primitives.indexing import CheckIndices
from .statements import Operation, PrimitiveCall, Statement
from .views import Buffer

Dependencies = dict[Operation, list[Operation]]
"""For each action, in a valid order, those that must precede it."""

MOMENT = 2.0**-20
"""The time between an action and one that follows it at once. Nodes of the graph are 1 apart."""


def _is_ordered(action: Operation) -> bool:
    return isinstance(action, PrimitiveCall) and action.primitive.has_effects


def _writes_result(action: Operation) -> bool:
    return any(target.buffer.home != "arena" for target in action.targets)


def without_dead(actions: Sequence[Operation]) -> list[Operation]:
    needed: set[Buffer] = set()
    kept = []
    for action in reversed(actions):
        if _writes_result(action) or _is_ordered(action) or any(x.buffer in needed for x in action.targets):
            kept.append(action)
            needed.update(operand.buffer for operand in action.operands)
    return kept[::-1]


def find_dependencies(actions: Sequence[Operation]) -> Dependencies:
    writers: dict[Buffer, list[Operation]] = defaultdict(list)
    readers: dict[Buffer, list[Operation]] = defaultdict(list)
    last_ordered: list[Operation] = []
    last_check: list[Operation] = []
    dependencies: Dependencies = {}
    for action in actions:
        before = [writer for operand in action.operands for writer in writers[operand.buffer]]
        for target in action.targets:
            if target.buffer.home == "state":  # A step that refuses its input leaves the state as it was.
                before += readers[target.buffer] + last_check
            elif isinstance(action, Statement) and action.continues:
                before += writers[target.buffer]
            writers[target.buffer].append(action)
        for operand in action.operands:
            readers[operand.buffer].append(action)
        if _is_ordered(action):
            before, last_ordered = before + last_ordered, [action]
        if isinstance(action, PrimitiveCall) and isinstance(action.primitive, CheckIndices):
            before, last_check = before + last_check, [action]
        dependencies[action] = list(dict.fromkeys(before))
    return dependencies


def update_pass(actions: Sequence[Operation]) -> set[Operation]:
    """What follows the last backward pass and is free to run earlier."""
    computing = [action for action in actions if not _writes_result(action)]
    last = next((action for action in reversed(computing) if action.attribution.tags.backward), None)
    following = actions[actions.index(last) + 1 :] if last else ()
    return {action for action in following if not _is_ordered(action)}


def first_times(dependencies: Dependencies) -> dict[Operation, float]:
    """The graph's order, but with results written and scalars computed as early as they can be.

    An optimizer's step size is then ready when the first gradient is, which lets the two fuse.
    """
    times: dict[Operation, float] = {}
    for position, (action, before) in enumerate(dependencies.items(), 1):
        if _writes_result(action) or (isinstance(action, Statement) and action.target.size == 1):
            times[action] = max((times[earlier] for earlier in before), default=0) + MOMENT
        else:
            times[action] = position
    return times
