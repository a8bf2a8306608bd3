"""Gradient descent, with or without momentum."""

import itertools
from collections.abc import Iterable
from typing import Any

from ... import ops
from ...common.dtype import float32
from ...common.initializer import initializer
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ...ops._settings import typed
from .._bounds import number
from .optimizer import Named, Optimizer

__all__ = ["SGD", "Momentum"]


def _momentum(value: float) -> Parameter:
    return Parameter(Tensor(number("momentum", value, at_least=0), float32), "momentum", requires_grad=False)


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
        self.momentum = _momentum(momentum)
        self.use_nesterov = typed("use_nesterov", use_nesterov, bool)
        self.moments = self._state("moments")

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        parameter, moment = self.parameters[index], self.moments[index]
        ops.apply_momentum(parameter, moment, rate, gradient, self.momentum, self.use_nesterov)

    def _complete(self, values: Named) -> None:
        super()._complete(values)
        values.setdefault(self.momentum.name, self.momentum.value())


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
        self.dampening = number("dampening", dampening, at_least=0)
        self.nesterov = typed("nesterov", nesterov, bool)
        self._has_state = number("momentum", momentum, at_least=0) > 0 or not self._is_built_in()
        if nesterov and (dampening or not momentum):
            raise ValueError("For 'SGD', 'nesterov' needs a positive 'momentum' and no 'dampening'")
        self.momentum: Any = _momentum(momentum) if self._has_state else 0.0
        self.accum = self._state("accum") if self._has_state else ()
        if not self._is_built_in():
            self.stat = self._state("stat", 1.0)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "momentum" and isinstance(vars(self).get(name), float) and value:
            raise AttributeError(
                "an SGD that was made without 'momentum' can't be given one: make it with one"
            )
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        """MindSpore's `stat` marks each element that has yet to take a step. Here that follows from the count."""
        if name != "stat":
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return self._state(self._beside_step("stat"), not int(self.global_step))

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        if not self._has_state:
            ops.apply_gradient_descent(self.parameters[index], rate, gradient)
            return
        if self.dampening:
            gradient = gradient * ops.where(
                (self._step() == 1) | (self.momentum == 0), 1.0, 1 - self.dampening
            )
        ops.apply_momentum(
            self.parameters[index], self.accum[index], rate, gradient, self.momentum, self.nesterov
        )

    def _as_mindspore_state(self, values: Named) -> Named:
        if self._has_state:
            return values | {mark.name: mark for mark in self.stat}
        return values | {self._beside_step("momentum"): Tensor(0.0)}

    def _complete(self, values: Named) -> None:
        super()._complete(values)
        if self._has_state:
            values.setdefault(self.momentum.name, self.momentum.value())
        is_first = not int(values.get(self.global_step.name, 0))
        for mark in vars(self).get("stat", ()):
            values.setdefault(mark.name, initializer(float(is_first), mark.shape, mark.dtype))
        unused = ["stat"] if self._is_built_in() else []
        if not self._has_state and not float(values.get(self._beside_step("momentum"), 0)):
            values.pop(self._beside_step("momentum"), None)
            unused.append("accum")
        for prefix, weight in itertools.product(unused, self.parameters):
            values.pop(self._beside_step(f"{prefix}.{weight.name}"), None)
