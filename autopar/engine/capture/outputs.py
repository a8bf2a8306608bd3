"""The graph's outputs: the tensors that leave a trace, and how the caller's objects are made from them after a run."""

import copy
import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..ir.graph import Value
from .changes import Change
from .effects import Alias, ChosenResult, Finder, Held, SharedResult, Store, Template
from .errors import refusal
from .snapshots import tensors_held_by
from .source import is_users_class
from .state import Scope, Variable, peek, possible_aliases
from .trees import children, containers, inputs_of, leaves, rebuild

Sources = Mapping[Variable, tuple[int | Held, Value]]
"""For each tensor that stands for one from outside: where that is, and its Value when the call begins."""


class GraphOutputs:
    def __init__(self, scope: Scope, sources: Sources, existing: Mapping[int, Any], returned: Any) -> None:
        """`existing` has, by their ids, the objects that outlive the trace."""
        self._scope, self._sources, self._existing = scope, sources, existing
        self.tensors: list[Variable] = leaves(returned)
        self._places = {tensor: place for place, tensor in enumerate(self.tensors)}
        self._left = dict.fromkeys(self.tensors)
        """Those that the caller can see, unless an Alias stands for them."""
        self._stored: set[Variable] = set()
        anew = {id(container) for container in containers(returned) if leaves(container)}
        self.returned = self._template(returned, self._result, existing.keys() - anew)

    def store(self, change: Change, argument: int | None, is_read: bool) -> Store:
        """`is_read` says whether the function may read what it stores, at its next call."""

        def stored(tensor: Variable) -> Template:
            if tensor._base is not None and not self._scope.made(tensor._base):
                raise _cannot_store(change, "a view of a tensor from outside", "Store its copy().")
            if tensor._is_number and is_read:
                raise _cannot_store(change, "a number that a tensor decides", "Keep it in a Tensor.")
            if not self._scope.made(tensor) and tensor not in self._sources:
                return lambda outputs: tensor
            self._stored.add(tensor)
            made = self._result(tensor)
            if tensor not in self._sources and tensor in self._places:
                self._left[tensor] = None
            return (lambda outputs: made(outputs).item()) if tensor._is_number else made

        return Store(change.location, self._template(change.new, stored, self._existing), argument)

    def aliases(self) -> list[Alias]:
        """One for each tensor from outside that the function wrote to or stored."""
        return [
            Alias(self._place(tensor), source, peek(tensor) is not value)
            for tensor, (source, value) in self._sources.items()
            if peek(tensor) is not value or tensor in self._stored
        ]

    def distinct(self) -> list[tuple[Finder, Finder]]:
        pairs = (pair for pair in self._scope.compared if all(map(self._is_outside, pair)))
        return [(self._finder(a), self._finder(b)) for a, b in pairs if self._sources.keys() & {a, b}]

    def may_be_chosen(self) -> bool:
        """Whether a branch or loop decides if a tensor that leaves shares its elements with another."""
        return any(map(self._may_be_chosen, self._owners))

    def shared(self) -> list[SharedResult | ChosenResult]:
        """How the tensors that leave come to share their elements as they would op by op. Bases come first."""
        hidden = set()
        for origin, owners in self._common_origins().items():
            if origin._home is self._scope and origin not in self._scope.origins:
                self._place(origin)
                self._left[origin] = None
            else:  # computed in a branch or loop, where no output can stand for it
                hidden.update(owners)
        views = defaultdict(list)
        for tensor in self._left:
            if tensor._base is not None:
                views[tensor._base].append(tensor)
        for base, group in views.items():
            if not self._is_outside(base) and (self._may_be_chosen(base) or _overlap(group)):
                self._place(base)
                self._left[base] = None
        owners = [tensor for tensor in self._left if tensor._base is None]
        found = [
            *(self._shared(self._places[tensor], tensor) for tensor in owners if self._is_outside(tensor)),
            *(self._chosen(tensor, tensor in hidden) for tensor in owners if self._may_be_chosen(tensor)),
            *(self._shared(self._places[view], view) for group in views.values() for view in group),
        ]
        return [result for result in found if result]

    def _may_be_chosen(self, tensor: Variable) -> bool:
        if tensor not in self._scope.origins and not tensor._may_be:
            return False
        others = possible_aliases(tensor, self._scope)
        return bool(tensor._may_be) or any(
            other._may_be or self._is_outside(other) or other in self._owners for other in others
        )

    @functools.cached_property
    def _owners(self) -> set[Variable]:
        return set(map(_owner, self._left))

    def _common_origins(self) -> dict[Variable, list[Variable]]:
        """The computed tensors whose elements several that leave may have, each with those."""
        found = defaultdict(list)
        for owner in dict.fromkeys(map(_owner, self._left)):
            pending, seen = [owner], set()
            while pending:
                if (origin := pending.pop()) not in seen and not self._is_outside(origin):
                    seen.add(origin)
                    found[origin].append(owner)
                    pending += self._scope.origins.get(origin, ())
        return {origin: owners for origin, owners in found.items() if len(owners) > 1}

    def _chosen(self, tensor: Variable, has_hidden_twin: bool) -> ChosenResult:
        assert tensor._candidate is not None and self._scope.candidates is not None
        place = self._places[tensor]
        options: dict[int, SharedResult | None] = {0: None} if has_hidden_twin else {}
        bases = {}
        for number, other in enumerate(self._scope.candidates, 1):
            if self._is_visible(_owner(other)):
                is_alike = (other.shape, other.dtype) == (tensor.shape, tensor.dtype)  # type: ignore[attr-defined]
                options[number] = self._shared(place, other) if is_alike else None
                bases[number] = self._finder(_owner(other))
        return ChosenResult(place, self._place(tensor._like(tensor._candidate)), options, bases)

    def _shared(self, place: int, tensor: Variable) -> SharedResult | None:
        if tensor._base is None:
            return SharedResult(place, self._finder(tensor))
        if not self._is_visible(tensor._base):
            return None
        view, indices = tensor._viewer()
        return SharedResult(place, self._finder(tensor._base), view, list(map(self._place, indices)))

    def _is_outside(self, tensor: Variable) -> bool:
        return tensor in self._sources or not self._scope.made(tensor)

    def _is_visible(self, tensor: Variable) -> bool:
        return self._is_outside(tensor) or tensor in self._left

    def _finder(self, tensor: Variable) -> Finder:
        source, _ = self._sources.get(tensor, (None, None))
        if isinstance(source, int):
            return lambda outputs, arguments: inputs_of(arguments)[source]
        if isinstance(source, Held):
            return lambda outputs, arguments: source.find()
        if self._scope.made(tensor):
            place = self._places[tensor]
            return lambda outputs, arguments: outputs[place]
        return lambda outputs, arguments: tensor

    def _place(self, tensor: Variable) -> int:
        if tensor not in self._places:
            self._places[tensor] = len(self.tensors)
            self.tensors.append(tensor)
        return self._places[tensor]

    def _result(self, tensor: Variable) -> Template:
        if tensor._persistent and tensor not in self._places:  # one that the function made and stored
            if peek(tensor).data is None:
                raise refusal(
                    "a Parameter is made from a computed tensor, which a graph can't do. Make it in __init__.",
                    runs_op_by_op=True,
                )
            return lambda outputs: tensor
        place = self._place(tensor)
        own = () if self._is_outside(tensor) or tensor._persistent else vars(tensor).items()
        attributes = {
            name: self._template(item, self._result, self._existing) for name, item in own if name[0] != "_"
        }

        def with_attributes(outputs: Any) -> Variable:
            vars(outputs[place]).update({name: make(outputs) for name, make in attributes.items()})
            return outputs[place]

        return with_attributes if attributes else lambda outputs: outputs[place]

    def _template(
        self, item: Any, of_tensor: Callable[[Variable], Template], kept: Collection[int]
    ) -> Template:
        """How to make `item` anew. The objects whose ids are `kept` stay themselves."""
        if isinstance(item, Variable):
            return of_tensor(item)
        if id(item) in kept:
            return lambda outputs: item
        if (items := children(item)) is not None:
            parts = [self._template(part, of_tensor, kept) for part in items]
            blank = rebuild(item, [None] * len(parts))
            return lambda outputs: rebuild(blank, [part(outputs) for part in parts])
        held = tensors_held_by(item)
        if isinstance(item, Iterator) or any(tensor._home and peek(tensor).data is None for tensor in held):
            raise refusal(
                f"a {type(item).__name__} of computed tensors can't leave a graph. Use a tuple, list or dict.",
                runs_op_by_op=True,
            )
        is_data = isinstance(item, np.ndarray | set | deque | bytearray | SimpleNamespace)
        if held or not (is_data or is_users_class(type(item))):
            return lambda outputs: item
        memo = {key: self._existing[key] for key in kept}
        try:
            original = copy.deepcopy(item, dict(memo))
        except TypeError:  # it holds a lock, say
            return lambda outputs: item
        return lambda outputs: copy.deepcopy(original, dict(memo))


def _owner(tensor: Variable) -> Variable:
    return tensor if tensor._base is None else tensor._base


def _overlap(views: Iterable[Variable]) -> bool:
    """Whether two may have an element in common. Of many, it is assumed, since comparing is quadratic."""
    pairs = list(itertools.islice(itertools.combinations(views, 2), 1000))
    return len(pairs) == 1000 or any(a._overlaps(b) for a, b in pairs)


def _cannot_store(change: Change, what: str, advice: str) -> Exception:
    return refusal(
        f"'{change.location.name}' is set to {what}, which a graph can't keep. {advice}", runs_op_by_op=True
    )
