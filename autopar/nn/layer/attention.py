"""Multi-head attention."""

from ... import ops
from ...common.dtype import Type, bool_, float32, float_type, uint8
from ...common.tensor import Tensor
from ...engine.ir.types import Shape, ShapeError
from ...ops._base import call_as
from ...ops._settings import at_least, fraction
from ...ops.function._operands import like, require_ndim
from ...ops.function.attention import attend, attention_weights, mask_term
from ..cell import Cell
from ._weights import bias_of, weight_of
from .basic import Dense

__all__ = ["MultiheadAttention"]


class MultiheadAttention(Cell):
    """Takes `[length, batch, width]`, or with `batch_first` `[batch, length, width]`, or `[length, width]`.

    Gives `(output, attention weights)`, or `(output,)` without `need_weights`. A boolean mask is True where a
    query may *not* look, and a float one is added to the scores. `attn_mask` is `[queries, keys]` or
    `[batch * heads, queries, keys]`, and `key_padding_mask` is `[batch, keys]`. A query whose keys are
    all masked has weights of zero.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        has_bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        if at_least("embed_dim", embed_dim) % at_least("num_heads", num_heads):
            raise ValueError(
                f"For 'MultiheadAttention', width {embed_dim} can't be divided into {num_heads} heads"
            )
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.dropout, self.batch_first, self.add_zero_attn = (
            fraction("dropout", dropout),
            batch_first,
            add_zero_attn,
        )
        widths = (embed_dim, kdim or embed_dim, vdim or embed_dim)
        if len(set(widths)) == 1:
            self.in_proj_weight = weight_of("xavier_uniform", (3 * embed_dim, embed_dim), dtype)
        else:
            self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
                weight_of("xavier_uniform", (embed_dim, width), dtype) for width in widths
            )
        self.in_proj_bias = bias_of(has_bias, "zeros", 3 * embed_dim, dtype)
        self.bias_k, self.bias_v = (
            weight_of("xavier_normal", (1, 1, embed_dim), dtype) if add_bias_kv else None for _ in range(2)
        )
        self.out_proj = Dense(embed_dim, embed_dim, has_bias=has_bias, dtype=dtype)

    def _heads(self, x: Tensor, role: int) -> Tensor:
        """Queries, keys or values, by `role`, as `[batch, heads, length, head_dim]`."""
        call_as("MultiheadAttention", require_ndim, ("query", "key", "value")[role], x, 2, 3)
        x = ops.expand_dims(x, 0) if x.ndim == 2 else x if self.batch_first else ops.swapaxes(x, 0, 1)
        # Reshaped before it is sliced, so that its rows can still be split by head.
        if hasattr(self, "in_proj_weight"):
            weight = self.in_proj_weight.reshape(3, self.embed_dim, -1)[role]
        else:
            weight = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)[role]
        bias = None if self.in_proj_bias is None else like(self.in_proj_bias.reshape(3, -1)[role], x)
        y = ops.dense(x, like(weight, x), bias)
        if (learnt := (None, self.bias_k, self.bias_v)[role]) is not None:
            y = ops.cat([y, ops.broadcast_to(like(learnt, y), (len(y), 1, self.embed_dim))], 1)
        if role and self.add_zero_attn:
            y = ops.pad(y, (0, 0, 0, 1))
        return ops.swapaxes(y.reshape(*y.shape[:2], self.num_heads, self.head_dim), 1, 2)

    def _masks(self, shape: Shape, attn_mask: Tensor | None, key_padding_mask: Tensor | None) -> list[Tensor]:
        """The given masks, to broadcast to scores of this shape; a boolean one now says where a query may look."""
        (batch, heads, queries, keys), added = shape, (self.bias_k is not None) + self.add_zero_attn
        keys -= added
        by_query = {
            (queries, keys): (queries, keys),
            (batch * heads, queries, keys): (batch, heads, queries, keys),
        }
        by_sample = {(batch, keys): (batch, 1, 1, keys), (keys,): (keys,)}
        masks = []
        for name, mask, shapes in [
            ("attn_mask", attn_mask, by_query),
            ("key_padding_mask", key_padding_mask, by_sample),
        ]:
            if mask is not None:
                if mask.shape not in shapes:
                    raise ShapeError(
                        f"'{name}' should have one of the shapes {list(shapes)}, but has {mask.shape}"
                    )
                if mask.dtype not in (bool_, uint8, *float_type):
                    raise TypeError(f"'{name}' should be bool, uint8 or floats, but is {mask.dtype}: cast it")
                mask = ops.pad(mask.reshape(shapes[mask.shape]), (0, added))
                masks.append(mask if mask.dtype in float_type else ~mask.astype(bool_))
        return masks

    def construct(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
    ) -> tuple[Tensor, ...]:
        queries, keys, values = (self._heads(x, role) for role, x in enumerate((query, key, value)))
        shape = (*queries.shape[:-1], keys.shape[-2])
        masks = call_as("MultiheadAttention", self._masks, shape, attn_mask, key_padding_mask)
        terms, dropout = list(map(mask_term, masks)), self.dropout if self.training else 0.0
        if not need_weights:
            mixed = call_as("scaled_dot_product_attention", attend, queries, keys, values, terms, dropout)
            return (self._output(mixed, query),)
        # If nothing reads the weights, the compiler fuses this too.
        weights = ops.dropout(attention_weights(queries, keys, terms).astype(values.dtype), dropout)
        output = self._output(ops.matmul(weights, values), query)
        weights = ops.mean(weights, 1) if average_attn_weights else weights
        return output, weights[0] if query.ndim == 2 else weights

    def _output(self, heads: Tensor, query: Tensor) -> Tensor:
        mixed = ops.swapaxes(heads, 1, 2)
        output = self.out_proj(mixed.reshape(*mixed.shape[:2], self.embed_dim))
        return output[0] if query.ndim == 2 else output if self.batch_first else ops.swapaxes(output, 0, 1)
