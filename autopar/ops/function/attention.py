"""Attention."""

import math

from ...common.dtype import bool_
from ...common.tensor import Tensor
from .._base import op
from .activation import softmax
from .array import expand_dims
from .creation import arange
from .dropouts import dropout
from .elementwise import where
from .linear import matmul

__all__ = ["scaled_dot_product_attention"]


def masked(scores: Tensor, mask: Tensor) -> Tensor:
    """A boolean mask says which scores count, and any other is added to them."""
    return where(mask, scores, -math.inf) if mask.dtype is bool_ else scores + mask.astype(scores.dtype)


def scaled_scores(query: Tensor, key: Tensor, scale: float | None = None) -> Tensor:
    return matmul(query, key, transpose_b=True) * (query.shape[-1] ** -0.5 if scale is None else scale)


@op
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`softmax(query @ key.T * scale) @ value`, of `[..., length, width]`; `scale` defaults to `width ** -0.5`.

    A boolean `attn_mask` is True where a query may look, and a float one is added to the scores.
    """
    scores = scaled_scores(query, key, scale)
    if is_causal:
        scores = masked(scores, arange(key.shape[-2]) <= expand_dims(arange(query.shape[-2]), 1))
    if attn_mask is not None:
        scores = masked(scores, attn_mask)
    return matmul(dropout(softmax(scores), dropout_p), value)
