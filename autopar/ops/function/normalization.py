"""Normalizations."""

from collections.abc import Sequence

from ...common.tensor import Tensor
from ...engine.ir.primitives.composite import standardize
from ...engine.ir.types import ShapeError
from .._base import lift, op

__all__ = ["layer_norm"]


@op
def layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    first = x.ndim - len(normalized_shape)
    if x.shape[first:] != tuple(normalized_shape):
        raise ShapeError(f"shape {x.shape} doesn't end in the normalized shape {tuple(normalized_shape)}")
    y = lift(standardize, x, range(first, x.ndim), eps)
    y = y if weight is None else y * weight.astype(x.dtype)
    return y if bias is None else y + bias.astype(x.dtype)
