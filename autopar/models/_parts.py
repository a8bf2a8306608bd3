"""The layers, initializers and checks that the language models share."""

import functools
import math
from collections.abc import Callable

from .. import nn, ops
from ..common.dtype import Type
from ..common.initializer import Normal, initializer
from ..common.parameter import Parameter
from ..common.tensor import Tensor

ACTIVATIONS: dict[str, Callable[[], nn.Cell]] = {
    "gelu": functools.partial(nn.GELU, approximate=False),
    "gelu_tanh": nn.GELU,
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}


class TransposedDense(nn.Cell):
    """A Dense whose weight is `[inputs, outputs]`, as GPT-2's files hold it."""

    def __init__(self, inputs: int, outputs: int, dtype: Type, gain: float = 1.0) -> None:
        super().__init__()
        self.in_channels, self.out_channels = inputs, outputs
        self.weight = Parameter(initializer(Normal(gain / math.sqrt(inputs)), (inputs, outputs), dtype))
        self.bias = Parameter(initializer("zeros", (outputs,), dtype))

    def construct(self, x: Tensor) -> Tensor:
        return x @ self.weight.astype(x.dtype) + self.bias.astype(x.dtype)


def dense(inputs: int, outputs: int, dtype: Type, gain: float = 1.0, has_bias: bool = True) -> nn.Dense:
    weights = Normal(gain / math.sqrt(inputs))
    return nn.Dense(inputs, outputs, weight_init=weights, bias_init="zeros", has_bias=has_bias, dtype=dtype)


def embedding(rows: int, width: int, dtype: Type) -> nn.Embedding:
    return nn.Embedding(rows, width, embedding_table=Normal(0.1), dtype=dtype)


def activation_named(name: str) -> nn.Cell:
    if name not in ACTIVATIONS:
        raise ValueError(f"'activation' should be one of {', '.join(ACTIVATIONS)}, but got {name!r}")
    return ACTIVATIONS[name]()


def output_gain(layers: int) -> float:
    """The initializer's gain for the last matrix of a residual branch, so that each block starts near the identity."""
    return 0.1 / math.sqrt(layers)


def logits(x: Tensor, head: nn.Dense | None, tokens: nn.Embedding) -> Tensor:
    """The output projection: the model's head, or without one the tied embedding."""
    return ops.dense(x, tokens.embedding_table) if head is None else head(x)


def require_multiple(name: str, size: int, of_name: str, of: int) -> None:
    if of < 1 or size % of:
        raise ValueError(f"'{name}' should be a multiple of '{of_name}', but got {size} and {of}")
