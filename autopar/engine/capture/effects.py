"""Effects: what a compiled call does outside its graph, to its arguments and to the objects that it can reach.

Each tensor that the call leaves somewhere is one more output of the graph, and is stored after the run.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..ir.graph import Value
from .copies import read_only_copy
from .errors import CaptureError, refusal
from .locations import Location
from .state import Variable, peek, write
from .trees import containers, inputs_of, leaves

Outputs = Sequence[Variable]
Template = Callable[[Outputs], Any]
"""A function from the graph's outputs to a Python value that holds some of them."""
Finder = Callable[[Outputs, Any], Variable]
"""A function from the outputs and the arguments to one of them, or to a held tensor."""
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
    """An output that shares its elements: a tensor from outside, or a view of one or of another output."""

    output: int
    base: Finder
    view: Callable[..., Variable] | None = None
    indices: Sequence[int] = ()
    """The places among the outputs of the view's tensor indices."""

    def tensor(self, outputs: Outputs, arguments: Any, may_share: bool) -> Variable:
        base, own = self.base(outputs, arguments), outputs[self.output]
        if base is own or not may_share:
            return own if base is own else read_only_copy(own, base)
        if self.view is None:
            return base
        return self.view(base, own, *(outputs[place] for place in self.indices))


@dataclass(frozen=True)
class ChosenResult:
    """An output whose elements are shared on some paths through a branch or loop."""

    output: int
    candidate: int
    """The place among the outputs of its `_candidate`."""
    options: Mapping[int, SharedResult | None]
    """What it is for each number. None stands for a view that can't be taken again."""
    bases: Mapping[int, Finder]
    """The tensor whose elements it has, for each number."""

    def tensor(self, outputs: Outputs, arguments: Any, may_share: bool) -> Variable:
        number = int(peek(outputs[self.candidate]).read())
        if abs(number) not in self.options:
            return outputs[self.output]
        if option := self.options.get(number):
            return option.tensor(outputs, arguments, may_share)
        own, find = outputs[self.output], self.bases.get(abs(number))
        return read_only_copy(own, find(outputs, arguments) if find else own)


@dataclass(frozen=True)
class Effects:
    stores: Sequence[Store]
    aliases: Sequence[Alias]
    shared: Sequence[SharedResult | ChosenResult]
    distinct: Sequence[tuple[Finder, Finder]]
    """The tensors from outside that the trace compared by `is`, and took to be two."""
    held: Sequence[Held]
    others: Sequence[Variable]
    """The other tensors from outside that the graph reads: its constants and its state."""

    def targets(self, arguments: Any) -> list[Variable]:
        """The tensor behind each alias. Refuses a call in which two names of a written tensor would differ."""
        if any(first((), arguments) is second((), arguments) for first, second in self.distinct):
            raise refusal(
                "this call asks whether two of its tensors are one, which they are. Pass that as a bool.",
                runs_op_by_op=True,
            )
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
        for result in self.shared:
            outputs[result.output] = result.tensor(outputs, arguments, may_share=own_part is None)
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


def held_in(location: Location) -> Iterator[Held]:
    """State for each plain tensor in the Location."""
    for place, leaf in enumerate(leaves(location.get())):
        if not leaf._persistent:
            yield Held(lambda place=place: leaves(location.get())[place], location.name)  # type: ignore[misc]


def _owner(tensor: Variable) -> int:
    return id(tensor if tensor._base is None else tensor._base)
