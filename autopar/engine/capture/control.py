"""`if`, `while` and `for`: run as Python where Python can decide them, and else recorded as a Branch or Loop."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..ir.attribution import attributed_to, new_call
from ..ir.builder import NeedsData, current_builder, require_room
from ..ir.graph import Value, constant
from ..ir.origin import user_line
from ..ir.primitives.control import branch, loop
from ..ir.primitives.elementwise import cast, invert
from ..ir.primitives.shape import reshape
from ..ir.types import BOOL
from .errors import refusal
from .join import UNUSED, JoinError, extract, fits, merge
from .paths import Frame, Path, Templates, filled, install, joined, slot_types
from .places import UNBOUND, snapshot
from .state import Variable, as_number, peek, read
from .trees import leaves

_DEEPEST_RECURSION = 24
_LONGEST_UNROLLED = 100
"""A longer `range` that a tensor may break out of becomes a Loop."""
_LONGEST_UNSIZED = 1000
_TELLING_NODES = 20_000
"""A loop that has made so many, in more than `_LONGEST_UNROLLED` trips, is taken to go on at that rate."""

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
        place: joined(place, first.content(place), second.content(place), may_choose=True)
        for place in first.changes | second.changes
    }
    # A closure's tensors leave the branch too. The path that didn't make it never calls it.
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
    return result


def _trace(path: Path, function: Callable[[], Any]) -> Any:
    where = user_line()
    if _open_conditions.get().count(where) >= _DEEPEST_RECURSION:
        raise NeedsData(
            f"{where[0]}:{where[1]}: recursion that ends on the value of a tensor can't be compiled. "
            "Write it as a while loop."
        )
    token = _open_conditions.set((*_open_conditions.get(), where))
    try:
        return path.trace(function)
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

    # Even a tensor that is known to be true starts a Loop: there may be very many trips.
    while (condition := goes_on()) is True:
        body()
    if is_traced(condition) or condition:
        _record_loop(condition, lambda: (body(), goes_on())[1], frame)


def _record_loop(condition: Variable, trip: Callable[[], Any], frame: Frame) -> None:
    """Record `while condition: condition = trip()`.

    What the loop carries is what a trip changes, and that may depend on what it carries. So the trip is
    traced again until it changes nothing new.
    """
    before = snapshot(frame, trip)
    start = Path(before, frame)
    templates: Templates = {}

    def trip_from(inputs: Sequence[Value]) -> Any:
        install(templates, inputs, condition)
        return trip()

    while True:
        path = Path(before, frame)
        inputs = [path.builder.input(type) for type in slot_types(templates)]
        following = _trace(path, functools.partial(trip_from, inputs))
        widened = {
            place: UNBOUND
            if templates.get(place) is UNBOUND
            else joined(
                place, templates[place] if place in templates else start.content(place), path.content(place)
            )
            for place in templates | path.changes
        }
        if widened.keys() == templates.keys() and all(
            fits(templates[place], widened[place]) for place in widened
        ):
            break
        templates = widened
    with path.entered():
        again = read(following) if isinstance(following, Variable) else constant(following is True)
    with attributed_to(new_call("while")):
        initial = [value for place in templates for value in extract(templates[place], start.content(place))]
        carried = [path.builder.input(again.type), *inputs]
        _, *outputs = loop(
            path.builder, carried, [again, *path.values(templates)], [read(condition), *initial]
        )
    install(templates, outputs, condition)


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
        if made > _TELLING_NODES and done > _LONGEST_UNROLLED and isinstance(items, Sized) and not may_jump:
            require_room(earlier + made * len(items) // done)  # Tracing up to the limit takes half a minute.
        if not is_traced(stopped()):
            if stopped():
                break
        elif isinstance(items, range) and len(items) > _LONGEST_UNROLLED:
            return _count(TensorRange(item + items.step, items.stop, items.step), body, stopped, frame)
        elif not isinstance(items, Sized) and done > _LONGEST_UNSIZED:
            raise refusal("this loop would be unrolled without end, as only a tensor stops it. Use `while`.")
    return None


def _count(bounds: TensorRange, body: Callable[[Any], Any], stopped: Callable[[], Any], frame: Frame) -> None:
    index, stop, step = bounds.start, bounds.stop, bounds.step

    def trip() -> None:
        nonlocal index
        body(index)
        index = index + step

    while_(lambda: branch_on(step > 0, lambda: index < stop, lambda: index > stop), trip, stopped, frame)
