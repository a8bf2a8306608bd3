"""Effects: what a compiled call does outside its graph, to its arguments and to the objects that it can reach.

Each tensor that the call leaves somewhere is one more output of the graph, and is stored after the run.
"""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir.graph import Value
from .errors import CaptureError, refusal
from .locations import Location, tensors_held_by
from .state import Variable, peek, write
from .trees import children, containers, inputs_of, leaves, rebuild

Outputs = Sequence[Variable]
Template = Callable[[Outputs], Any]
"""A function from the graph's outputs to a Python value that holds some of them."""
OwnPart = Callable[[Value, Value], Value]
"""On several ranks: from an argument's new global value, and what this rank passed, to what it gets back."""


class Held(Variable):
    """A graph's state that is loaded, before each call, from a plain tensor that the call replaces or writes to."""

    _persistent = True

    def __init__(self, find: Callable[[], Variable], name: str) -> None:
        self._value, self._home = peek(find()), None
        self.find, self.name = find, name

    def load(self) -> None:
        self._value = peek(self.find())


@dataclass(frozen=True)
class Store:
    location: Location
    template: Template
    argument: int | None
    """If the Location is in a list or dict that was passed in, the place of that among `containers`."""


@dataclass(frozen=True)
class Alias:
    """An output that is a tensor from outside: an input, by its place, or a held one."""

    output: int
    source: int | Held
    is_written: bool


@dataclass(frozen=True)
class SharedResult:
    """A result that shares its elements: a tensor from outside, or a view of one or of another result."""

    output: int
    base: Callable[[Outputs, Any], Variable]
    """From the outputs and the arguments to the tensor that has the elements."""
    view: Callable[..., Variable] | None = None
    indices: Sequence[int] = ()
    """The places among the outputs of the view's tensor indices."""

    def tensor(self, outputs: Outputs, arguments: Any) -> Variable:
        base = self.base(outputs, arguments)
        if not base._is_contiguous():  # the trace took it to be, so op by op a reshape may have copied it
            return outputs[self.output]
        if self.view is None:
            return base
        return self.view(base, outputs[self.output], *(outputs[place] for place in self.indices))


@dataclass(frozen=True)
class Effects:
    stores: Sequence[Store]
    aliases: Sequence[Alias]
    shared: Sequence[SharedResult]
    held: Sequence[Held]
    others: Sequence[Variable]
    """The other tensors from outside that the graph reads: its constants and its state."""

    def targets(self, arguments: Any) -> list[Variable]:
        """The tensor behind each alias. Refuses a call in which two names of a written tensor would differ."""
        given = inputs_of(arguments)
        targets = [
            given[alias.source] if isinstance(alias.source, int) else alias.source.find()
            for alias in self.aliases
        ]
        if not any(alias.is_written for alias in self.aliases):
            return targets
        read = Counter(map(_owner, (*given, *(held.find() for held in self.held), *self.others)))
        for alias, target in zip(self.aliases, targets, strict=True):
            if alias.is_written and read[_owner(target)] > 1:
                raise reached_twice()
        return targets

    def carry_out(
        self, outputs: list[Variable], targets: Sequence[Variable], arguments: Any, own_part: OwnPart | None
    ) -> None:
        """Make the writes and stores. An output that is a tensor from outside is replaced by that tensor."""
        for alias, target in zip(self.aliases, targets, strict=True):
            if alias.is_written:
                value = peek(outputs[alias.output])
                is_passed = isinstance(alias.source, int)
                write(target, own_part(value, peek(target)) if own_part and is_passed else value)
            if peek(target).type == peek(outputs[alias.output]).type:
                outputs[alias.output] = target
        # On several ranks, reading a view would gather its base, which one rank can't do alone.
        for result in self.shared if own_part is None else ():
            outputs[result.output] = result.tensor(outputs, arguments)
        passed = list(containers(arguments))
        for store in self.stores:
            location = store.location
            if store.argument is not None:
                location = copy.copy(location)
                location.holder = passed[store.argument]
            location.set(store.template(outputs))


def reached_twice() -> CaptureError:
    return refusal(
        "this call writes to a tensor that it also reaches in another way, which a graph can't follow. Pass a copy.",
        runs_op_by_op=True,
    )


def template_of(
    item: Any, output_for: Callable[[Variable], int | None], existing: Collection[int]
) -> Template:
    """How to make `item` anew. Objects whose ids are among the `existing` ones stay themselves."""
    if isinstance(item, Variable):
        index = output_for(item)
        return (lambda outputs: item) if index is None else (lambda outputs: outputs[index])
    if id(item) in existing:
        return lambda outputs: item
    if isinstance(item, np.ndarray | set):
        original = item.copy()
        return lambda outputs: original.copy()
    if (items := children(item)) is not None:
        parts = [template_of(part, output_for, existing) for part in items]
        blank = rebuild(item, [None] * len(parts))
        return lambda outputs: rebuild(blank, [part(outputs) for part in parts])
    if any(tensor._home and peek(tensor).data is None for tensor in tensors_held_by(item)):
        raise refusal(
            f"a {type(item).__name__} that holds computed tensors can't leave a graph. Use a tuple, list or dict.",
            runs_op_by_op=True,
        )
    return lambda outputs: item


def held_in(location: Location) -> Iterator[Held]:
    """State for each plain tensor in the Location."""
    for place, leaf in enumerate(leaves(location.get())):
        if not leaf._persistent:
            yield Held(lambda place=place: leaves(location.get())[place], location.name)  # type: ignore[misc]


def _owner(tensor: Variable) -> int:
    return id(tensor if tensor._base is None else tensor._base)
