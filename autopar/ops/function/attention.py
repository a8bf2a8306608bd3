"""Attention."""

import math
from collections.abc import Sequence

from ...common.dtype import bool_, float32, float_type
from ...common.seed import global_stream
from ...common.tensor import Tensor, wrap
from ...engine.ir import random
from ...engine.ir.builder import bind
from ...engine.ir.primitives.attention import Attention
from ...engine.ir.primitives.attention_body import Band, Role
from ...engine.ir.primitives.composite import MaskedSoftmax
from ...engine.ir.types import Shape, ShapeError, broadcast_shapes
from .._base import int_of, known, lift, op, promote
from .._settings import fraction
from ._operands import widened
from .array import broadcast_to
from .elementwise import where
from .linear import matmul

__all__ = ["scaled_dot_product_attention"]


@op
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window: int | None = None,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    softcap: float | None = None,
) -> Tensor:
    """`softmax(query @ key.T * scale) @ value`, of `[..., length, width]`; `scale` defaults to `width ** -0.5`.

    A boolean `attn_mask` is True where a query may look, and a float one is added to the scores. A query sees
    only keys less than `window` positions away, and those of its own segment: `segment_ids` is `[batch, length]`,
    or a pair for queries and keys. A query that may look nowhere gets zeros. With `enable_gqa`, neighbouring
    heads (axis -3) share a head of keys and values. `softcap` bounds a score x, before any mask, as
    `softcap * tanh(x / softcap)`. Memory is linear in the length.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim < 2 + bool(enable_gqa):
            raise ShapeError(
                f"'{name}' should be [..., {'heads, ' * enable_gqa}length, width], but is {x.shape}"
            )
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"'softcap' should be a positive number or None, but got {softcap}")
    reach = None if window is None else int_of(window, "window", 1) - 1
    band = Band(None if reach is None else -reach, 0 if is_causal else reach)
    terms = [] if attn_mask is None else [mask_term(attn_mask)]
    if segment_ids is not None:
        terms += _segment_terms(segment_ids, query, key)
    if not enable_gqa or query.shape[-3] == key.shape[-3] == value.shape[-3]:
        return attend(query, key, value, terms, dropout_p, scale, band, softcap)

    heads, shared = query.shape[-3], key.shape[-3]
    if value.shape[-3] != shared or not shared or heads % shared:
        raise ShapeError(
            f"keys and values should have one number of heads that divides the queries' {heads}, "
            f"but have {shared} and {value.shape[-3]}"
        )

    def grouped(x: Tensor) -> Tensor:
        if x.ndim < 3:
            return x
        groups = (shared, heads // shared) if x.shape[-3] == heads else (x.shape[-3], 1)
        return x.reshape(*x.shape[:-3], *groups, *x.shape[-2:])

    for _, term in terms:  # Once the heads are grouped, one mask for each head of keys would pass.
        broadcast_shapes(term.shape[-3:-2], (heads,))
    terms = [(role, grouped(term)) for role, term in terms]
    out = attend(grouped(query), grouped(key), grouped(value), terms, dropout_p, scale, band, softcap)
    return out.reshape(*out.shape[:-4], heads, *out.shape[-2:])


def mask_term(mask: Tensor) -> tuple[Role, Tensor]:
    """A boolean mask says which scores count, and any other is added to them."""
    if mask.dtype is bool_:
        return "mask", mask
    return "bias", mask if mask.dtype in float_type else mask.astype(float32)


def _segment_terms(ids: Tensor | Sequence[Tensor], query: Tensor, key: Tensor) -> list[tuple[Role, Tensor]]:
    pair = (ids, ids) if isinstance(ids, Tensor) else ids
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not all(isinstance(x, Tensor) for x in pair):
        raise TypeError(f"'segment_ids' should be a Tensor or a pair of them, but got {type(ids).__name__}")

    def spread(own: Tensor, x: Tensor, last: Shape) -> Tensor:
        if not 0 < own.ndim < query.ndim or own.shape[-1] != x.shape[-2]:
            raise ShapeError(f"'segment_ids' should be [batch, {x.shape[-2]}], but has shape {own.shape}")
        return own.reshape(*own.shape[:-1], *(1,) * (query.ndim - 1 - own.ndim), *last)

    of_queries, of_keys = promote(*pair)
    return [
        ("query_segments", spread(of_queries, query, (query.shape[-2], 1))),
        ("key_segments", spread(of_keys, key, (1, key.shape[-2]))),
    ]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    terms: Sequence[tuple[Role, Tensor]],
    dropout_p: float = 0.0,
    scale: float | None = None,
    band: Band = Band(),  # noqa: B008 (it is immutable)
    softcap: float | None = None,
) -> Tensor:
    """Bind an Attention, of operands whose leading axes may be broadcast."""
    dtype = value.dtype if value.dtype in float_type else float32
    query, key, value = (x if x.dtype in float_type else x.astype(dtype) for x in (query, key, value))
    query, key, value = promote(query, key, value)
    if isinstance(scale, Tensor):  # which may be learnt
        query, scale = (query * scale).astype(query.dtype), 1.0
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else float(scale)
    batch = broadcast_shapes(*(x.shape[:-2] for x in (query, key, value, *(term for _, term in terms))))
    query = broadcast_to(query, (*batch, *query.shape[-2:]))
    key, value = (x.reshape((1,) * (query.ndim - x.ndim) + x.shape) for x in (key, value))
    if dropout_p := float(fraction("dropout_p", known(dropout_p))):
        scores = (*query.shape[:-1], key.shape[-2])
        first = (*map(range, scores[:-1]), range(1))
        terms = [*terms, ("counters", wrap(random.counters(global_stream.draw(query, key), scores, first)))]
    attention = Attention(scale, band, tuple(role for role, _ in terms), dropout_p, float(softcap or 0))
    out, _ = lift(bind, attention, [query, key, value, *(term for _, term in terms)])
    return out.astype(dtype)


def attention_weights(query: Tensor, key: Tensor, terms: Sequence[tuple[Role, Tensor]]) -> Tensor:
    """The weights that `attend` gives the values, before dropout. `terms` are masks and biases."""
    scores = matmul(widened(query), widened(key), transpose_b=True) * max(query.shape[-1], 1) ** -0.5
    for role, term in terms:
        scores = where(term, scores, -math.inf) if role == "mask" else scores + term.astype(scores.dtype)
    return lift(MaskedSoftmax((scores.ndim - 1,)), scores)
