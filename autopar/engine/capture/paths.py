"""Tracing one control-flow path, a branch's arm or a loop's body, in isolation from its surroundings."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..ir.builder import Builder, bind
from ..ir.graph import Value
from ..ir.origin import user_line
from ..ir.primitives.host import Callback
from .errors import refusal
from .join import UNUSED, JoinError, Slot, extract, merge
from .locations import UNBOUND, Cell, Location, cells_of
from .rewrite import RESULT, RETURNED, is_flag
from .snapshots import tensors_held_by
from .state import Scope, Variable, current_scope, read, read_even_if_stale, rebind
from .trees import leaves, map_leaves

Frame = Callable[[], Any] | None
"""A closure over all the variables of the function that is being traced."""

Templates = dict[Location, Any]

DELIBERATE = "_raised_by_a_statement"


class Written(Location):
    """A tensor or Parameter that is assigned to in place."""

    def get(self) -> Value:
        return read_even_if_stale(self.holder)

    def set(self, content: Variable | Value) -> None:
        rebind(self.holder, read(content) if isinstance(content, Variable) else content)


class Path:
    """The nodes that a path records, and the value that it leaves in each Location."""

    def __init__(self, before: dict[Location, Any], frame: Frame) -> None:
        self.before = before
        self.locals = set(cells_of(frame) if frame else ())
        self.builder = Builder()
        self.scope = Scope(self.builder)
        self.changes: dict[Location, Any] = {}
        self.error: Exception | None = None
        """The error of a `raise` statement that ends the path. It is raised when the graph runs."""

    @contextmanager
    def entered(self) -> Iterator[None]:
        with self.builder, self.scope:
            yield

    def trace(self, function: Callable[[], Any]) -> Any:
        """Run the function, record what it changed, and roll that back."""
        result = UNUSED
        with self.entered():
            try:
                result = function()
            except Exception as error:
                if not hasattr(error, DELIBERATE):
                    raise
                self.error = error
                self.scope.root.raised.append(error)
                bind(Callback(self._raise), [])
        for location, old in self.before.items():
            if not location.same(old, new := location.get()):
                if not location.can_join:
                    raise changed_under_a_condition(location)
                self.changes[location] = new
                location.set(old)
        self.changes |= {
            Written(variable, "a tensor"): value for variable, value in self.scope.writes.items()
        }
        return result

    def _raise(self) -> None:
        assert self.error is not None
        raise self.error

    def content(self, location: Location) -> Any:
        """The value that the path leaves in the location, or UNUSED."""
        if self.error is not None:
            return UNUSED
        if location in self.locals and not is_flag(location.name):
            # After a return only the result is live, and before it everything else is.
            returned = self._left_in(next(cell for cell in self.locals if cell.name == RETURNED))
            if returned is (location.name != RESULT):
                return UNUSED
        return self._left_in(location)

    def _left_in(self, location: Location) -> Any:
        return self.changes[location] if location in self.changes else location.get()

    def enclosed_in(self, templates: Any) -> list[Variable]:
        """The tensors that the path created, and that live on in the closures and partials among the templates."""
        options = [option for slot in leaves(templates, Slot) for option in slot.options]
        held = tensors_held_by(*options, *leaves(templates, Callable))  # type: ignore[arg-type]
        return [tensor for tensor in held if tensor._home is self.scope and not tensor._persistent]

    def values(self, templates: Templates) -> list[Value]:
        """What goes in the templates' Slots."""
        contents = {location: self.content(location) for location in templates}
        with self.entered():
            return [
                value for location in templates for value in extract(templates[location], contents[location])
            ]


def changed_under_a_condition(location: Location) -> Exception:
    return refusal(
        f"'{location.name}' is changed under a condition that depends on a tensor, but Python's "
        "objects can't change while a graph runs. Keep the value in a local variable or a Parameter."
    )


def joined(location: Location, a: Any, b: Any, may_choose: bool = False) -> Any:
    """The template for a location. On a conflict a variable becomes unbound, and anything else is an error."""
    try:
        return merge(a, b, may_choose)
    except JoinError as conflict:
        if not isinstance(location, Cell):
            raise refusal(
                f"'{location.name}' is {conflict}, under a condition that depends on a tensor. A list or dict can't "
                "grow there: make a tensor of the full size first, and assign to its rows."
            ) from None
        _, line = user_line()
        subject = "the function's result" if location.name == RESULT else f"'{location.name}'"
        reason = (
            f"Join Failed: {subject} is {conflict}, and the choice at line {line} depends on a tensor. "
            "Give it a value of one shape on every path, and before a loop that assigns it."
        )
        lost = current_scope().root.lost
        # If an inner conflict had already unbound it, that is the cause.
        lost[location.name] = lost.get(location.name, reason) if a is UNBOUND or b is UNBOUND else reason
        return UNBOUND


def filled(template: Any, values: Iterator[Value], example: Variable) -> Any:
    return map_leaves(lambda slot: slot.holding(values, example), template, Slot)


def install(templates: Templates, values: Iterable[Value], example: Variable) -> None:
    """Store each template in its location, with tensors like `example` in its Slots."""
    remaining = iter(values)
    for location, template in templates.items():
        if template is not UNUSED:
            location.set(filled(template, remaining, example))


def slot_types(templates: Templates) -> Sequence[Any]:
    return [type for slot in leaves(list(templates.values()), Slot) for type in slot.types]
