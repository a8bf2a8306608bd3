"""A decoder-only transformer, in the manner of Llama."""

import math
from collections.abc import Collection, Sequence

from .. import nn, ops
from ..common.dtype import Type, float32
from ..common.tensor import Tensor
from ._parts import activation_named, dense, embedding, logits, output_gain, require_multiple
from .decoding import KVCache
from .naming import Renamable
from .positions import Positions

__all__ = ["Llama"]

_MATRICES = ("query", "key", "value", "output", "gate", "up", "down")


def rope_frequencies(base: float, head_width: int) -> list[float]:
    """The RoPE frequencies (Su et al., "RoFormer", 2021), in radians per position, for each pair in a head."""
    return [base ** (-index / head_width) for index in range(0, head_width, 2)]


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE: element i of a head and element i of its second half rotate together, as a point in the plane."""
    half = x.shape[-1] // 2
    first, second = x[..., :half], x[..., half:]
    return ops.concat([first * cos - second * sin, second * cos + first * sin], -1)


class GroupedQueryAttention(nn.Cell):
    """Grouped-query attention (GQA): neighbouring query heads share a head of keys and values."""

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        head_width: int,
        dropout: float,
        biases: Collection[str],
        gain: float,
        dtype: Type,
    ) -> None:
        super().__init__()
        self.kv_heads, self.head_width, self.dropout = kv_heads, head_width, dropout
        self.query = dense(width, heads * head_width, dtype, has_bias="query" in biases)
        self.key = dense(width, kv_heads * head_width, dtype, has_bias="key" in biases)
        self.value = dense(width, kv_heads * head_width, dtype, has_bias="value" in biases)
        self.output = dense(heads * head_width, width, dtype, gain, has_bias="output" in biases)

    def by_head(self, x: Tensor) -> Tensor:
        """Reshape to `[batch, kv_heads, heads of the group, length, head_width]`."""
        batch, length, width = x.shape
        group = width // (self.kv_heads * self.head_width)
        return x.reshape(batch, length, self.kv_heads, group, self.head_width).transpose(0, 2, 3, 1, 4)

    def construct(self, x: Tensor, cos: Tensor, sin: Tensor, positions: Positions) -> Tensor:
        query = apply_rope(self.by_head(self.query(x)), cos, sin)
        key = apply_rope(self.by_head(self.key(x)), cos, sin)
        value = self.by_head(self.value(x))
        mixed = positions.attend(self, query, key, value, self.dropout)
        return self.output(mixed.transpose(0, 3, 1, 2, 4).reshape(*x.shape[:2], -1))


class GatedMLP(nn.Cell):
    def __init__(
        self, width: int, mlp_width: int, activation: str, biases: Collection[str], gain: float, dtype: Type
    ) -> None:
        super().__init__()
        self.gate = dense(width, mlp_width, dtype, has_bias="gate" in biases)
        self.up = dense(width, mlp_width, dtype, has_bias="up" in biases)
        self.activation = activation_named(activation)
        self.down = dense(mlp_width, width, dtype, gain, has_bias="down" in biases)

    def construct(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Block(nn.Cell):
    def __init__(
        self, width: int, attention: GroupedQueryAttention, mlp: GatedMLP, epsilon: float, dtype: Type
    ) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width, epsilon, dtype=dtype)
        self.attention = attention
        self.mlp_norm = nn.RMSNorm(width, epsilon, dtype=dtype)
        self.mlp = mlp

    def construct(self, x: Tensor, cos: Tensor, sin: Tensor, positions: Positions) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin, positions)
        return x + self.mlp(self.mlp_norm(x))


class Llama(Renamable):
    """Token ids `[batch, length]` to logits of each next token, `[batch, length, vocabulary]`.

    `context` is the greatest length. `kv_heads`, the heads of keys and values, is by default `heads`, and
    `mlp_width` 8/3 of `width`, rounded up to a multiple of 256. `epsilon` is that of the RMS norms.
    `biases` names the matrices that have one, of query, key, value, output, gate, up and down. `rotary_slowing`
    divides the rate at which each pair of a head's elements turns, as models with a stretched context do.

    In `model(ids, segments=segments)`, each run of equal numbers in a row of `segments` is an example of its own: it
    sees no other, and its positions start at 0.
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
        head_width: int | None = None,
        attention_dropout: float = 0.0,
        activation: str = "silu",
        biases: Collection[str] = (),
        rotary_slowing: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        kv_heads, mlp_width = kv_heads or heads, mlp_width or 256 * math.ceil(8 * width / (3 * 256))
        if head_width is None:
            require_multiple("width", width, "2 * heads", 2 * heads)
            head_width = width // heads
        if head_width % 2:
            raise ValueError(
                f"'head_width' should be even, since rotary positions turn pairs, but got {head_width}"
            )
        require_multiple("heads", heads, "kv_heads", kv_heads)
        if not set(biases) <= set(_MATRICES):
            raise ValueError(f"'biases' should list some of {', '.join(_MATRICES)}, but got {biases!r}")
        self.context, self.head_width, self.rotary_base = context, head_width, rotary_base
        self.rotary_slowing = rotary_slowing or [1.0] * (head_width // 2)
        self.tokens = embedding(vocabulary, width, dtype)
        shared = biases, output_gain(layers), dtype

        def block() -> Block:
            attention = GroupedQueryAttention(width, heads, kv_heads, head_width, attention_dropout, *shared)
            return Block(width, attention, GatedMLP(width, mlp_width, activation, *shared), epsilon, dtype)

        self.blocks = nn.CellList([block() for _ in range(layers)])
        self.norm = nn.RMSNorm(width, epsilon, dtype=dtype)
        self.head = None if tie_embeddings else dense(width, vocabulary, dtype, 0.2, has_bias=False)

    def angles(self, positions: Positions) -> Tensor:
        """The RoPE angle of each pair of a head's elements at each position."""
        usual = rope_frequencies(self.rotary_base, self.head_width)
        rates = [rate / slowing for rate, slowing in zip(usual, self.rotary_slowing, strict=True)]
        indices = positions.indices().astype(float32)
        return (indices[:, None] if indices.ndim == 1 else indices[:, None, None, :, None]) * Tensor(
            rates, float32
        )

    def construct(self, ids: Tensor, cache: KVCache | None = None, segments: Tensor | None = None) -> Tensor:
        positions = Positions(ids, self.context, cache, segments)
        angles = self.angles(positions)
        x = self.tokens(ids)
        cos, sin = ops.cos(angles).astype(x.dtype), ops.sin(angles).astype(x.dtype)
        for block in self.blocks:
            x = block(x, cos, sin, positions)
        return logits(self.norm(x), self.head, self.tokens)
