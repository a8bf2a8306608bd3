"""Attention."""

import math

from ...common.dtype import as_numpy, bool_
from ...common.tensor import Tensor
from ...engine.ir.primitives.composite import MaskedSoftmax
from ...engine.ir.types import with_headroom
from .._base import lift, op
from ._operands import like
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
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    return matmul(query, key, transpose_b=True) * scale


def _score_operand(x: Tensor) -> Tensor:
    """Queries or keys in a dtype that holds their scores."""
    wide = with_headroom(dtype := as_numpy(x.dtype))
    return x if wide == dtype else x.astype(wide)


def masked_softmax(scores: Tensor) -> Tensor:
    """The weights of masked scores. A query that may see no key gets zeros."""
    return lift(MaskedSoftmax((scores.ndim - 1,)), scores)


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

    A boolean `attn_mask` is True where a query may look, and a float one is added to the scores. A query
    that may look nowhere gets zeros.
    """
    scores = scaled_scores(_score_operand(query), _score_operand(key), scale)
    if is_causal:
        scores = masked(scores, arange(key.shape[-2]) <= expand_dims(arange(query.shape[-2]), 1))
    weights = softmax(scores) if attn_mask is None else masked_softmax(masked(scores, attn_mask))
    return matmul(like(dropout(weights, dropout_p), value), value)
