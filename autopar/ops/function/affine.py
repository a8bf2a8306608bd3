"""What layers do with their weights: products, biases and tables."""

from ...common.dtype import float_type
from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from .._base import axis_of, op
from ..gradients import stop_gradient
from .array import expand_dims
from .elementwise import where
from .indexing import gather
from .linear import matmul

__all__ = ["bias_add", "dense", "embedding"]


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


@op
def bias_add(input_x: Tensor, bias: Tensor) -> Tensor:
    """Add a bias to each channel, which is axis 1."""
    return input_x + per_channel("bias", bias, input_x)


@op
def dense(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    product = matmul(input, weight, transpose_b=True)
    return product if bias is None else product + bias


@op
def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that `input` names. The row `padding_idx` gets no gradient."""
    rows = gather(weight, input, 0)
    if padding_idx is None:
        return rows
    if not -len(weight) <= padding_idx < len(weight):
        raise ValueError(f"'padding_idx' is {padding_idx}, but the table has {len(weight)} rows")
    return where(expand_dims(input, -1) == padding_idx % len(weight), stop_gradient(rows), rows)
