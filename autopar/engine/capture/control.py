"""`if`, `while` and `for`: run as Python where the condition is static, and else recorded as a Branch or Loop."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..ir.attribution import attributed_to, new_call
from ..ir.builder import NeedsData, check_node_limit, current_builder
from ..ir.graph import Value, constant
from ..ir.origin import user_line
from ..ir.primitives.control import branch, loop
from ..ir.primitives.elementwise import cast, invert
from ..ir.primitives.shape import reshape
from ..ir.types import BOOL
from .errors import refusal
from .join import UNUSED, JoinError, extract, fits, merge
from .locations import UNBOUND
from .paths import Frame, Path, Templates, changed_under_a_condition, filled, install, joined, slot_types
from .snapshots import snapshot
from .state import Variable, as_number, current_scope, peek, read
from .trees import leaves

_MAX_RECURSION = 24
_MAX_UNROLLED = 100
"""A longer `range` that a tensor may break out of becomes a Loop."""
_MAX_UNSIZED = 1000
_EXTRAPOLATION_NODES = 20_000
"""Past this many nodes and `_MAX_UNROLLED` iterations, a loop's final size is extrapolated from its rate."""

_open_conditions: ContextVar[tuple[tuple[str, int], ...]] = ContextVar("conditions", default=())


def is_traced(item: Any) -> bool:
    """Whether it is a tensor whose value is not known until the graph runs."""
    return isinstance(item, Variable) and read(item).data is None


def is_conditional() -> bool:
    """Whether the code being traced may or may not run."""
    return bool(_open_conditions.get())


def truth(condition: Any) -> Any:
    """A Python bool, or for a tensor a boolean scalar."""
    if not isinstance(condition, Variable):
        return bool(condition)
    if peek(condition).type.size != 1:
        raise refusal(
            f"the truth of a tensor of shape {peek(condition).shape} is ambiguous. "
            "Use .any() or .all(), or ops.where to choose element by element."
        )
    return as_number(condition, reshape(cast(read(condition), BOOL), ()))


def not_(condition: Any) -> Any:
    decided = truth(condition)
    return not decided if isinstance(decided, bool) else as_number(decided, invert(read(decided)))


def branch_on(
    condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any], frame: Frame = None
) -> Any:
    """`then() if condition else otherwise()`."""
    if not is_traced(condition):
        return then() if condition else otherwise()
    condition, before = truth(condition), snapshot(frame, then, otherwise)
    first, second = paths = Path(before, frame), Path(before, frame)
    results = _trace(first, then), _trace(second, otherwise)
    try:
        result = merge(*results, may_choose=True)
    except JoinError as conflict:
        raise refusal(
            f"Join Failed: this expression is {conflict}. Make both tensors of one shape."
        ) from None
    templates = {
        location: joined(location, first.content(location), second.content(location), may_choose=True)
        for location in first.changes | second.changes
    }
    # A closure's tensors are results of the branch too. The path that didn't create it never calls it.
    enclosed = [path.enclosed_in([result, *templates.values()]) for path in paths]
    contents = (enclosed[0], UNUSED), (UNUSED, enclosed[1])
    leaving = merge(*contents)
    arms = []
    for path, content in zip(paths, zip(results, contents, strict=True), strict=True):
        with path.entered():
            own = list(extract((result, leaving), content))
        arms.append((path.builder, [*own, *path.values(templates)]))
    with attributed_to(new_call("if")):
        outputs = iter(branch(read(condition), *arms))
    if first.error and second.error:
        raise first.error
    result, left = filled((result, leaving), outputs, condition)
    for inside, outside in zip(leaves(enclosed), leaves(left), strict=True):
        vars(inside).update(vars(outside))
    install(templates, outputs, condition)
    current_scope().stale |= first.scope.stale | second.scope.stale
    return result


def _trace(path: Path, function: Callable[[], Any]) -> Any:
    where = user_line()
    if _open_conditions.get().count(where) >= _MAX_RECURSION:
        raise NeedsData(
            f"{where[0]}:{where[1]}: recursion that ends on the value of a tensor can't be compiled. "
            "Write it as a while loop."
        )
    watched = {} if is_conditional() else {location: location.get() for location in path.scope.root.watched}
    token = _open_conditions.set((*_open_conditions.get(), where))
    try:
        result = path.trace(function)
        for location, old in watched.items():
            if not location.same(old, location.get()):
                raise changed_under_a_condition(location)
        return result
    finally:
        _open_conditions.reset(token)


def switch(index: Any, options: Sequence[Any], action: Callable[[Any], Any]) -> Any:
    """`action(options[index])`, for a scalar tensor `index` that is in range."""

    def among(places: range) -> Any:
        if len(places) == 1:
            return action(options[places[0]])
        half = len(places) // 2
        return branch_on(index < places[half], lambda: among(places[:half]), lambda: among(places[half:]))

    return among(range(len(options)))


def while_(
    test: Callable[[], Any], body: Callable[[], Any], stopped: Callable[[], Any], frame: Frame
) -> None:
    def goes_on() -> Any:
        return branch_on(stopped(), lambda: False, lambda: truth(test()), frame)

    # Even a tensor that is known to be true starts a Loop: the trip count may be huge.
    while (condition := goes_on()) is True:
        body()
    if is_traced(condition) or condition:
        _record_loop(condition, lambda: (body(), goes_on())[1], frame)


def _record_loop(condition: Variable, trip: Callable[[], Any], frame: Frame) -> None:
    """Record `while condition: condition = trip()`.

    The loop-carried values are those that an iteration changes, which may depend on what is carried. So the body is
    traced to a fixed point.
    """
    before = snapshot(frame, trip)
    start = Path(before, frame)
    templates: Templates = {}
    stale: set[Variable] = set()
    """The tensors from before the loop that an earlier trip may have written to through an alias."""

    def trip_from(inputs: Sequence[Value]) -> Any:
        install(templates, inputs, condition)
        return trip()

    while True:
        path = Path(before, frame)
        path.scope.stale |= stale
        inputs = [path.builder.input(type) for type in slot_types(templates)]
        following = _trace(path, functools.partial(trip_from, inputs))
        widened = {
            location: UNBOUND
            if templates.get(location) is UNBOUND
            else joined(
                location,
                templates[location] if location in templates else start.content(location),
                path.content(location),
            )
            for location in templates | path.changes
        }
        more = {tensor for tensor in path.scope.stale - stale if _outlives(tensor, path)}
        stale |= more
        if (
            not more
            and widened.keys() == templates.keys()
            and all(fits(templates[location], widened[location]) for location in widened)
        ):
            break
        templates = widened
    with path.entered():
        again = read(following) if isinstance(following, Variable) else constant(following is True)
    with attributed_to(new_call("while")):
        initial = [
            value for location in templates for value in extract(templates[location], start.content(location))
        ]
        carried = [path.builder.input(again.type), *inputs]
        _, *outputs = loop(
            path.builder, carried, [again, *path.values(templates)], [read(condition), *initial]
        )
    install(templates, outputs, condition)
    current_scope().stale |= stale


def _outlives(tensor: Variable, path: Path) -> bool:
    """Whether the tensor was made before the path began, and not by it or by an earlier trace of the same body."""
    home = tensor._home
    return home is None or home.root is not path.scope.root or home.builder.is_open


@dataclass(frozen=True)
class TensorRange:
    """`range`, with a tensor among its bounds."""

    start: Any
    stop: Any
    step: Any

    def __iter__(self) -> Iterator[Any]:
        raise refusal("a range whose bounds are tensors can only stand directly in a `for` statement")


def for_(
    items: Iterable[Any], body: Callable[[Any], Any], stopped: Callable[[], Any], frame: Frame, may_jump: bool
) -> None:
    if isinstance(items, TensorRange):
        return _count(items, body, stopped, frame)
    builder = current_builder()
    nodes = builder.nodes if builder and not builder.eager else []
    earlier = len(nodes)
    for done, item in enumerate(items, 1):
        branch_on(stopped(), lambda: None, functools.partial(body, item), frame)
        made = len(nodes) - earlier
        if made > _EXTRAPOLATION_NODES and done > _MAX_UNROLLED and isinstance(items, Sized) and not may_jump:
            check_node_limit(
                earlier + made * len(items) // done
            )  # Tracing up to the limit takes half a minute.
        if not is_traced(stopped()):
            if stopped():
                break
        elif isinstance(items, range) and len(items) > _MAX_UNROLLED:
            return _count(TensorRange(item + items.step, items.stop, items.step), body, stopped, frame)
        elif not isinstance(items, Sized) and done > _MAX_UNSIZED:
            raise refusal("this loop would be unrolled without end, as only a tensor stops it. Use `while`.")
    return None


def _count(bounds: TensorRange, body: Callable[[Any], Any], stopped: Callable[[], Any], frame: Frame) -> None:
    index, stop, step = bounds.start, bounds.stop, bounds.step

    def trip() -> None:
        nonlocal index
        body(index)
        index = index + step

    while_(lambda: branch_on(step > 0, lambda: index < stop, lambda: index > stop), trip, stopped, frame)
