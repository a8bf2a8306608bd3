"""Buffers, and strided views of them, through which rearrangements cost nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ....ir.graph import Value, constant
from ....ir.primitives.windows import Window
from ....ir.types import Shape, TensorType

Home = Literal["arena", "input", "state", "output", "constant"]
Strides = tuple[int, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """Memory for one C-contiguous tensor."""

    type: TensorType
    home: Home = "arena"
    constant: Value | None = None

    @property
    def view(self) -> View:
        shape = self.type.shape
        return View(self, 0, shape, contiguous_strides(shape))

    @classmethod
    def in_order(cls, type: TensorType, order: Sequence[int]) -> View:
        """A view of a new buffer, in which its axes lie in `order`, the outermost first."""
        buffer = cls(type.with_shape([type.shape[axis] for axis in order]))
        return buffer.view.transposed([order.index(axis) for axis in range(type.ndim)])


class View(NamedTuple):
    """A strided view: element `i` is the buffer's element `offset + sum(i * strides)`."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Strides

    @classmethod
    def filled(cls, type: TensorType, number: float) -> View:
        value = constant(np.asarray(number, type.dtype))
        return Buffer(value.type, "constant", value).view.broadcast(type.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.type.dtype

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.flattened().strides in ((), (1,))

    def transposed(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(items[axis] for axis in order) for items in (self.shape, self.strides))
        return View(self.buffer, self.offset, shape, strides)

    def sliced(self, axis: int, indices: range) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(indices), strides[axis] * indices.step
        offset = self.offset + indices.start * self.strides[axis]
        return View(self.buffer, offset, tuple(shape), tuple(strides))

    def unfolded(self, axis: int, window: Window) -> View:
        starts = self.sliced(axis, range(0, window.count * window.stride, window.stride))
        within = self.strides[axis] * window.dilation
        return View(self.buffer, self.offset, (*starts.shape, window.size), (*starts.strides, within))

    def along(self, letters: Sequence[str], loops: Sequence[str], sizes: Mapping[str, int]) -> View:
        """The view as the loop nest `loops` sees it, given that its axes are named `letters`."""
        strides = dict(zip(letters, self.strides, strict=True))
        shape = tuple(sizes[loop] for loop in loops)
        return View(self.buffer, self.offset, shape, tuple(strides.get(loop, 0) for loop in loops))

    def broadcast(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return View(self.buffer, self.offset, shape, (0,) * (len(shape) - len(own)) + tuple(own))

    def with_axes(self, axis: int, sizes: Shape) -> View:
        """The view with new broadcast axes before `axis`."""
        shape = self.shape[:axis] + sizes + self.shape[axis:]
        strides = self.strides[:axis] + (0,) * len(sizes) + self.strides[axis:]
        return View(self.buffer, self.offset, shape, strides)

    def flattened(self) -> View:
        """The view with its axes coalesced as far as possible. Equal walks give equal views."""
        return View(self.buffer, self.offset, *merge_axes(self.shape, self.strides))

    def splits(self) -> set[int]:
        """The number of elements inside each axis: the points at which a walk over the view changes its stride."""
        return {math.prod(self.shape[axis:]) for axis in range(1, len(self.shape))}

    def reshaped(self, shape: Shape) -> View | None:
        """The reshaped view, or None if no strides can express it."""
        if 0 in shape:
            return View(self.buffer, 0, shape, (0,) * len(shape))
        axes = list(zip(*merge_axes(self.shape, self.strides), strict=True))
        strides, left, stride = [], 1, 0
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = axes.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return View(self.buffer, self.offset, shape, tuple(reversed(strides)))


def contiguous_strides(shape: Shape) -> Strides:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merge_axes(shape: Sequence[int], strides: Sequence[int]) -> tuple[Shape, Strides]:
    """Drop the axes of size 1, and join the neighbours that one stride can walk."""
    sizes: list[int] = []
    steps: list[int] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if steps and steps[-1] == size * stride:
            sizes[-1], steps[-1] = sizes[-1] * size, stride
        else:
            sizes.append(size)
            steps.append(stride)
    return tuple(sizes), tuple(steps)


def common_loops(size: int, splits: Iterable[int]) -> Shape | None:
    """The loop nest over `size` elements that has all these split points, if there is one."""
    edges = list(itertools.pairwise(sorted({1, size, *splits}, reverse=True)))
    if any(outer % inner for outer, inner in edges):
        return None
    return tuple(outer // inner for outer, inner in edges)
