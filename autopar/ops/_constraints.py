"""Putting the user's sharding constraints into a graph: on an op's operands, or on those of any call."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from .. import context
from ..common.layout import Layout
from ..common.parameter import Parameter
from ..common.tensor import Tensor, wrap
from ..engine.capture.state import peek, read, substituted
from ..engine.capture.trees import leaves, with_leaves
from ..engine.ir.attribution import current_attribution
from ..engine.ir.builder import is_tracing
from ..engine.ir.graph import Value
from ..engine.ir.primitives.markers import ShardingConstraint
from ._base import call_as

Entry = tuple[int, ...] | Layout
"""One tensor's constraint: a slice count for each dimension, or a Layout."""
Strategy = Sequence[Entry]


def constraints_apply() -> bool:
    return is_tracing() and context._tensors_are_global()


def check_strategy(owner: str, name: str, strategy: Any) -> None:
    if strategy is not None and not (
        isinstance(strategy, tuple | list) and all(map(_is_entry, _flattened(strategy)))
    ):
        raise TypeError(
            f"For '{owner}', '{name}' should be a tuple with a tuple of ints or a Layout for each "
            f"tensor, such as ((2, 1), (1, 1)), but got {strategy!r}"
        )
    entries_of(strategy)  # which refuses a Layout that is only a mesh


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, Layout) or (
        isinstance(entry, tuple | list) and all(isinstance(count, int) for count in entry)
    )


def _flattened(strategy: Sequence[Any]) -> list[Any]:
    """The entries of a list of tensors, such as Concat's, may be in a tuple of their own."""

    def is_group(entry: Any) -> bool:
        return isinstance(entry, tuple | list) and len(entry) > 0 and all(map(_is_entry, entry))

    return [each for entry in strategy for each in (entry if is_group(entry) else [entry])]


def slices_of(entry: Entry) -> tuple[int, ...]:
    return entry._sharding().slices if isinstance(entry, Layout) else tuple(entry)


def entries_of(strategy: Strategy | None) -> list[Entry]:
    """A scalar has nothing to cut, so it needs no entry, and may have an empty one."""
    return [entry for entry in _flattened(strategy or ()) if slices_of(entry)]


def constrained(tree: Any, strategy: Strategy | None, stack: ExitStack, binds_state: bool = False) -> Any:
    """The tree with its tensors constrained. Until `stack` closes, a write to one of those reaches the original."""
    tensors, entries, (origin, tags) = leaves(tree), entries_of(strategy), current_attribution()
    places = [place for place, tensor in enumerate(tensors) if tensor.ndim][: len(entries)]
    counts = list(map(slices_of, entries))
    if [tensors[place].ndim for place in places] != list(map(len, counts)) or any(
        min(each) < 1 for each in counts
    ):
        shapes = " and ".join(str(tensor.shape) for tensor in tensors)
        raise RuntimeError(
            f"{origin.blame}the strategy {strategy} doesn't fit shapes {shapes}: give a positive slice count, or "
            "a Layout's axis, for each dimension of each tensor"
        )

    def marker(entry: Entry) -> ShardingConstraint:
        if isinstance(entry, Layout):
            return ShardingConstraint(
                slices_of(entry), tags.call, sharding=entry._sharding(), binds_state=True
            )
        return ShardingConstraint(tuple(entry), tags.call, binds_state=binds_state)

    values = [marker(entry)(read(tensors[place])) for place, entry in zip(places, entries, strict=True)]
    for place, value in zip(places, values, strict=True):
        tensor = tensors[place]
        if tensor._persistent and sum(other is tensor for other in tensors) == 1:
            stack.enter_context(substituted(tensor, value))
        else:
            tensors[place] = wrap(value)
            stack.callback(_write_back, tensor, tensors[place], value)
    return with_leaves(tree, tensors)


def _write_back(original: Tensor, stand_in: Tensor, before: Value) -> None:
    if peek(stand_in) is not before:
        original[...] = stand_in


class CallConstraints:
    """The constraints of `Cell.shard` or `parallel.shard`. They hold where a call begins and ends, not inside it."""

    def __init__(
        self,
        function: Any,
        in_strategy: Strategy,
        out_strategy: Strategy | None,
        parameter_plan: Mapping[str, Entry] | None,
    ) -> None:
        check_strategy("shard", "in_strategy", in_strategy)
        check_strategy("shard", "out_strategy", out_strategy)
        if not isinstance(parameter_plan, Mapping | None) or not all(
            map(_is_entry, (parameter_plan or {}).values())
        ):
            raise TypeError(
                "For 'shard', 'parameter_plan' should be a dict with a tuple of ints or a Layout for each name, but "
                f"got {parameter_plan!r}"
            )
        self._inputs, self._outputs = in_strategy, out_strategy
        self._parameters = [(_named(function, name), entry) for name, entry in (parameter_plan or {}).items()]

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not constraints_apply():
            return function(*args, **kwargs)
        with ExitStack() as stack:
            for parameter, entry in self._parameters:
                call_as("shard", constrained, parameter, [entry], stack, binds_state=True)
            args, kwargs = call_as("shard", constrained, (args, kwargs), self._inputs, stack)
            return call_as("shard", constrained, function(*args, **kwargs), self._outputs, stack)


def _named(cell: Any, name: str) -> Parameter:
    """A Cell's Parameter by its name, or by its path from the Cell. Either may begin with "self."."""
    if not hasattr(cell, "parameters_and_names"):
        raise TypeError(f"For 'shard', a 'parameter_plan' needs a Cell, but got {cell!r}")
    known = dict(cell.parameters_and_names()) | cell.parameters_dict()
    if (parameter := known.get(str(name).removeprefix("self."))) is None:
        raise ValueError(f"For 'shard', 'parameter_plan' names {name!r}, which is none of {sorted(known)}")
    return parameter
