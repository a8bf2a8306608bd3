"""What layers do with their weights: products, biases and tables."""

from ...common.tensor import Tensor
from .._base import op
from ..gradients import stop_gradient
from ._operands import per_channel
from .array import expand_dims
from .elementwise import where
from .indexing import gather
from .linear import matmul

__all__ = ["bias_add", "dense", "embedding"]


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
