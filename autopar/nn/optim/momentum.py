"""Gradient descent, with or without momentum."""

from collections.abc import Iterable
from typing import Any

from ... import ops
from ...common.tensor import Tensor
from .optimizer import Optimizer

__all__ = ["SGD", "Momentum"]


class SGD(Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any = 0.1,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        if momentum < 0:
            raise ValueError(
                f"For '{type(self).__name__}', 'momentum' should not be negative, but got {momentum}"
            )
        self.momentum, self.dampening, self.nesterov = momentum, dampening, nesterov
        if momentum:
            self.moments = self._state("moments")

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        direction = gradient
        if self.momentum:
            share = (
                ops.where(self.global_step.reshape(()) == 1, 1.0, 1 - self.dampening) if self.dampening else 1
            )
            moment = ops.assign(self.moments[index], self.moments[index] * self.momentum + gradient * share)
            direction = gradient + moment * self.momentum if self.nesterov else moment
        ops.assign_sub(self.parameters[index], direction * rate)


class Momentum(SGD):
    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any,
        momentum: float,
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(params, learning_rate, momentum, 0.0, weight_decay, use_nesterov, loss_scale)
