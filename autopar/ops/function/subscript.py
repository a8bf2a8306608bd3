"""`x[index]` and `x[index] = value`, with NumPy's meaning.

A subscript works in two steps: its ints and slices cut a box out of the tensor, and its arrays then pick
from the box. The result is a view unless an array has dimensions.
"""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...common.dtype import as_numpy, bool_, int64
from ...common.tensor import Tensor, wrap
from ...common.view import Step, View, boxed, pasted, strides_of
from ...engine.capture.state import peek, read, write
from ...engine.capture.trees import leaves
from ...engine.ir.types import ShapeError, broadcast_shapes
from .._base import int_of, lift, op, view_op
from .array import broadcast_to, movedim, reshape
from .elementwise import cast, where
from .indexing import as_rows, from_front, nonzero, pick
from .scattering import updated


@dataclass(frozen=True)
class _Subscript:
    box: list[range]
    """What is kept of each axis of the tensor."""
    shape: list[int]
    """The box's shape, with an axis for each None and none for an int."""
    arrays: dict[int, Tensor]
    """The indices for some axes of that shape."""
    place: int
    """Where the arrays' own axes stand in the result."""

    def at(self, indices: tuple[Tensor, ...]) -> "_Subscript":
        """The same, with other arrays."""
        return _Subscript(self.box, self.shape, dict(zip(self.arrays, indices, strict=True)), self.place)

    def cut(self, x: Tensor) -> Tensor:
        return boxed(x, self.box, self.shape)

    def paste(self, x: Tensor, contents: Tensor) -> Tensor:
        """`x` with other contents in the box."""
        result = lift(pasted, x, self.box, broadcast_to(contents, self.shape))
        value = peek(result)
        if (rows := value.rows) and rows.axis is not None and len(self.box[rows.axis]) < x.shape[rows.axis]:
            value.rows = rows._replace(
                axis=None
            )  # The places count in this rank's rows, and not in the batch.
        return result

    def leading(self, box: Tensor) -> Tensor:
        """The box with the axes that arrays index in front."""
        return movedim(box, list(self.arrays), range(len(self.arrays)))

    def placed(self, rows: Tensor) -> range:
        return range(self.place, self.place + rows.ndim)

    def picked(self, box: Tensor) -> Tensor:
        """What the arrays pick from the box."""
        table, rows = as_rows(self.leading(box), list(self.arrays.values()))
        return movedim(pick(table, rows), range(rows.ndim), self.placed(rows))

    def replaced(self, box: Tensor, value: Tensor) -> Tensor:
        """The box with `value` in place of what the arrays pick."""
        box = self.leading(box)
        table, rows = as_rows(box, list(self.arrays.values()))
        others = table.shape[1:]
        shape = (*others[: self.place], *rows.shape, *others[self.place :])
        updates = movedim(
            broadcast_to(_fitted(value, len(shape)), shape), self.placed(rows), range(rows.ndim)
        )
        box = reshape(updated(table, rows, updates), box.shape)
        return movedim(box, range(len(self.arrays)), list(self.arrays))


def _item(item: Any) -> Any:
    """One of None, `...`, a slice, an int, or a tensor of integers or booleans."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        return int(item)
    if not isinstance(item, Tensor | bool | np.bool_ | np.ndarray | list | tuple | range):
        raise IndexError(f"an index is made of ints, slices, None, ..., lists and tensors, but got {item!r}")
    is_empty = isinstance(item, list | tuple | range) and not leaves(item) and not np.size(item)
    tensor = Tensor(item, int64 if is_empty else None)
    if as_numpy(tensor.dtype).kind not in "iub":
        raise IndexError(f"an index should hold integers or booleans, but holds {tensor.dtype}")
    return tensor


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype is bool_


def _items(index: Any) -> list[Any]:
    return list(map(_item, index if isinstance(index, tuple) else [index]))


def _check_mask(mask: Tensor, shape: tuple[int, ...]) -> None:
    if mask.shape != shape[: mask.ndim]:
        raise IndexError(f"a mask of shape {mask.shape} doesn't fit axes of sizes {shape[: mask.ndim]}")


def _parse(items: list[Any], sizes: tuple[int, ...]) -> _Subscript:
    used = sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in items)
    ellipses = sum(item is ... for item in items)
    if used > len(sizes):
        raise IndexError(f"{used} indices are too many for shape {sizes}")
    if ellipses > 1:
        raise IndexError("an index can have only one ...")
    box: list[range] = []
    shape: list[int] = []
    arrays: dict[int, Tensor] = {}
    picking: dict[int, int] = {}  # for each int and array, how many axes of the result come before it

    def keep(span: range) -> None:
        box.append(span)
        shape.append(len(span))

    for turn, item in enumerate(items if ellipses else [*items, ...]):
        rest = sizes[len(box) :]
        if isinstance(item, int | Tensor):
            picking[turn] = len(shape)
        if item is None:
            shape.append(1)
        elif item is ...:
            for size in rest[: len(sizes) - used]:
                keep(range(size))
        elif isinstance(item, slice):
            bounds = (
                None if end is None else int_of(end, "slice") for end in (item.start, item.stop, item.step)
            )
            keep(range(rest[0])[slice(*bounds)])
        elif isinstance(item, int):
            if not -rest[0] <= item < rest[0]:
                raise IndexError(f"index {item} is out of range for axis {len(box)} of shape {sizes}")
            box.append(range(item % rest[0], item % rest[0] + 1))
        elif not _is_mask(item):
            arrays[len(shape)] = from_front(item, rest[0])
            keep(range(rest[0]))
        elif item.ndim:
            _check_mask(item, rest)
            for coordinates, size in zip(nonzero(item, as_tuple=True), item.shape, strict=True):
                arrays[len(shape)] = coordinates
                keep(range(size))
        else:  # a lone boolean is a mask for a new axis
            (arrays[len(shape)],) = nonzero(reshape(item, (1,)), as_tuple=True)
            shape.append(1)
    try:
        broadcast_shapes((), *(array.shape for array in arrays.values()))
    except ShapeError as error:
        raise IndexError(f"the indices' {error}") from None
    are_adjacent = picking and max(picking) - min(picking) < len(picking)
    return _Subscript(box, shape, arrays, picking[min(picking)] if are_adjacent else 0)


@view_op
def getitem(x: Tensor, index: Any) -> Tensor:
    subscript = _parse(_items(index), x.shape)
    box = subscript.cut(x)
    if not subscript.arrays:
        return box
    if any(array.ndim for array in subscript.arrays.values()):
        return subscript.picked(box)
    # A tensor without dimensions counts as an int, since it may stand for one in a compiled loop.
    step = Step(
        lambda whole, *indices: read(subscript.at(indices).picked(wrap(whole))),
        lambda whole, part, *indices: read(subscript.at(indices).replaced(wrap(whole), wrap(part))),
        tuple(subscript.arrays.values()),
    )
    strides = (stride for axis, stride in enumerate(strides_of(box)) if axis not in subscript.arrays)
    return View(box, step, tuple(strides))


@op
def setitem(x: Tensor, index: Any, value: Any) -> None:
    write(x, read(_assigned(x, _items(index), cast(value, x.dtype))))


def _fitted(value: Tensor, ndim: int) -> Tensor:
    """Without the leading axes of size 1 that it has beyond `ndim`."""
    extra = max(value.ndim - ndim, 0)
    return reshape(value, value.shape[extra:]) if set(value.shape[:extra]) == {1} else value


def _assigned(x: Tensor, items: list[Any], value: Tensor) -> Tensor:
    if len(items) == 1 and _is_mask(mask := items[0]):
        _check_mask(mask, x.shape)
        features = x.shape[mask.ndim :]
        shared = _fitted(value, len(features))
        # Neither needs the number of places, so both compile. The second is MindSpore's, and not NumPy's.
        if shared.ndim <= len(features) or value.shape == x.shape:
            chosen = reshape(mask, mask.shape + (1,) * len(features))
            return where(chosen, broadcast_to(shared, x.shape), x)
    subscript = _parse(items, x.shape)
    if not subscript.arrays:
        return subscript.paste(x, _fitted(value, len(subscript.shape)))
    return subscript.paste(x, subscript.replaced(subscript.cut(x), value))
