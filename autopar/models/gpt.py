"""A decoder-only transformer, in the manner of GPT-2."""

import functools

from .. import nn, ops
from ..common.dtype import Type, float32
from ..common.tensor import Tensor
from ._parts import (
    TransposedDense,
    activation_named,
    dense,
    embedding,
    logits,
    output_gain,
    require_multiple,
)
from .decoding import KVCache
from .naming import Renamable
from .positions import Positions

__all__ = ["GPT"]


class CausalAttention(nn.Cell):
    def __init__(
        self, width: int, heads: int, dropout: float, gain: float, gpt2_layout: bool, dtype: Type
    ) -> None:
        super().__init__()
        self.heads, self.dropout, self.is_fused = heads, dropout, gpt2_layout
        if gpt2_layout:
            self.query_key_value = TransposedDense(width, 3 * width, dtype)
        else:
            self.query, self.key, self.value = (dense(width, width, dtype) for _ in range(3))
        self.output = (TransposedDense if gpt2_layout else dense)(width, width, dtype, gain)

    def by_head(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        return x.reshape(batch, length, self.heads, width // self.heads).swapaxes(1, 2)

    def construct(self, x: Tensor, positions: Positions) -> Tensor:
        if self.is_fused:
            query, key, value = [self.by_head(part) for part in ops.chunk(self.query_key_value(x), 3, -1)]
        else:
            query, key, value = [self.by_head(layer(x)) for layer in (self.query, self.key, self.value)]
        mixed = positions.attend(self, query, key, value, self.dropout)
        return self.output(mixed.swapaxes(1, 2).reshape(x.shape))


class Block(nn.Cell):
    def __init__(
        self,
        width: int,
        heads: int,
        mlp_width: int,
        dropout: float,
        attention_dropout: float,
        epsilon: float,
        activation: str,
        gain: float,
        gpt2_layout: bool,
        dtype: Type,
    ) -> None:
        super().__init__()
        norm = functools.partial(nn.LayerNorm, (width,), epsilon=epsilon, dtype=dtype)
        matrix = TransposedDense if gpt2_layout else dense
        self.attention_norm = norm()
        self.attention = CausalAttention(width, heads, attention_dropout, gain, gpt2_layout, dtype)
        self.mlp_norm = norm()
        self.expand = matrix(width, mlp_width, dtype)
        self.activation = activation_named(activation)
        self.project = matrix(mlp_width, width, dtype, gain)
        self.dropout = nn.Dropout(p=dropout)

    def construct(self, x: Tensor, positions: Positions) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), positions))
        return x + self.dropout(self.project(self.activation(self.expand(self.mlp_norm(x)))))


class Blocks(nn.SequentialCell):
    def construct(self, x: Tensor, positions: Positions) -> Tensor:  # type: ignore[override]
        for block in self:
            x = block(x, positions)
        return x


class GPT(Renamable):
    """Token ids `[batch, length]` to logits of each next token, `[batch, length, vocabulary]`.

    `context` is the greatest length, and `mlp_width` is by default 4 times `width`. `dropout` applies to each
    block's two outputs. With `gpt2_layout` the weights have the shapes of GPT-2's files: a block's matrices are
    `[inputs, outputs]`, and those of queries, keys and values are one. `segments` is as a Llama's.
    """

    def __init__(
        self,
        *,
        vocabulary: int,
        context: int,
        layers: int,
        width: int,
        heads: int,
        dropout: float = 0.0,
        mlp_width: int | None = None,
        tie_embeddings: bool = False,
        dtype: Type = float32,
        attention_dropout: float = 0.0,
        embedding_dropout: float = 0.0,
        epsilon: float = 1e-5,
        activation: str = "gelu_tanh",
        gpt2_layout: bool = False,
    ) -> None:
        super().__init__()
        require_multiple("width", width, "heads", heads)
        self.context = context
        self.tokens = embedding(vocabulary, width, dtype)
        self.positions = embedding(context, width, dtype)
        self.dropout = nn.Dropout(p=embedding_dropout)
        settings = width, heads, mlp_width or 4 * width, dropout, attention_dropout, epsilon, activation
        self.blocks = Blocks(
            [Block(*settings, output_gain(layers), gpt2_layout, dtype) for _ in range(layers)]
        )
        self.norm = nn.LayerNorm((width,), epsilon=epsilon, dtype=dtype)
        self.head = None if tie_embeddings else dense(width, vocabulary, dtype, 0.2, has_bias=False)

    def construct(self, ids: Tensor, cache: KVCache | None = None, segments: Tensor | None = None) -> Tensor:
        positions = Positions(ids, self.context, cache, segments)
        x = self.dropout(self.tokens(ids) + self.positions(positions.indices()))
        return logits(self.norm(self.blocks(x, positions)), self.head, self.tokens)
