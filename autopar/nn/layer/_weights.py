"""Making a layer's Parameters."""

from collections.abc import Sequence
from typing import Any

from ...common.dtype import Type, float32
from ...common.initializer import initializer
from ...common.parameter import Parameter


def weight_of(
    init: Any, shape: int | Sequence[int], dtype: Type = float32, name: str | None = None
) -> Parameter:
    return Parameter(initializer("normal" if init is None else init, shape, dtype), name)


def bias_of(has_bias: bool, init: Any, size: int, dtype: Type = float32) -> Parameter | None:
    if not isinstance(has_bias, bool):
        raise TypeError(f"'has_bias' should be bool, but got {has_bias!r}")
    return weight_of("zeros" if init is None else init, (size,), dtype) if has_bias else None
