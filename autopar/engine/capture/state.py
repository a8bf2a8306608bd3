"""Functionalization of Variables, the mutable boxes behind the API's tensors and Parameters.

During tracing, a write doesn't reach a box from outside: it is recorded in the current scope, where later reads find
it. That keeps a Parameter's reads and writes in program order in a pure graph.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..ir.builder import Builder, NeedsData, current_builder
from ..ir.graph import Source, Value, constant
from ..ir.origin import user_line
from ..ir.primitives.elementwise import cast, equal, select
from ..ir.primitives.markers import StopGradient
from ..ir.primitives.shape import reshape
from ..ir.types import BOOL, FLOAT32, INT64
from .copies import outdate_copies

_current: ContextVar[Scope | None] = ContextVar("scope", default=None)


class Variable:
    """A mutable reference to a Value. Tensor inherits its members, so they are private: use the functions below."""

    _persistent = False
    """Whether graphs take it as state instead of a constant, so that their writes to it persist."""

    _is_number = False
    """Whether it is a traced Python number. It is then weakly typed, and takes the other operand's dtype."""

    _may_be: tuple[Variable, ...] = ()
    """The persistent variables that it aliases on some paths through the branches and loops before it."""

    _base: Variable | None = None
    """The tensor of which it is a view."""

    _which: Value
    """With `_may_be`: the one that it aliases on the path taken, counting from 1, or 0 for none."""

    _candidate: Value | None = None
    """For a branch's or loop's result: which of `Scope.candidates` it is on the path taken."""

    _is_read_only = False
    """Whether it is a copy that a compiled call returned in place of a view, which a write should have reached."""

    def __init__(self, value: Value) -> None:
        self._value = value.as_global() if self._persistent else value
        self._home = _current.get()

    def _like(self, value: Value) -> Any:
        """A new, plain tensor of the API's."""
        return Variable(value)

    def _traits(self) -> dict[str, Any]:
        """The attributes in which code could tell it from a new tensor of its type."""
        return {}

    def _stand_in(self, value: Value) -> Any:
        """A new tensor that takes its place in a trace."""
        twin = self._like(value)
        for name, trait in self._traits().items():
            setattr(twin, name, trait)
        return twin

    def _overlaps(self, other: Any) -> bool:
        """For two views of one base: whether they may have an element in common."""
        raise NotImplementedError

    def _after_write(self) -> None:
        """A hook, called outside any trace."""

    def _viewer(self) -> tuple[Callable[..., Any], list[Any]]:
        """For a view: a function `(base, copy of the view, *indices)` that takes it again, and its indices."""
        raise NotImplementedError

    def _printed(self) -> str:
        """The text that a graph prints for it."""
        return str(self._value.read())


class Scope:
    """The writes made while tracing one graph: a whole function, a branch or a loop's body."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.parent = _current.get()
        self.root: Scope = self.parent.root if self.parent else self
        self.writes: dict[Variable, Value] = {}
        self.state: dict[Variable, Value] = {}
        """In the root: the graph's input for each persistent variable that it uses."""
        self.guards: dict[Any, Callable[[], Any]] = {}
        """In the root: the guards, each of which observes one thing outside the graph that the graph depends on."""
        self.lost: dict[str, str] = {}
        """In the root: the reason for each Python variable that tensor control flow left unbound."""
        self.asks_for_graph: Callable[[], bool] = bool
        """In the root: whether the user asked for a graph, which makes a Python random draw a constant."""
        self.constant_draw: tuple[Any, ...] = ()
        """In the root: the file and line of such a draw."""
        self.float_dtype = FLOAT32
        """In the root: the dtype of traced Python floats. It is float64 in a graph that computes in that."""
        self.has_traced_floats = False
        self.origins: dict[Variable, list[Variable]] = {}
        """In the root: each plain tensor that left a branch or loop, with those that it is on some path."""
        self.joins: dict[Variable, list[Variable]] = {}
        """In the root: the reverse."""
        self.stale: set[Variable] = set()
        """The tensors that a write through such an alias may have changed. Their Values can't be trusted."""
        self.watched: list[Any] = []
        """In the root: Locations that no path may change, besides those in its snapshot."""
        self.candidates: list[Variable] | None = None
        """In the root, if a result may be an alias: the tensors that a branch or loop may pass on."""
        self.compared: list[tuple[Variable, Variable]] = []
        """In the root: the pairs of tensors that `is` found to be two."""
        self.raised: list[Exception] = []
        """In the root: the errors that are raised when the graph runs, on some path."""
        self.outside: Collection[int] = ()
        """In the root: the ids of the objects that the call could reach when it began."""

    def made(self, tensor: Variable) -> bool:
        """Whether the tensor was made during this trace."""
        return tensor._home is not None and tensor._home.root is self.root

    def __enter__(self) -> Scope:
        self._token = _current.set(self)
        return self

    def __exit__(self, *error: Any) -> None:
        _current.reset(self._token)


def is_number(item: Any) -> bool:
    return item._is_number if isinstance(item, Variable) else isinstance(item, bool | int | float)


def number_dtype(number: float) -> np.dtype:
    """The dtype of a Python number where no tensor gives it one."""
    return FLOAT32 if isinstance(number, float) else BOOL if isinstance(number, bool) else INT64


def traced_float_dtype() -> np.dtype:
    """The dtype of a Python float that a tensor decides."""
    root = current_scope().root
    root.has_traced_floats = True
    return root.float_dtype


def as_number(like: Variable, value: Value) -> Any:
    """A traced Python number: a weakly typed scalar tensor."""
    number = like._like(value)
    number._is_number = True
    return number


def current_scope() -> Scope:
    scope = _current.get()
    assert scope is not None
    return scope


def peek(variable: Variable) -> Value:
    """The current Value, with no guard or load: for its type, or to pass it on without reading its data."""
    scope = _current.get()
    while scope is not None:
        if variable in scope.writes:
            return scope.writes[variable]
        scope = scope.parent
    return variable._value


def read(variable: Variable) -> Value:
    """The current Value, to compute with."""
    scope = _current.get()
    while scope is not None:
        if variable in scope.stale:
            raise stale_alias()
        scope = scope.parent
    return read_even_if_stale(variable)


def stale_alias() -> NeedsData:
    file, line = user_line()
    return NeedsData(
        f"{file}:{line}: a tensor was written to, and a branch or loop on tensors decides which other names see "
        "that, which a graph can't follow. Write to a copy(), or use `x = x + y`."
    )


def note_aliases(tensor: Variable, origins: Iterable[Variable]) -> None:
    """Record that a branch's or loop's result is, on some path, one of the origins or a view of it."""
    root = current_scope().root
    for origin in origins:
        root.origins.setdefault(tensor, []).append(origin)
        root.joins.setdefault(origin, []).append(tensor)


def possible_aliases(variable: Variable, root: Scope) -> set[Variable]:
    """The tensors whose elements it has on some path through the branches and loops so far."""
    found = {variable}
    for edges in (root.origins, root.joins):
        pending = list(found)
        while pending:
            new = set(edges.get(pending.pop(), ())) - found
            found |= new
            pending += new
    return found - {variable}


def read_even_if_stale(variable: Variable) -> Value:
    """`read`, for passing the Value on to a tensor that stays stale."""
    value = _read_own(variable)
    for number, other in enumerate(variable._may_be, 1):
        value = _where_it_is(variable, number, read(other), value)
    return value


def _where_it_is(variable: Variable, number: int, then: Value, otherwise: Value) -> Value:
    is_it = equal(variable._which, constant(number, variable._which.dtype))
    return select(is_it, reshape(cast(then, otherwise.dtype), otherwise.shape), otherwise)


def _read_own(variable: Variable) -> Value:
    scope, value = _current.get(), peek(variable)
    if scope is None:
        if isinstance(value.data, Source):
            loaded = Value(value.type, value.read(), is_global=value.is_global)
            if not (value.data.mutable or value.data.is_on_device):
                variable._value = loaded
            value = loaded
        return value.as_global() if variable._persistent else value
    if value is not variable._value or scope.made(variable):
        return value
    if not variable._persistent:
        depend_on(variable, lambda: (variable._value, id(variable._value.data)))
        return value
    root = scope.root
    if variable not in root.state:
        root.state[variable] = root.builder.input(value.type, getattr(variable, "name", ""))
    return root.state[variable]


def write(variable: Variable, value: Value) -> None:
    """Assign. No gradient flows through a write to a persistent variable."""
    if (
        (scope := _current.get()) is not None
        and variable._persistent
        and scope.builder is not current_builder()
    ):
        file, line = user_line()
        raise RuntimeError(
            f"{file}:{line}: a Parameter can't be written in the gradient of a branch or loop on tensors. "
            "Write it in the forward pass, or outside the branch or loop."
        )
    if variable._is_read_only:
        file, line = user_line()
        raise ValueError(
            f"{file}:{line}: a compiled call returned this tensor as a read-only copy of a part of another. "
            "Write to that other tensor, or to this one's copy()."
        )
    if scope is not None:
        scope.stale.update(possible_aliases(variable, scope.root))
    for number, other in enumerate(variable._may_be, 1):
        rebind(other, _where_it_is(variable, number, StopGradient()(value), read(other)))
    rebind(variable, StopGradient()(value) if variable._persistent and current_builder() else value)
    if scope is None:
        outdate_copies([variable])
        variable._after_write()


@contextmanager
def substituted(variable: Variable, value: Value) -> Iterator[None]:
    """Let the variable read as `value`, an alias of what it holds, until it is written or the `with` ends."""
    before = read(variable) if _current.get() else variable._value
    rebind(variable, value)
    value = peek(variable)
    try:
        yield
    finally:
        if peek(variable) is value:
            rebind(variable, before)


def depend_on(key: Any, guard: Callable[[], Any]) -> None:
    """Add a guard: the graph being traced, if any, is retraced when `guard()` returns something else."""
    if (scope := _current.get()) is not None:
        scope.root.guards[key] = guard


def rebind(variable: Variable, value: Value) -> None:
    """Assign like `write`, but let gradients flow."""
    scope = _current.get()
    if scope is None or variable._home is scope:
        variable._value = value.as_global() if variable._persistent else value
    else:
        read_even_if_stale(variable)  # so that what is only ever written is state too
        scope.writes[variable] = value
