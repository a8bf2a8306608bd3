"""Layers that only old scripts use."""

from typing import Any

from ... import ops
from ...common.dtype import float32, int32
from ...common.tensor import Tensor
from ...ops._classes import class_for
from ...ops._settings import typed
from ...ops.function._operands import widened
from ..cell import Cell

__all__ = ["ClipByNorm", "MatMul", "Norm", "Range"]

_Arange = class_for("Range", ops.arange)


class ClipByNorm(Cell):
    """Scales `x` down, so that its L2 norm along `axis`, or all of it, is at most `clip_norm`.

    The result is at least float32.
    """

    def __init__(self, axis: Any = None) -> None:
        super().__init__()
        self.axis = axis

    def construct(self, x: Tensor, clip_norm: Tensor) -> Tensor:
        x, clip_norm = widened(x), widened(Tensor(clip_norm))
        squares = ops.sum(ops.square(x), self.axis, True)
        # The root comes last, since it has no gradient at zero.
        return x * (clip_norm / ops.sqrt(ops.maximum(squares, clip_norm * clip_norm)))


class MatMul(Cell):
    """`ops.matmul`, of operands whose last two axes may be swapped first."""

    def __init__(self, transpose_x1: bool = False, transpose_x2: bool = False) -> None:
        super().__init__()
        self.transpose_x1 = typed("transpose_x1", transpose_x1, bool)
        self.transpose_x2 = typed("transpose_x2", transpose_x2, bool)

    def construct(self, x1: Tensor, x2: Tensor) -> Tensor:
        x1 = x1.swapaxes(-1, -2) if self.transpose_x1 and x1.ndim > 1 else x1
        x2 = x2.swapaxes(-1, -2) if self.transpose_x2 and x2.ndim > 1 else x2
        return ops.matmul(x1, x2)


class Norm(Cell):
    """The Euclidean norm over `axis`; by default over everything."""

    def __init__(self, axis: Any = (), keep_dims: bool = False) -> None:
        super().__init__()
        self.axis, self.keep_dims = axis, typed("keep_dims", keep_dims, bool)

    def construct(self, x: Tensor) -> Tensor:
        return ops.norm(x, None, None if self.axis in ((), []) else self.axis, self.keep_dims)


class Range(Cell):
    """Takes no input, and gives `arange(start, limit, delta)` in int32 or float32."""

    def __init__(self, start: float, limit: float | None = None, delta: float = 1) -> None:
        super().__init__()
        if delta == 0:
            raise ValueError("For 'Range', 'delta' should not be 0")
        self.bounds: tuple[float, float, float] = (
            (0, start, delta) if limit is None else (start, limit, delta)
        )
        self.range_x = _Arange()

    def construct(self) -> Tensor:
        return self.range_x(
            *self.bounds, dtype=int32 if all(isinstance(x, int) for x in self.bounds) else float32
        )
