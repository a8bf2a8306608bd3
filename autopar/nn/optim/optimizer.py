"""What all optimizers share: parameter groups, learning rates, weight decay and loss scale."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import ops
from ..._keys import warn_of_no_effect
from ...common.dtype import float32, float64, int32
from ...common.initializer import initializer
from ...common.parameter import Parameter, ParameterTuple
from ...common.tensor import Tensor
from ...engine.capture.state import depend_on
from ...ops._settings import typed
from ...ops.function._operands import widened
from .._bounds import number
from ..cell import Cell

__all__ = ["Optimizer"]

Rate = Parameter | Cell
Gradients = tuple[Tensor, ...]
Update = Callable[[int, Tensor, Tensor], None]
Named = dict[str, Any]

_GROUP_KEYS = ("params", "lr", "weight_decay", "grad_centralization", "order_params")


class _Settings(NamedTuple):
    rate: Rate
    decay: float
    is_centralized: bool


class Optimizer(Cell):
    """`optimizer(gradients)` updates the Parameters, except those whose `requires_grad` is False.

    `parameters` is a list of Parameters, or of groups: dicts with "params", and their own "lr", "weight_decay"
    or "grad_centralization". A learning rate is a number, a sequence with one for each step, or a Cell of the
    step. A subclass defines `construct(gradients)`, with the public methods below.
    """

    _takes_rows = False
    _decays_norms = False
    """As in MindSpore, `weight_decay` outside groups spares Parameters with "gamma" or "beta" in their names."""
    _decouples_decay = False
    """Whether `_update` decays the weights itself. If not, the decay is an L2 penalty."""

    def __init__(
        self,
        learning_rate: Any,
        parameters: Iterable[Any],
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(auto_prefix=False)
        if not isinstance(parameters, Iterable) or isinstance(parameters, Tensor):
            raise TypeError(f"an optimizer takes a list of Parameters or of groups, but got {parameters!r}")
        given: list[Any] = list(parameters)
        if not given:
            raise ValueError(f"For '{type(self).__name__}', there are no parameters to optimize")
        self.loss_scale = number("loss_scale", loss_scale, above=0)
        self.global_step = Parameter(Tensor([0], int32), "global_step", requires_grad=False)
        self.learning_rate = _as_rate(learning_rate, "learning_rate")
        self.is_group = isinstance(given[0], dict)
        settings = self._settings(given if self.is_group else [{"params": given}], weight_decay)
        self.parameters = ParameterTuple(settings)
        self._rates, self._decays, self._centralized = zip(*settings.values(), strict=True)
        self.param_length = len(self.parameters)
        self.hyper_map, self.map_ = ops.HyperMap(), ops.Map()
        self.map_reverse = ops.Map(None, True)
        self.is_group_lr = any(rate is not self.learning_rate for rate in self._rates)
        self.dynamic_lr = any(isinstance(rate, Cell) or rate.ndim for rate in self._rates)

    @property
    def sparse_opt(self) -> ops.Primitive:
        """Old scripts set attributes on it. No update uses it."""
        warn_of_no_effect("sparse_opt", ", whose gradients are all dense")
        return ops.Primitive("sparse_opt")

    def _settings(self, groups: list[dict[str, Any]], weight_decay: float) -> dict[Parameter, _Settings]:
        settings: dict[Parameter, _Settings] = {}
        order = None
        for index, group in enumerate(groups):
            if not isinstance(group, dict):
                raise TypeError(f"give either Parameters or groups of them, but {group!r} is among groups")
            if set(group) - set(_GROUP_KEYS) or not {"params", "order_params"} & set(group):
                raise KeyError(f"a group has 'params', and any of {_GROUP_KEYS[1:]}, but got {list(group)}")
            order = group.get("order_params", order)
            rate = self.learning_rate
            if "lr" in group:
                rate = _as_rate(group["lr"], f"learning_rate_group_{index}")
                setattr(self, f"learning_rate_group_{index}", rate)
            decay = number("weight_decay", group.get("weight_decay", weight_decay), at_least=0)
            is_centralized = typed("grad_centralization", group.get("grad_centralization", False), bool)
            for parameter in ParameterTuple(group.get("params", ())):
                if self.is_group and parameter in settings:
                    raise RuntimeError(f"Parameter '{parameter.name}' is in two groups: keep it in one")
                is_norm = "gamma" in parameter.name or "beta" in parameter.name
                is_spared = is_norm and not (self.is_group or self._decays_norms)
                settings[parameter] = _Settings(rate, 0.0 if is_spared else decay, is_centralized)
        ordered = ParameterTuple(settings if order is None else order)
        if set(ordered) != set(settings):
            raise ValueError("'order_params' should hold the Parameters of the groups, all and only those")
        return {parameter: settings[parameter] for parameter in ordered}

    @property
    def weight_decay(self) -> float | tuple[float, ...]:
        """With groups, one for each Parameter."""
        return self._decays if self.is_group else max(self._decays)

    @property
    def decay_flags(self) -> tuple[bool, ...]:
        return tuple(decay > 0 for decay in self._decays)

    @property
    def reciprocal_scale(self) -> float:
        return 1 / self.loss_scale

    def get_weight_decay(self) -> float | tuple[float, ...]:
        return self.weight_decay

    def get_lr_parameter(self, param: Parameter | Sequence[Parameter]) -> Any:
        """What holds the learning rate of a Parameter, or of each of a list. Assign to it to change the rate."""
        if not isinstance(param, Tensor):
            return [self.get_lr_parameter(parameter) for parameter in ParameterTuple(param)]
        rates = dict(zip(self.parameters, self._rates, strict=True))
        if param not in rates:
            raise ValueError(f"{param} is not among the optimizer's Parameters")
        return rates[param]

    def _rates_now(self) -> tuple[Tensor, ...]:
        now = {rate: _rate_at(rate, self.global_step.reshape(())) for rate in dict.fromkeys(self._rates)}
        return tuple(now[rate] for rate in self._rates)

    def get_lr(self) -> Any:
        """This step's rate, or one for each Parameter if groups have their own. It moves a schedule on."""
        rates = self._rates_now()
        if self.dynamic_lr:
            ops.assign_add(self.global_step, 1)
        return rates if self.is_group_lr else rates[0]

    def decay_weight(self, gradients: Sequence[Tensor]) -> Gradients:
        """Add the L2 penalty's gradient, at the loss's scale."""
        return tuple(
            gradient + widened(parameter) * (decay * self.loss_scale) if decay else gradient
            for gradient, parameter, decay in zip(gradients, self.parameters, self._decays, strict=True)
        )

    def gradients_centralization(self, gradients: Sequence[Tensor]) -> Gradients:
        """In the groups that ask for it, give the gradient of each output channel a mean of zero."""
        return tuple(
            gradient - ops.mean(gradient, tuple(range(1, gradient.ndim)), True)
            if is_centralized and gradient.ndim > 1
            else gradient
            for gradient, is_centralized in zip(gradients, self._centralized, strict=True)
        )

    def scale_grad(self, gradients: Sequence[Tensor]) -> Gradients:
        """Undo `loss_scale`."""
        if self.loss_scale == 1:
            return tuple(gradients)
        return tuple(widened(gradient) * self.reciprocal_scale for gradient in gradients)

    def _state(self, prefix: str, fill: float = 0.0) -> ParameterTuple:
        """One more tensor to keep for each Parameter."""
        return ParameterTuple(state_for(item, prefix, item.shape, fill) for item in self.parameters)

    def _beside_step(self, name: str) -> str:
        """The full name of a Parameter of the optimizer's own."""
        return self.global_step.name.removesuffix("global_step") + name

    def _as_mindspore_state(self, values: Named) -> Named:
        """A checkpoint's values, with this optimizer's as MindSpore's optimizer of its name keeps them."""
        return values

    def _from_mindspore_state(self, values: Named) -> Named:
        """The reverse. Values that aren't MindSpore's stay as they are."""
        return values

    def _step(self) -> Tensor:
        """In `_update`, the number of this step, from 1."""
        return self.global_step.reshape(()).astype(float32)

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        """Update `parameters[index]`."""
        raise NotImplementedError(f"{type(self).__name__} must define construct(gradients)")

    def _updater(self) -> Update:
        """What updates each Parameter in this step. It may work out once what they all share."""
        return self._update

    def construct(self, gradients: Sequence[Tensor]) -> Any:
        if len(gradients) != len(self.parameters):
            raise ValueError(
                f"the optimizer has {len(self.parameters)} Parameters, but got {len(gradients)} gradients"
            )
        depend_on((self, "frozen"), lambda: [parameter.requires_grad for parameter in self.parameters])
        rates = self._rates_now()
        ops.assign_add(self.global_step, 1)
        gradients = gradients if self._decouples_decay else self.decay_weight(gradients)
        update = self._updater()
        for index, gradient in enumerate(self.scale_grad(self.gradients_centralization(gradients))):
            if self.parameters[index].requires_grad:
                update(index, widened(gradient), rates[index])
        return True


def state_for(parameter: Parameter, prefix: str, shape: Sequence[int], fill: float = 0.0) -> Parameter:
    """Something that an optimizer keeps about a Parameter. It is never in half precision."""
    values = initializer(fill, tuple(shape), float64 if parameter.dtype is float64 else float32)
    name = f"{prefix}.{parameter.name}"
    state = Parameter(values, name, False, parameter.layerwise_parallel, parameter.parallel_optimizer)
    state._kept_for = parameter
    return state


def _as_rate(rate: Any, name: str) -> Rate:
    if isinstance(rate, Cell):
        return rate
    values = np.asarray(list(rate) if isinstance(rate, Iterable) and not hasattr(rate, "shape") else rate)
    if values.dtype.kind not in "iuf":
        raise TypeError(f"a learning rate should be a number, a sequence of them or a Cell, but got {rate!r}")
    if values.ndim > 1 or not values.size or not (values >= 0).all():
        raise ValueError(f"a learning rate should be one or more numbers, none negative, but got {rate}")
    return Parameter(Tensor(values, float32), name, requires_grad=False)


def _rate_at(rate: Rate, step: Tensor) -> Tensor:
    if isinstance(rate, Cell):
        return Tensor(rate._inline(step), float32).reshape(())
    return ops.gather(rate, ops.minimum(step, len(rate) - 1), 0) if rate.ndim else rate.value()
