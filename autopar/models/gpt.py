"""A decoder-only transformer, in the manner of GPT-2."""

import math

from .. import nn, ops
from ..common.initializer import Normal
from ..common.tensor import Tensor

__all__ = ["GPT"]


def _dense(inputs: int, outputs: int, gain: float = 1.0, has_bias: bool = True) -> nn.Dense:
    weights = Normal(gain / math.sqrt(inputs))
    return nn.Dense(inputs, outputs, weight_init=weights, bias_init="zeros", has_bias=has_bias)


def _norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm((width,), epsilon=1e-5)


class CausalAttention(nn.Cell):
    def __init__(self, width: int, heads: int, output_gain: float) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value = (_dense(width, width) for _ in range(3))
        self.output = _dense(width, width, output_gain)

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
    def __init__(self, width: int, heads: int, dropout: float, output_gain: float) -> None:
        super().__init__()
        self.attention_norm = _norm(width)
        self.attention = CausalAttention(width, heads, output_gain)
        self.mlp_norm = _norm(width)
        self.expand = _dense(width, 4 * width)
        self.activation = nn.GELU()
        self.project = _dense(4 * width, width, output_gain)
        self.dropout = nn.Dropout(p=dropout)

    def construct(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.project(self.activation(self.expand(self.mlp_norm(x)))))


class GPT(nn.Cell):
    """Token ids `[batch, length]` to logits of each next token, `[batch, length, vocabulary]`.

    `context` is the greatest length.
    """

    def __init__(
        self, *, vocabulary: int, context: int, layers: int, width: int, heads: int, dropout: float = 0.0
    ) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"'width' should be a multiple of 'heads', but got {width} and {heads}")
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width, embedding_table=Normal(0.1))
        self.positions = nn.Embedding(context, width, embedding_table=Normal(0.1))
        output_gain = 0.1 / math.sqrt(layers)  # each block starts close to the identity
        self.blocks = nn.SequentialCell([Block(width, heads, dropout, output_gain) for _ in range(layers)])
        self.norm = _norm(width)
        self.head = _dense(width, vocabulary, gain=0.2, has_bias=False)

    def construct(self, ids: Tensor) -> Tensor:
        length = ids.shape[1]
        if length > self.context:
            raise ValueError(f"the model's context is {self.context} tokens, but it was given {length}")
        x = self.tokens(ids) + self.positions(ops.arange(length))
        return self.head(self.norm(self.blocks(x)))
