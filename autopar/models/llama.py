"""A decoder-only transformer, in the manner of Llama."""

import math

from .. import nn, ops
from ..common.dtype import Type, float32
from ..common.tensor import Tensor
from ._parts import checked_length, dense, embedding, logits, output_gain, require_multiple

__all__ = ["Llama"]


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Element i of a head and element i of its second half turn together, as a point in the plane."""
    half = x.shape[-1] // 2
    first, second = x[..., :half], x[..., half:]
    return ops.concat([first * cos - second * sin, second * cos + first * sin], -1)


class GroupedAttention(nn.Cell):
    """Neighbouring query heads share a head of keys and values."""

    def __init__(self, width: int, heads: int, kv_heads: int, gain: float, dtype: Type) -> None:
        super().__init__()
        self.kv_heads, self.head_width = kv_heads, width // heads
        self.query = dense(width, width, dtype, has_bias=False)
        self.key = dense(width, kv_heads * self.head_width, dtype, has_bias=False)
        self.value = dense(width, kv_heads * self.head_width, dtype, has_bias=False)
        self.output = dense(width, width, dtype, gain, has_bias=False)

    def by_head(self, x: Tensor) -> Tensor:
        """As `[batch, kv_heads, heads of the group, length, head_width]`."""
        batch, length, width = x.shape
        group = width // (self.kv_heads * self.head_width)
        return x.reshape(batch, length, self.kv_heads, group, self.head_width).transpose(0, 2, 3, 1, 4)

    def construct(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query = rotated(self.by_head(self.query(x)), cos, sin)
        key = rotated(self.by_head(self.key(x)), cos, sin)
        mixed = ops.scaled_dot_product_attention(query, key, self.by_head(self.value(x)), is_causal=True)
        return self.output(mixed.transpose(0, 3, 1, 2, 4).reshape(x.shape))


class GatedMLP(nn.Cell):
    def __init__(self, width: int, mlp_width: int, gain: float, dtype: Type) -> None:
        super().__init__()
        self.gate = dense(width, mlp_width, dtype, has_bias=False)
        self.up = dense(width, mlp_width, dtype, has_bias=False)
        self.down = dense(mlp_width, width, dtype, gain, has_bias=False)

    def construct(self, x: Tensor) -> Tensor:
        return self.down(ops.silu(self.gate(x)) * self.up(x))


class Block(nn.Cell):
    def __init__(
        self, width: int, heads: int, kv_heads: int, mlp_width: int, epsilon: float, gain: float, dtype: Type
    ) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width, epsilon, dtype=dtype)
        self.attention = GroupedAttention(width, heads, kv_heads, gain, dtype)
        self.mlp_norm = nn.RMSNorm(width, epsilon, dtype=dtype)
        self.mlp = GatedMLP(width, mlp_width, gain, dtype)

    def construct(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Cell):
    """Token ids `[batch, length]` to logits of each next token, `[batch, length, vocabulary]`.

    `context` is the greatest length. `kv_heads`, the heads of keys and values, is by default `heads`, and
    `mlp_width` 8/3 of `width`, rounded up to a multiple of 256. `epsilon` is that of the RMS norms.
    """

    def __init__(
        self,
        *,
        vocabulary: int,
        context: int,
        layers: int,
        width: int,
        heads: int,
        kv_heads: int | None = None,
        mlp_width: int | None = None,
        rotary_base: float = 10000.0,
        epsilon: float = 1e-6,
        tie_embeddings: bool = False,
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        kv_heads, mlp_width = kv_heads or heads, mlp_width or 256 * math.ceil(8 * width / (3 * 256))
        require_multiple("width", width, "2 * heads", 2 * heads)
        require_multiple("heads", heads, "kv_heads", kv_heads)
        self.context, self.head_width, self.rotary_base = context, width // heads, rotary_base
        self.tokens = embedding(vocabulary, width, dtype)
        gain = output_gain(layers)
        self.blocks = nn.CellList(
            [Block(width, heads, kv_heads, mlp_width, epsilon, gain, dtype) for _ in range(layers)]
        )
        self.norm = nn.RMSNorm(width, epsilon, dtype=dtype)
        self.head = None if tie_embeddings else dense(width, vocabulary, dtype, 0.2, has_bias=False)

    def angles(self, length: int) -> Tensor:
        """How far each pair of a head's elements is turned at each position."""
        rates = [self.rotary_base ** (-index / self.head_width) for index in range(0, self.head_width, 2)]
        return ops.arange(length).astype(float32)[:, None] * Tensor(rates, float32)

    def construct(self, ids: Tensor) -> Tensor:
        angles = self.angles(checked_length(ids, self.context))
        x = self.tokens(ids)
        cos, sin = ops.cos(angles).astype(x.dtype), ops.sin(angles).astype(x.dtype)
        for block in self.blocks:
            x = block(x, cos, sin)
        return logits(self.norm(x), self.head, self.tokens)
