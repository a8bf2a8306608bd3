"""Functions that call a function once for each slice of its inputs or results."""

from collections.abc import Callable, Sequence
from typing import Any

from ..common.tensor import Tensor
from ..engine.capture.convert import convert
from ..engine.capture.trees import leaves, with_leaves
from ..engine.ir.types import ShapeError
from ._base import axis_of, call_as
from .function.array import stack

__all__ = ["vmap"]


def _axes(axes: Any, tree: Any, name: str) -> list[int | None]:
    """An axis for each tensor of the tree. One axis stands for all the tensors below its place."""
    if not isinstance(axes, tuple | list):
        return [axes] * len(leaves(tree))
    items = tree if isinstance(tree, tuple | list) else [tree]
    if len(axes) != len(items):
        raise ValueError(f"'{name}' is {axes}, but should have {len(items)} members")
    return [axis for own, item in zip(axes, items, strict=True) for axis in _axes(own, item, name)]


def _slices(args: Sequence[Any], in_axes: Any, count: int | None) -> list[Any]:
    pairs = list(zip(leaves(args), _axes(in_axes, args, "in_axes"), strict=True))
    sizes = {x.shape[axis_of(axis, x.ndim)] for x, axis in pairs if axis is not None} | ({count} - {None})
    if len(sizes) != 1 or 0 in sizes:
        raise ShapeError(f"the mapped axes should have one size, above 0, but have {sizes or 'none'}")
    return [
        with_leaves(args, [x if axis is None else x.select(axis, index) for x, axis in pairs])
        for index in range(sizes.pop() or 0)
    ]


def _stacked(results: Sequence[Any], out_axes: Any) -> Any:
    columns: Any = zip(*map(leaves, results), strict=True)
    pairs = zip(columns, _axes(out_axes, results[0], "out_axes"), strict=True)
    joined: list[Tensor] = [parts[0] if axis is None else stack(parts, axis) for parts, axis in pairs]
    return with_leaves(results[0], joined)


def vmap(fn: Any, in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`fn` for each slice along `in_axes`, stacked along `out_axes`; None is no axis. Of a CellList, each Cell takes
    one slice. The loop is unrolled, so a graph grows with the mapped axis."""
    count = len(fn) if hasattr(fn, "__len__") and hasattr(fn, "cells") else None

    def mapped(*args: Any) -> Any:
        calls = call_as("vmap", _slices, args, in_axes, count)
        results = [convert(fn if count is None else fn[index])(*own) for index, own in enumerate(calls)]
        return call_as("vmap", _stacked, results, out_axes)

    return mapped
