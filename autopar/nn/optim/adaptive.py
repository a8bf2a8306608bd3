"""Optimizers that scale each element's step by the size of its past gradients."""

from collections.abc import Iterable
from typing import Any

from ... import ops
from ...common.tensor import Tensor
from ...ops._settings import typed
from .._bounds import number
from .optimizer import Optimizer, updated_rows

__all__ = ["FTRL", "Adagrad", "RMSProp"]


class Adagrad(Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        accum: float = 0.1,
        learning_rate: Any = 0.001,
        update_slots: bool = True,
        loss_scale: float = 1.0,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self.update_slots = typed("update_slots", update_slots, bool)
        self.accum = self._state("accum", number("accum", accum, at_least=0))

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        # With `accum=0`, the tiny epsilon keeps an element that has had no gradient from becoming 0 / 0.
        ops.apply_adagrad(self.parameters[index], self.accum[index], rate, gradient, 1e-30, self.update_slots)


class RMSProp(Optimizer):
    """The mean square starts at one, and `epsilon` is added under the root."""

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any = 0.1,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-10,
        use_locking: bool = False,
        centered: bool = False,
        loss_scale: float = 1.0,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self.decay = number("decay", decay, at_least=0)
        self.momentum = number("momentum", momentum, at_least=0)
        self.epsilon = number("epsilon", epsilon, above=0)
        self.use_locking, self.centered = (
            typed("use_locking", use_locking, bool),
            typed("centered", centered, bool),
        )
        self.ms, self.moment = self._state("mean_square", 1.0), self._state("moment")
        if centered:
            self.mg = self._state("mean_grad")

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        parameter, state = self.parameters[index], (self.ms[index], self.moment[index])
        settings = self.decay, self.momentum, self.epsilon
        if self.centered:
            ops.apply_centered_rms_prop(parameter, self.mg[index], *state, gradient, rate, *settings)
        else:
            ops.apply_rms_prop(parameter, *state, rate, gradient, *settings)


class FTRL(Optimizer):
    """Follow the regularized leader: `l1` takes weights to exactly zero.

    Of a sparse gradient, only its rows are updated.
    """

    _decays_norms = True

    def __init__(
        self,
        params: Iterable[Any],
        initial_accum: float = 0.1,
        learning_rate: float = 0.001,
        lr_power: float = -0.5,
        l1: float = 0.0,
        l2: float = 0.0,
        use_locking: bool = False,
        loss_scale: float = 1.0,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        if self.dynamic_lr or self.is_group_lr:
            raise ValueError("For 'FTRL', the learning rate should be one number, for all steps and groups")
        self.lr = number("learning_rate", float(learning_rate), above=0)
        self.lr_power = number("lr_power", lr_power, at_most=0)
        self.l1, self.l2 = number("l1", l1, at_least=0), number("l2", l2, at_least=0)
        self.use_locking = typed("use_locking", use_locking, bool)
        self.moments = self._state("moments", number("initial_accum", initial_accum, at_least=0))
        self.linear = self._state("linear")

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        state = self.parameters[index], self.moments[index], self.linear[index]
        ops.apply_ftrl(
            *state, gradient, rate, self.l1, self.l2, self.lr_power, only=updated_rows(state[0], gradient)
        )
