"""Tracing a function into a graph, with the guards under which it is valid and the effects that go with it.

A trace leaves Python's state as it found it. If the function changed some, the trace is repeated with the tensors
there as the graph's state, and the function is called again to tell a change that settles from one that doesn't.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..ir.builder import Builder
from ..ir.graph import Graph, Value
from ..ir.origin import user_line
from ..ir.types import FLOAT32, FLOAT64, TensorType
from .changes import Change, Unadvanced, changes_since, first_change, restore
from .effects import (
    Effects,
    Held,
    OwnPart,
    Template,
    held_in,
)
from .errors import FROM_TRACING, explaining_lost_variables, refusal
from .guards import Guards
from .impure import DRAWS, watching_unconverted
from .locations import (
    ArrayCopy,
    Cell,
    DictItems,
    Item,
    ListItems,
    Location,
    Namespace,
    RandomState,
)
from .outputs import GraphOutputs
from .reach import Reach, reach_of
from .signatures import Identity, signature
from .snapshots import is_beyond_snapshots
from .state import Scope, Variable, peek, read, stale_alias
from .trees import containers, inputs_of, leaves, map_leaves, with_leaves
from .unrolled_writes import with_rows_concatenated

__all__ = ["Captured", "capture", "inputs_of", "signature"]

_CALLS_TO_SETTLE = 2
"""How many more calls may change Python's state, as filling a cache does, before that counts as endless."""


@dataclass(frozen=True)
class Captured:
    graph: Graph
    variables: tuple[Variable, ...]
    """The variables behind `graph.state`."""
    template: Template
    """What the function returned."""
    wrap: Callable[[Value], Variable]
    guards: Guards
    held: Sequence[Held]
    effects: Effects | None
    written: frozenset[Variable]
    """Those of the variables that the graph may change."""

    def is_current(self) -> bool:
        """Whether all that tracing read from outside the arguments is unchanged. If so, loads the held tensors."""
        if not self.guards.hold():
            return False
        for held in self.held:
            held.load()
        return True

    def results(self, outputs: Sequence[Value]) -> Any:
        """What the function returns when the graph gives `outputs`. With effects: a tensor for each, for `finish`."""
        tensors = list(map(self.wrap, outputs))
        return tensors if self.effects else self.template(tensors)

    def finish(
        self, results: Any, targets: Sequence[Variable], arguments: Any, own_part: OwnPart | None
    ) -> Any:
        """Carry out the effects, and give what the function returns."""
        assert self.effects
        self.effects.carry_out(results, targets, arguments, own_part)
        return self.template(results)


@dataclass
class _Lessons:
    """What earlier traces of the same call found."""

    replaced: list[Location] = field(default_factory=list)
    """Where the function puts new tensors in the places of old ones."""
    written: list[Variable] = field(default_factory=list)
    """The plain tensors from outside that it writes to."""
    float_dtype: np.dtype = FLOAT32
    has_chosen_results: bool = False
    """Whether a branch or loop decides which tensor a result is."""


def capture(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], types: Sequence[TensorType]
) -> Captured:
    """Trace `function`, with tensors of the given types in the places of `inputs_of((args, kwargs))`."""
    lessons = _Lessons()
    try:
        while (captured := _Trace(function, lessons).run((args, kwargs), types)) is None:
            pass
    except Exception as error:
        vars(error)[FROM_TRACING] = True
        raise
    return captured


class _Trace:
    def __init__(self, function: Callable[..., Any], lessons: _Lessons) -> None:
        self.function, self.lessons = function, lessons
        self.builder = Builder()
        self.scope = Scope(self.builder)
        self.scope.float_dtype = lessons.float_dtype
        self.scope.candidates = [] if lessons.has_chosen_results else None
        self.undo = ExitStack()
        self.sources: dict[Variable, tuple[int | Held, Value]] = {}
        """For each tensor that stands for one from outside: where that is, and its Value when the call begins."""
        self.copies: set[int] = set()
        """The ids of the containers that stand for those around such tensors."""
        self.exempt: set[Location] = set()
        self.draws: list[Change] = []
        """The draws that are constants of the graph."""

    def run(self, arguments: Any, types: Sequence[TensorType]) -> Captured | None:
        """The result, or None if there was something to learn, so that the call must be traced again."""
        with self.builder, self.scope, self.undo:
            inputs = [self.builder.input(type, f"input{index}") for index, type in enumerate(types)]
            remaining = iter(inputs)
            self.arguments = map_leaves(
                lambda leaf: leaf if leaf._persistent else leaf._stand_in(next(remaining)), arguments
            )
            self.sources |= zip(inputs_of(self.arguments), enumerate(inputs), strict=True)
            passed = {id(container): place for place, container in enumerate(containers(self.arguments))}
            held = self._hold_tensors()
            reach = self._reach_without_iterators()
            self.undo.callback(restore, reach.contents)
            self.scope.watched = list(filter(is_beyond_snapshots, reach.contents))
            self.scope.outside = reach.objects
            with watching_unconverted() if reach.has_unconverted_code else nullcontext():
                returned = self._call()
            if any(tensor in self.sources or not self.scope.made(tensor) for tensor in self.scope.stale):
                raise stale_alias()
            changes = changes_since(reach.contents)
            if self._learns(changes, reach, passed, inputs):
                return None
            existing = {key: reach.objects[key] for key in reach.objects.keys() - passed.keys() - self.copies}
            leaving = GraphOutputs(self.scope, self.sources, existing, returned)
            stores = [
                leaving.store(change, place, place is None and not reach.is_only_written(change.location))
                for change in changes
                for place in [passed.get(id(change.location.holder))]
            ]
            if not self.lessons.has_chosen_results and leaving.may_be_chosen():
                self.lessons.has_chosen_results = True
                return None
            aliases, shared, distinct = leaving.aliases(), leaving.shared(), leaving.distinct()
            outputs, variables = list(map(read, leaving.tensors)), tuple(self.scope.state)
            state = list(self.scope.state.values())
            graph = self.builder.finish(inputs, outputs, state, list(map(read, variables)))
            written = frozenset(each for each in variables if read(each) is not self.scope.state[each])
            observers = dict(self.scope.guards)
            self._require_settling(changes)
        for each in held:
            each.load()
        for draw in self.draws:
            draw.location.set(draw.new)
        drawn = {draw.location for draw in self.draws}
        stores = [store for store in stores if store.location not in drawn]
        constants = [key for key in observers if isinstance(key, Variable)]
        guarded = {
            location: content
            for location, content in reach.contents.items()
            if id(location.holder) not in passed and id(location.holder) not in self.copies
            if not isinstance(location, RandomState) or any(store.location == location for store in stores)
        }
        arrays = [ArrayCopy(peek(tensor).data, "") for tensor in constants]
        guarded |= {array: array.get() for array in arrays if ArrayCopy.can_change(array.holder)}
        if self.scope.constant_draw:
            observers["draws"] = self.scope.asks_for_graph
        effects = Effects(stores, aliases, shared, distinct, held, [*constants, *variables])
        return Captured(
            with_rows_concatenated(graph),
            variables,
            leaving.returned,
            leaving.tensors[0]._like(Value(outputs[0].type))._like if outputs else Variable,
            Guards(guarded, self.exempt, list(observers.values())),
            held,
            effects if stores or aliases or shared or distinct else None,
            written,
        )

    def _call(self) -> Any:
        args, kwargs = self.arguments
        with explaining_lost_variables(self.scope):
            return self.function(*args, **kwargs)

    def _replace(self, location: Location, content: Any, observer: Callable[[Any], Any]) -> None:
        """Let the trace see other content in the Location, and guard only on what `observer` makes of the real one."""
        self.undo.callback(location.set, location.get())
        location.set(content)
        self.exempt.add(location)
        self.scope.guards[location] = lambda: observer(location.get())

    def _hold_tensors(self) -> list[Held]:
        """Make the tensors that the function replaces or writes to state, so that one graph serves every call."""
        found: list[Held] = []
        for location in self.lessons.replaced:
            content, own = location.get(), list(held_in(location))
            stand_ins = [held.find()._stand_in(read(held)) for held in own]
            self.sources |= {new: (held, peek(new)) for new, held in zip(stand_ins, own, strict=True)}
            remaining = iter(stand_ins)
            content = with_leaves(
                content, [leaf if leaf._persistent else next(remaining) for leaf in leaves(content)]
            )
            self.copies.update(map(id, containers(content)))
            self._replace(location, content, signature)
            found += own
        for tensor in self.lessons.written:
            found.append(held := Held(functools.partial(_itself, tensor), "a tensor"))
            self.scope.writes[tensor] = read(held)
            self.sources[tensor] = held, peek(tensor)
            self.scope.guards[Identity(tensor)] = functools.partial(signature, tensor)
        return found

    def _reach_without_iterators(self) -> Reach:
        reach = reach_of(self.function, self.arguments)
        if not reach.iterators:
            return reach
        for location, content in reach.contents.items():
            for part in _parts(location, content):
                if name := reach.iterators.get(id(part.get())):
                    self._replace(part, Unadvanced(name), type)
        reach = reach_of(self.function, self.arguments)
        for name in reach.iterators.values():  # in a tuple or a bound method, where nothing can stand in
            next(Unadvanced(name))
        return reach

    def _learns(
        self, changes: list[Change], reach: Reach, passed: dict[int, int], inputs: list[Value]
    ) -> bool:
        lessons, is_new = self.lessons, False
        for location, old, _ in changes:
            if id(location.holder) in passed or location in lessons.replaced:
                continue
            if id(location.holder) in self.copies:
                raise refusal(
                    f"'{location.name}' is both changed in place and replaced, which a graph can't follow. Do one.",
                    runs_op_by_op=True,
                )
            if reach.is_only_written(location):
                self.exempt.add(location)
            elif inputs_of(old):
                lessons.replaced.append(location)
                is_new = True
        for tensor, value in self.scope.writes.items() if not is_new else ():
            is_outside = not (tensor._persistent or self.scope.made(tensor) or tensor in self.sources)
            if is_outside and value is not tensor._value:
                lessons.written.append(tensor)
                is_new = True
        if self.scope.has_traced_floats and lessons.float_dtype != FLOAT64:
            used = (value for node in self.builder.nodes for value in node.inputs)
            if any(value.dtype == FLOAT64 for value in (*inputs, *self.scope.state.values(), *used)):
                lessons.float_dtype, is_new = FLOAT64, True
        return is_new

    def _require_settling(self, first: list[Change]) -> None:
        """Refuse a function that would need another graph at every call."""
        changes, freezes = first, self.scope.asks_for_graph()
        for _ in range(_CALLS_TO_SETTLE):
            if all(change.is_of_data for change in changes):
                break
            contents = reach_of(self.function, self.arguments).contents
            self.undo.callback(restore, contents)
            self.builder.nodes.clear()
            self._call()
            changes = changes_since(contents)
        endless = [change.location for change in changes if not change.is_of_data]
        draws = [location for location in endless if isinstance(location, RandomState)]
        if culprits := [location for location in endless if location not in draws] if freezes else endless:
            location, *where = first_change(culprits, self._call) or (culprits[0], *user_line())
            raise refusal(_why_endless(location), runs_op_by_op=True, where=tuple(where))
        if draws:
            self.draws = [change for change in first if isinstance(change.location, RandomState)]
            _, *where = first_change(draws, self._call) or (draws[0], *user_line())
            self.scope.constant_draw = tuple(where)
        if self.scope.constant_draw:
            file, line = self.scope.constant_draw
            message = f"{file}:{line}: in a graph, a Python random draw is a constant. Draw with ops, as in ops.rand."
            warnings.warn_explicit(message, UserWarning, file, line)


def _itself(tensor: Variable) -> Variable:
    return tensor


def _parts(location: Location, content: Any) -> list[Location]:
    if isinstance(location, Namespace):
        return list(map(location.entry, content))
    if isinstance(location, DictItems | ListItems) and isinstance(location.holder, dict | list):
        keys = content if isinstance(content, dict) else range(len(content))
        return [Item(location.holder, key, location.name) for key in keys]
    return [location] if isinstance(location, Cell | Item) else []


def _why_endless(location: Location) -> str:
    if isinstance(location, RandomState):
        return DRAWS
    return (
        f"'{location.name}' changes at each call, which a graph can't do. "
        "Keep it in a Parameter or a Tensor of one shape, or change it outside."
    )
