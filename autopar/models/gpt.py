"""A decoder-only transformer, in the manner of GPT-2."""

import math

from .. import nn, ops
from ..common.dtype import Type, float32
from ..common.tensor import Tensor
from ._parts import checked_length, dense, embedding, logits, output_gain, require_multiple

__all__ = ["GPT"]


def _norm(width: int, dtype: Type) -> nn.LayerNorm:
    return nn.LayerNorm((width,), epsilon=1e-5, dtype=dtype)


class CausalAttention(nn.Cell):
    def __init__(self, width: int, heads: int, gain: float, dtype: Type) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value = (dense(width, width, dtype) for _ in range(3))
        self.output = dense(width, width, dtype, gain)

    def construct(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        by_head = (batch, length, self.heads, width // self.heads)
        query = self.query(x).reshape(by_head).swapaxes(1, 2)
        key = self.key(x).reshape(by_head).swapaxes(1, 2)
        value = self.value(x).reshape(by_head).swapaxes(1, 2)
        scores = query @ key.swapaxes(2, 3) * (1 / math.sqrt(by_head[-1]))
        positions = ops.arange(length)
        weights = ops.softmax(ops.where(positions[:, None] >= positions, scores, -math.inf))
        return self.output((weights @ value).swapaxes(1, 2).reshape(x.shape))


class Block(nn.Cell):
    def __init__(
        self, width: int, heads: int, mlp_width: int, dropout: float, gain: float, dtype: Type
    ) -> None:
        super().__init__()
        self.attention_norm = _norm(width, dtype)
        self.attention = CausalAttention(width, heads, gain, dtype)
        self.mlp_norm = _norm(width, dtype)
        self.expand = dense(width, mlp_width, dtype)
        self.activation = nn.GELU()
        self.project = dense(mlp_width, width, dtype, gain)
        self.dropout = nn.Dropout(p=dropout)

    def construct(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.project(self.activation(self.expand(self.mlp_norm(x)))))


class GPT(nn.Cell):
    """Token ids `[batch, length]` to logits of each next token, `[batch, length, vocabulary]`.

    `context` is the greatest length, and `mlp_width` is by default 4 times `width`.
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
    ) -> None:
        super().__init__()
        require_multiple("width", width, "heads", heads)
        self.context = context
        self.tokens = embedding(vocabulary, width, dtype)
        self.positions = embedding(context, width, dtype)
        mlp_width, gain = mlp_width or 4 * width, output_gain(layers)
        self.blocks = nn.SequentialCell(
            [Block(width, heads, mlp_width, dropout, gain, dtype) for _ in range(layers)]
        )
        self.norm = _norm(width, dtype)
        self.head = None if tie_embeddings else dense(width, vocabulary, dtype, 0.2, has_bias=False)

    def construct(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(ops.arange(checked_length(ids, self.context)))
        return logits(self.norm(self.blocks(x)), self.head, self.tokens)
