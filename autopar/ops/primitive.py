"""Ops as objects, which hold attributes and can be pinned to a layout."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self

from .. import context
from .._keys import warn_of_no_effect
from ..common.tensor import wrap
from ..common.view import detached
from ..engine.capture.state import read, substituted
from ..engine.capture.trees import leaves, map_leaves, with_leaves
from ..engine.ir.attribution import current_attribution, current_origin, marked
from ..engine.ir.builder import is_tracing
from ..engine.ir.primitives.markers import ShardingConstraint
from ._base import call_as, refuse_when_run

__all__ = ["Primitive", "constexpr", "prim_attr_register"]

Strategy = tuple[tuple[int, ...], ...]


class Primitive:
    """An op. A subclass defines `compute`, in terms of other ops."""

    name: str
    attrs: dict[str, Any]
    in_strategy: Strategy | None = None
    out_strategy: Strategy | None = None
    _recompute: bool | None = None
    compute: Callable[..., Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here, so that a subclass's __init__ needn't call ours.
        self = super().__new__(cls)
        self.name, self.attrs = cls.__name__, {}
        return self

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        pinned = (self.in_strategy or self.out_strategy) and is_tracing() and context._tensors_are_global()
        compute = self._compute_pinned if pinned else self.compute
        if self._recompute is None:
            return call_as(self.name, compute, *args, **kwargs)
        with marked(self._recompute, with_results=True):
            return call_as(self.name, compute, *args, **kwargs)

    def __repr__(self) -> str:
        return f"Prim[{self.name}]"

    def add_prim_attr(self, name: str, value: Any) -> Self:
        self.attrs[name] = value
        setattr(self, name, value)
        return self

    def set_prim_instance_name(self, instance_name: str) -> Self:
        return self.add_prim_attr("instance_name", instance_name)

    def set_stage(self, stage: int) -> Self:
        warn_of_no_effect("set_stage", ": a stage is made of Cells, so set a Cell's pipeline_stage")
        return self.add_prim_attr("stage", stage)

    def init_prim_io_names(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.add_prim_attr("input_names", inputs).add_prim_attr("output_names", outputs)

    def shard(self, in_strategy: Strategy | None = None, out_strategy: Strategy | None = None) -> Self:
        """Pin the op's layout: for each tensor, into how many slices each of its dimensions is cut."""
        for name, strategy in {"in_strategy": in_strategy, "out_strategy": out_strategy}.items():
            if strategy is not None and not _is_strategy(strategy):
                raise TypeError(
                    f"For '{self.name}', '{name}' should be a tuple with a tuple of ints for each "
                    f"tensor, such as ((2, 1), (1, 1)), but got {strategy!r}"
                )
        self.in_strategy, self.out_strategy = in_strategy, out_strategy
        return self

    def recompute(self, mode: bool = True) -> Self:
        """Compute the op's results again in the backward pass, instead of keeping them for it."""
        if not isinstance(mode, bool):
            raise TypeError(f"For '{self.name}', recompute's 'mode' should be bool, but got {mode!r}")
        self._recompute = mode
        return self

    def _strategy_is_of_result(self, operands: Sequence[Any]) -> bool:
        """As in MindSpore, an op that makes new dimensions may have one entry, which cuts its result."""
        entries = [slices for slices in self.in_strategy or () if slices]
        makes_dimensions = not any(x.ndim for x in operands) or self.name in ("OneHot", "Tile")
        return makes_dimensions and len(entries) == 1 and all(x.ndim < len(entries[0]) for x in operands)

    def _compute_pinned(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if self._strategy_is_of_result(leaves((args, kwargs))):
                return _pin(self.compute(*args, **kwargs), self.in_strategy, stack)
            strategy = self.in_strategy
            if strategy and "manual_split" in self.attrs:
                # There the ids' entry says which rank's rows each id counts in, and is no layout.
                refuse_when_run(
                    "'manual_split' can't be run: remove it, and give ids that count in the whole table"
                )
                strategy = strategy[:1]
            args, kwargs = _pin((args, kwargs), strategy, stack)
            # A view would be derived again, from the Parameter without its pin.
            return _pin(map_leaves(detached, self.compute(*args, **kwargs)), self.out_strategy, stack)


def _is_strategy(strategy: Any) -> bool:
    return isinstance(strategy, tuple | list) and all(
        isinstance(slices, tuple | list) and all(isinstance(count, int) for count in slices)
        for slices in strategy
    )


def _pin(tree: Any, strategy: Strategy | None, stack: ExitStack) -> Any:
    tensors, origin = leaves(tree), current_origin()
    # A scalar has nothing to cut, so it needs no entry, and may have an empty one.
    entries = [tuple(slices) for slices in strategy or () if slices]
    places = [place for place, tensor in enumerate(tensors) if tensor.ndim][: len(entries)]
    if [tensors[place].ndim for place in places] != list(map(len, entries)) or any(
        min(slices) < 1 for slices in entries
    ):
        shapes = " and ".join(str(tensor.shape) for tensor in tensors)
        raise RuntimeError(
            f"{origin.file}:{origin.line}: For '{origin.op}', the strategy {strategy} doesn't fit shapes "
            f"{shapes}: give a positive slice count for each dimension of each tensor"
        )
    pins = [
        ShardingConstraint(slices, current_attribution().tags.call)(read(tensors[place]))
        for place, slices in zip(places, entries, strict=True)
    ]
    for place, pin in zip(places, pins, strict=True):
        if tensors[place]._persistent and sum(other is tensors[place] for other in tensors) == 1:
            stack.enter_context(substituted(tensors[place], pin))  # the op may write to it
        else:
            tensors[place] = wrap(pin)
    return with_leaves(tree, tensors)


def prim_attr_register(init: Callable[..., None]) -> Callable[..., None]:
    """Decorates an op's `__init__`, to make each of its arguments an attribute."""

    @functools.wraps(init)
    def register(self: Primitive, *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(init).bind(self, *args, **kwargs)
        bound.apply_defaults()
        for name, value in list(bound.arguments.items())[1:]:
            self.add_prim_attr(name, value)
        init(self, *args, **kwargs)

    return register


def constexpr(
    fn: Callable[..., Any] | None = None, get_instance: bool = True, name: str | None = None
) -> Any:
    """Marks a function of constants. All such code runs while the graph is built, so it changes nothing."""
    if fn is None:
        return functools.partial(constexpr, get_instance=get_instance)
    return fn if get_instance else lambda: fn
