"""The fused kernels that MindSpore's language models call, as compositions."""

from typing import Any

from ...common.dtype import bool_
from ...common.tensor import Tensor
from ...engine.ir.primitives.attention_body import Band
from ...engine.ir.types import ShapeError
from .._base import axis_of, one_of, op
from .activation import silu
from .array import cat, stack
from .attention import attend, mask_term
from .stacking import equal_split

__all__ = ["flash_attention_score", "rotary_position_embedding", "swiglu"]

NO_LIMIT = 2**31 - 1
# For each layout, once it has an axis for the heads: the order of axes that makes it [batch, heads, length, width].
LAYOUTS = {"BSH": (0, 2, 1, 3), "BSND": (0, 2, 1, 3), "BNSD": (0, 1, 2, 3), "SBH": (1, 2, 0, 3)}


@op
def swiglu(input: Tensor, dim: int = -1) -> Tensor:
    gate, value = equal_split(input, 2, axis_of(dim, input.ndim))
    return silu(gate) * value


@op
def rotary_position_embedding(x: Tensor, cos: Tensor, sin: Tensor, mode: int = 0) -> Tensor:
    """Rotate pairs along the last axis: one from each half with `mode` 0, and neighbours with 1."""
    one_of(mode, "mode", 0, 1)
    first, second = (x[..., ::2], x[..., 1::2]) if mode else equal_split(x, 2, -1)
    return x * cos + (stack if mode else cat)([-second, first], -1).reshape(x.shape) * sin


@op
def flash_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    real_shift: Tensor | None = None,
    drop_mask: Any = None,
    padding_mask: Any = None,
    attn_mask: Tensor | None = None,
    prefix: Any = None,
    actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None,
    keep_prob: float = 1.0,
    scalar_value: float = 1.0,
    pre_tokens: int = NO_LIMIT,
    next_tokens: int = NO_LIMIT,
    inner_precise: int = 0,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
) -> Tensor:
    """Attention in Ascend's terms: `attn_mask` is true where a query may not look, and `real_shift` is added to the
    scaled scores. `sparse_mode` 2, 3 and 4 give the mask themselves. Dropout draws its own mask."""
    one_of(input_layout, "input_layout", *LAYOUTS)
    one_of(sparse_mode, "sparse_mode", 0, 1, 2, 3, 4)
    if any(each is not None for each in (padding_mask, actual_seq_qlen, actual_seq_kvlen)):
        raise ValueError(
            "give padding and packed sequences to scaled_dot_product_attention, as 'segment_ids'"
        )
    order, shape = LAYOUTS[input_layout], query.shape
    if len(input_layout) == 3:
        query, key, value = (x.reshape(*x.shape[:2], -1, shape[2] // head_num) for x in (query, key, value))
    query, key, value = (x.permute(order) for x in (query, key, value))
    if query.shape[1] != head_num or head_num % key.shape[1]:
        raise ShapeError(f"'head_num' is {head_num}, but there are {query.shape[1]} and {key.shape[1]} heads")

    def grouped(x: Tensor) -> Tensor:
        if x.ndim < 4:
            return x
        return x.reshape(len(x), min(x.shape[1], key.shape[1]), -1, *x.shape[2:])

    shift = key.shape[2] - query.shape[2] if sparse_mode > 2 else 0
    is_banded = sparse_mode == 4 or (sparse_mode == 0 and attn_mask is not None)
    band = Band(None, shift) if sparse_mode in (2, 3) else Band()
    band = (
        Band(shift - pre_tokens, shift + next_tokens).within(query.shape[2], key.shape[2])
        if is_banded
        else band
    )
    masks = [real_shift, ~attn_mask.astype(bool_) if attn_mask is not None and sparse_mode < 2 else None]
    terms = [mask_term(grouped(mask)) for mask in masks if mask is not None]
    out = attend(grouped(query), grouped(key), grouped(value), terms, 1 - keep_prob, scalar_value, band)
    return out.flatten(1, 2).movedim((0, 1, 2, 3), order).reshape(shape)
