"""Ops as objects, which hold attributes and sharding constraints."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self

from .. import context
from .._keys import warn_of_no_effect
from ..common.layout import Layout
from ..common.tensor import Tensor, wrap
from ..common.view import detached
from ..engine.capture.state import read
from ..engine.capture.trees import leaves, map_leaves
from ..engine.ir.attribution import marked
from ._base import call_as
from ._constraints import Strategy, check_strategy, constrained, constraints_apply, entries_of, slices_of

__all__ = ["Primitive", "constexpr", "prim_attr_register", "reshard"]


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
        is_constrained = (self.in_strategy or self.out_strategy) and constraints_apply()
        compute = self._compute_pinned if is_constrained else self.compute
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

    def del_prim_attr(self, name: str) -> Self:
        if name in self.attrs:
            del self.attrs[name], vars(self)[name]
        return self

    def set_device(self, device_target: str) -> Self:
        if device_target != context.get_context("device_target"):
            warn_of_no_effect("Primitive.set_device", ", where all of a rank's ops run on one device")
        return self.add_prim_attr("primitive_target", device_target)

    def place(self, role: str, rank_id: int) -> None:
        raise NotImplementedError("autopar has no parameter server to place an op on: use shard")

    def set_stage(self, stage: int) -> Self:
        warn_of_no_effect("set_stage", ": a stage is made of Cells, so set a Cell's pipeline_stage")
        return self.add_prim_attr("stage", stage)

    def init_prim_io_names(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.add_prim_attr("input_names", inputs).add_prim_attr("output_names", outputs)

    def shard(self, in_strategy: Strategy | None = None, out_strategy: Strategy | None = None) -> Self:
        """Constrain the op's operands and results: each by a `Layout`, or by a slice count for each dimension."""
        check_strategy(self.name, "in_strategy", in_strategy)
        check_strategy(self.name, "out_strategy", out_strategy)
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
        entries = list(map(slices_of, entries_of(self.in_strategy)))
        makes_dimensions = not any(x.ndim for x in operands) or self.name in ("OneHot", "Tile")
        return makes_dimensions and len(entries) == 1 and all(x.ndim < len(entries[0]) for x in operands)

    def _compute_pinned(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if self._strategy_is_of_result(leaves((args, kwargs))):
                return constrained(self.compute(*args, **kwargs), self.in_strategy, stack)
            args, kwargs = constrained((args, kwargs), self.in_strategy, stack)
            # A view would be derived again, from the Parameter without its constraint.
            return constrained(map_leaves(detached, self.compute(*args, **kwargs)), self.out_strategy, stack)


def reshard(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor, which at this point of a graph has the sharding that `layout` says."""
    if not isinstance(tensor, Tensor) or not isinstance(layout, Layout):
        kinds = f"{type(tensor).__name__} and {type(layout).__name__}"
        raise TypeError(f"For 'reshard', give a Tensor and a Layout, but got {kinds}")
    if not (entries_of([layout]) and constraints_apply()):
        return tensor
    with ExitStack() as stack:
        return wrap(read(call_as("reshard", constrained, tensor, [layout], stack)))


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
