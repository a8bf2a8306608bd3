"""Checking a layer's operands, and fitting them to each other."""

from ...common.dtype import float32, float_type
from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from .._base import axis_of


def require_ndim(name: str, x: Tensor, *allowed: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"'{name}' should be a Tensor, but got {type(x).__name__}")
    if x.ndim not in allowed:
        counts = " or ".join(map(str, allowed))
        raise ShapeError(f"'{name}' should have {counts} dimensions, but has shape {x.shape}")


def widened(x: Tensor) -> Tensor:
    """16-bit floats as float32, in which to add up many of them."""
    return x.astype(float32) if x.dtype in float_type and x.itemsize < 4 else x


def like(weight: Tensor, x: Tensor) -> Tensor:
    """A layer's weight in the precision of its input."""
    return weight.astype(x.dtype) if x.dtype in float_type else weight


def per_channel(name: str, vector: Tensor, x: Tensor, axis: int = 1) -> Tensor:
    """A value for each channel of `x`, shaped to broadcast."""
    axis = axis_of(axis, x.ndim)
    if vector.shape != (x.shape[axis],):
        raise ShapeError(
            f"'{name}' should have shape {(x.shape[axis],)} for an input of shape {x.shape}, "
            f"but has shape {vector.shape}"
        )
    return vector.reshape((-1,) + (1,) * (x.ndim - axis - 1))
