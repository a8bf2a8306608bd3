"""Padding layers. `padding` is one amount for all sides, or `(before, after)` for each axis from the last back."""

from collections.abc import Sequence
from typing import ClassVar

from ... import ops
from ...common.tensor import Tensor
from ...ops._settings import typed
from ..cell import Cell

__all__ = [
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "ZeroPad2d",
]


class _Pad(Cell):
    _rank: ClassVar[int]
    _mode: ClassVar[str]
    value: float | None = None

    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__()
        sides = padding if isinstance(padding, tuple | list) else (padding,) * (2 * self._rank)
        self.padding = tuple(typed("padding", side, int) for side in sides)
        if len(sides) % 2 or len(sides) > 2 * self._rank:
            raise ValueError(
                f"For '{self.cls_name}', 'padding' should have up to {self._rank} pairs, but got {padding}"
            )

    def construct(self, x: Tensor) -> Tensor:
        return ops.pad(x, self.padding, self._mode, self.value)


class ConstantPad1d(_Pad):
    _rank, _mode = 1, "constant"

    def __init__(self, padding: int | Sequence[int], value: float) -> None:
        super().__init__(padding)
        self.value = typed("value", value, float)


class ConstantPad2d(ConstantPad1d):
    _rank = 2


class ConstantPad3d(ConstantPad1d):
    _rank = 3


class ZeroPad2d(_Pad):
    _rank, _mode, value = 2, "constant", 0


class ReflectionPad1d(_Pad):
    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    _rank, _mode = 3, "replicate"
