"""Making a layer's Parameters."""

import math
from collections.abc import Sequence
from typing import Any

from ...common.dtype import Type, float32
from ...common.initializer import Uniform, initializer
from ...common.parameter import Parameter


class SparseTable(Parameter):
    """An embedding table whose gradient counts as sparse: it holds only the rows that aren't all zeros."""


def weight_of(
    init: Any, shape: int | Sequence[int], dtype: Type = float32, name: str | None = None
) -> Parameter:
    return Parameter(initializer(init, shape, dtype), name)


def bias_of(has_bias: bool, init: Any, size: int, dtype: Type = float32) -> Parameter | None:
    if not isinstance(has_bias, bool):
        raise TypeError(f"'has_bias' should be bool, but got {has_bias!r}")
    return weight_of(init, (size,), dtype) if has_bias else None


def weight_and_bias(
    shape: Sequence[int], outputs: int, weight_init: Any, bias_init: Any, has_bias: bool, dtype: Type
) -> tuple[Parameter, Parameter | None]:
    """The Parameters of a linear layer. Where an initializer is None, it is uniform within `fan_in ** -0.5`."""
    default = Uniform(math.prod(shape[1:]) ** -0.5)
    weight_init, bias_init = (default if init is None else init for init in (weight_init, bias_init))
    return weight_of(weight_init, shape, dtype), bias_of(has_bias, bias_init, outputs, dtype)
