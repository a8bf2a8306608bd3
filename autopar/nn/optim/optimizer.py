"""What all optimizers share: parameter groups, learning rates, weight decay and loss scale."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ... import ops
from ...common.dtype import float32, int32
from ...common.parameter import Parameter, ParameterTuple
from ...common.tensor import Tensor
from ..cell import Cell

__all__ = ["Optimizer"]


class Optimizer(Cell):
    """`optimizer(gradients)` updates the Parameters. A subclass defines `_update`, or its own `construct`.

    `parameters` is a list of Parameters, or of groups: dicts with "params", and their own "lr" or
    "weight_decay". A learning rate is a number, a sequence with one for each step, or a Cell of the step.
    """

    _decays_norms = False
    """As in MindSpore, `weight_decay` outside groups spares Parameters with "gamma" or "beta" in their names."""

    def __init__(
        self,
        learning_rate: Any,
        parameters: Iterable[Any],
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(auto_prefix=False)
        given: list[Any] = list(parameters)
        if not given:
            raise ValueError(f"For '{type(self).__name__}', there are no parameters to optimize")
        if loss_scale <= 0:
            raise ValueError(
                f"For '{type(self).__name__}', 'loss_scale' should be positive, but got {loss_scale}"
            )
        self.loss_scale = loss_scale
        self.global_step = Parameter(Tensor([0], int32), "global_step", requires_grad=False)
        self.learning_rate = self._as_rate(learning_rate, "learning_rate")
        self.is_group = isinstance(given[0], dict)
        settings: dict[Parameter, tuple[Any, float]] = {}
        order = None
        groups: list[dict[str, Any]] = given if self.is_group else [{"params": given}]
        for index, group in enumerate(groups):
            if unknown := set(group) - {"params", "lr", "weight_decay", "order_params"}:
                raise KeyError(f"a group has 'params', 'lr' and 'weight_decay', but got {sorted(unknown)}")
            order = group.get("order_params", order)
            rate = self.learning_rate
            if "lr" in group:
                rate = self._as_rate(group["lr"], f"learning_rate_group_{index}")
                setattr(self, f"learning_rate_group_{index}", rate)
            if (decay := group.get("weight_decay", weight_decay)) < 0:
                raise ValueError(f"'weight_decay' should not be negative, but got {decay}")
            for parameter in ParameterTuple(group.get("params", ())):
                if self.is_group and parameter in settings:
                    raise RuntimeError(f"Parameter '{parameter.name}' is in two groups: keep it in one")
                is_norm = "gamma" in parameter.name or "beta" in parameter.name
                settings[parameter] = rate, decay if self.is_group or self._decays_norms or not is_norm else 0
        self.parameters = ParameterTuple(order or settings)
        self._rates, self._decays = zip(*(settings[parameter] for parameter in self.parameters), strict=True)
        self.is_group_lr = any(rate is not self.learning_rate for rate in self._rates)

    @staticmethod
    def _as_rate(rate: Any, name: str) -> Parameter | Cell:
        if isinstance(rate, Cell):
            return rate
        values = np.asarray(rate if np.isscalar(rate) or isinstance(rate, Tensor) else list(rate))
        if values.ndim > 1 or not values.size or (values < 0).any():
            raise ValueError(f"a learning rate should be one or more numbers, none negative, but got {rate}")
        return Parameter(Tensor(values, float32), name, requires_grad=False)

    def _rate_now(self, rate: Parameter | Cell) -> Tensor:
        step = self.global_step.reshape(())
        if isinstance(rate, Cell):
            return rate(step).reshape(())
        return ops.gather(rate, ops.minimum(step, len(rate) - 1)) if rate.ndim else rate.value()

    def get_lr(self) -> Any:
        """This step's rate, or one for each Parameter if groups have their own. It counts the step as taken."""
        now = {rate: self._rate_now(rate) for rate in dict.fromkeys(self._rates)}
        ops.assign_add(self.global_step, 1)
        return tuple(now[rate] for rate in self._rates) if self.is_group_lr else now[self.learning_rate]

    def scale_grad(self, gradients: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(gradient * (1 / self.loss_scale) for gradient in gradients)

    def decay_weight(self, gradients: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Add the L2 penalty's gradient, at the loss's scale."""
        return tuple(
            gradient + parameter * (decay * self.loss_scale) if decay else gradient
            for gradient, parameter, decay in zip(gradients, self.parameters, self._decays, strict=True)
        )

    def _state(self, prefix: str, init: Any = "zeros") -> ParameterTuple:
        """One more tensor to keep for each Parameter."""
        state = self.parameters.clone(prefix, init)
        for tensor in state:
            tensor.requires_grad = False
        return state

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        """Update `parameters[index]`. `global_step` already counts this step."""
        raise NotImplementedError(f"{type(self).__name__} must define construct(gradients)")

    def construct(self, gradients: Sequence[Tensor]) -> Any:
        if len(gradients) != len(self.parameters):
            raise ValueError(
                f"the optimizer has {len(self.parameters)} Parameters, but got {len(gradients)} gradients"
            )
        rates = self.get_lr()
        for index, gradient in enumerate(self.scale_grad(self.decay_weight(gradients))):
            self._update(index, gradient, rates[index] if self.is_group_lr else rates)
        return True
