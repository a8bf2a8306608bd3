"""What the language models share."""

import math

from .. import nn, ops
from ..common.dtype import Type
from ..common.initializer import Normal
from ..common.tensor import Tensor


def dense(inputs: int, outputs: int, dtype: Type, gain: float = 1.0, has_bias: bool = True) -> nn.Dense:
    weights = Normal(gain / math.sqrt(inputs))
    return nn.Dense(inputs, outputs, weight_init=weights, bias_init="zeros", has_bias=has_bias, dtype=dtype)


def embedding(rows: int, width: int, dtype: Type) -> nn.Embedding:
    return nn.Embedding(rows, width, embedding_table=Normal(0.1), dtype=dtype)


def output_gain(layers: int) -> float:
    """For the last matrix of a residual branch, so that each block starts close to the identity."""
    return 0.1 / math.sqrt(layers)


def logits(x: Tensor, head: nn.Dense | None, tokens: nn.Embedding) -> Tensor:
    """A model without a head of its own scores each token by its embedding."""
    return ops.dense(x, tokens.embedding_table) if head is None else head(x)


def require_multiple(name: str, size: int, of_name: str, of: int) -> None:
    if of < 1 or size % of:
        raise ValueError(f"'{name}' should be a multiple of '{of_name}', but got {size} and {of}")


def checked_length(ids: Tensor, context: int) -> int:
    length = ids.shape[1]
    if length > context:
        raise ValueError(f"the model's context is {context} tokens, but it was given {length}")
    return length
