"""Gradient descent, with or without momentum."""

from collections.abc import Iterable
from typing import Any

from ... import ops
from ...common.tensor import Tensor
from ...ops._settings import typed
from .._bounds import number
from .optimizer import Named, Optimizer

__all__ = ["SGD", "Momentum"]


class Momentum(Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any,
        momentum: float,
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self.momentum = number("momentum", momentum, at_least=0)
        self.use_nesterov = typed("use_nesterov", use_nesterov, bool)
        self.moments = self._state("moments")

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        parameter, moment = self.parameters[index], self.moments[index]
        ops.apply_momentum(parameter, moment, rate, gradient, self.momentum, self.use_nesterov)

    def _as_mindspore_state(self, values: Named) -> Named:
        return values | {self._beside_step("momentum"): Tensor(float(self.momentum))}


class SGD(Optimizer):
    """PyTorch's rule for SGD. Without momentum it keeps no state."""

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
        self.momentum = number("momentum", momentum, at_least=0)
        self.dampening = number("dampening", dampening, at_least=0)
        self.nesterov = typed("nesterov", nesterov, bool)
        if nesterov and (dampening or not momentum):
            raise ValueError("For 'SGD', 'nesterov' needs a positive 'momentum' and no 'dampening'")
        if momentum:
            self.accum = self._state("accum")

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        if not self.momentum:
            ops.apply_gradient_descent(self.parameters[index], rate, gradient)
            return
        if self.dampening:
            gradient = gradient * ops.where(self._step() == 1, 1.0, 1 - self.dampening)
        ops.apply_momentum(
            self.parameters[index], self.accum[index], rate, gradient, self.momentum, self.nesterov
        )

    def _as_mindspore_state(self, values: Named) -> Named:
        added = {self._beside_step("momentum"): Tensor(float(self.momentum))}
        if self.momentum:  # "stat" marks each element that has yet to take its first step
            added |= {
                mark.name: mark for mark in self._state(self._beside_step("stat"), not int(self.global_step))
            }
        return values | added
