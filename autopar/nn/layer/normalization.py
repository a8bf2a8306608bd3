"""Normalization layers."""

from collections.abc import Sequence
from typing import Any

from ... import ops
from ...common.initializer import initializer
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ..cell import Cell

__all__ = ["LayerNorm"]


class LayerNorm(Cell):
    def __init__(
        self,
        normalized_shape: Sequence[int],
        *,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        epsilon: float = 1e-7,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.epsilon = tuple(normalized_shape), epsilon
        self.gamma = Parameter(initializer(gamma_init, normalized_shape))
        self.beta = Parameter(initializer(beta_init, normalized_shape))

    def construct(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.normalized_shape, self.gamma, self.beta, self.epsilon)
