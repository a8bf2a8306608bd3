"""What all optimizers share: parameter groups, learning rates, weight decay and loss scale."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import ops
from ..._keys import warn_of_no_effect
from ...common.dtype import float32, int32
from ...common.parameter import Parameter, ParameterTuple
from ...common.stored import read_as
from ...common.tensor import Tensor
from ...engine.capture.state import depend_on
from ...ops._settings import typed
from ...ops.function._operands import widened
from .._bounds import number
from ..cell import Cell
from ..layer._weights import SparseTable
from ._state import in_master_precision, is_half, master_of, state_for

__all__ = ["Optimizer"]

Rate = Parameter | Cell
Decay = float | Cell
Gradients = tuple[Tensor, ...]
Update = Callable[[int, Tensor, Tensor], None]
Named = dict[str, Any]

_GROUP_KEYS = ("params", "lr", "weight_decay", "grad_centralization", "order_params")
_NO_MASTER = (
    "'{}' became 16-bit after its optimizer was made, so it loses small updates. Call set_dtype first."
)


class _Settings(NamedTuple):
    rate: Rate
    decay: Decay
    is_centralized: bool


class _ListedRates(Parameter):
    """A learning rate for each step. After the list's end, its last rate holds."""

    def __call__(self, global_step: Tensor) -> Tensor:
        return ops.gather(self, ops.minimum(global_step, len(self) - 1), 0)


class Optimizer(Cell):
    """`optimizer(gradients)` updates the Parameters, except those whose `requires_grad` is False.

    `parameters` is a list of Parameters, or of groups: dicts with "params", and their own "lr", "weight_decay"
    or "grad_centralization". A learning rate is a number, a sequence with one for each step, or a Cell of the
    step; a weight decay is a number or such a Cell.

    A subclass defines `construct(gradients)`, with the public methods below. For a schedule to move on, it adds 1 to
    `global_step`.

    Each 16-bit Parameter has a float32 copy in `master_weights`, which takes the updates, also those of a subclass.
    """

    _takes_rows = False
    _decays_norms = False
    """As in MindSpore, `weight_decay` outside groups spares Parameters with "gamma" or "beta" in their names."""
    _decouples_decay = False
    """Whether `_update` decays the weights itself. If not, the decay is an L2 penalty."""
    weight_decay: Tensor | Cell | tuple[Tensor | Cell, ...]
    decay_flags: tuple[bool, ...]
    reciprocal_scale: float
    master_weights: tuple[Parameter, ...] = ()
    use_parallel = False
    """The planner shards an optimizer, so a subclass updates every Parameter."""
    _target = "CPU"

    def __init__(
        self,
        learning_rate: Any,
        parameters: Iterable[Any],
        weight_decay: Decay = 0.0,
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
        self._default_decay = _as_decay(weight_decay)
        self.is_group = isinstance(given[0], dict)
        settings = self._settings(given if self.is_group else [{"params": given}])
        self.parameters = ParameterTuple(settings)
        self._rates, self._decays, self._centralized = zip(*settings.values(), strict=True)
        self.master_weights = ParameterTuple(map(master_of, filter(is_half, self.parameters)))
        self.param_length = len(self.parameters)
        self.hyper_map, self.map_ = ops.HyperMap(), ops.Map()
        self.map_reverse, self.hyper_map_reverse = ops.Map(None, True), ops.HyperMap(None, True)
        self.assignadd, self.global_step_increase_tensor = ops.AssignAdd(), Tensor([1], int32)
        self.is_group_lr = any(rate is not self.learning_rate for rate in self._rates)
        self.dynamic_lr = any(isinstance(rate, Cell) or rate.ndim for rate in self._rates)
        self._publish_settings()
        if self.is_group_lr:  # The default rate stays among the Cell's Parameters, under this name.
            vars(self)["learning_rate"] = self._rates

    @property
    def sparse_opt(self) -> ops.Primitive:
        """Old scripts set attributes on it. No update uses it."""
        warn_of_no_effect("sparse_opt", ", whose gradients are all dense")
        return ops.Primitive("sparse_opt")

    def _settings(self, groups: list[dict[str, Any]]) -> dict[Parameter, _Settings]:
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
            decay = _as_decay(group.get("weight_decay", self._default_decay))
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

    def _is_built_in(self) -> bool:
        return type(self).construct is Optimizer.construct

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_built_in() and name in ("weight_decay", "decay_flags", "reciprocal_scale"):
            raise AttributeError(
                f"'{name}' is fixed when {type(self).__name__} is made. For a weight decay that changes, give it a "
                "Cell of the step as 'weight_decay'"
            )
        super().__setattr__(name, value)

    def _publish_settings(self) -> None:
        """Set the attributes that a subclass's `construct` may read or replace."""
        decays = tuple(
            decay if isinstance(decay, Cell) else Tensor(decay * self.loss_scale, float32)
            for decay in (self._decays if self.is_group else [self._default_decay])
        )
        vars(self).update(
            weight_decay=decays if self.is_group else decays[0],
            decay_flags=tuple(decay != 0 for decay in self._decays),
            reciprocal_scale=1 / self.loss_scale,
            need_scale=self.loss_scale != 1,
            exec_weight_decay=any(decay != 0 for decay in self._decays),
            dynamic_weight_decay=any(isinstance(decay, Cell) for decay in self._decays),
            params=tuple(self.parameters),
            _parameters=self.parameters,
            optim_filter=(True,) * self.param_length,
        )

    @property
    def target(self) -> str:
        """The device that a script asks for. An update runs where its Parameter is."""
        return self._target

    @target.setter
    def target(self, value: str) -> None:
        self._set_base_target(value)

    def _set_base_target(self, value: str) -> None:
        warn_of_no_effect("an optimizer's target", ", where an update runs beside its Parameter")
        self._target = value

    def _is_dynamic_lr_or_weight_decay(self) -> bool:
        return self.dynamic_lr or any(isinstance(decay, Cell) for decay in self._decays)

    def flatten_gradients(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """The gradients as they are: each is dense, and has its Parameter's shape."""
        return gradients

    _grad_sparse_indices_deduplicate = flatten_gradients

    def get_weight_decay(self) -> Any:
        """This step's weight decay times `loss_scale`; with groups, one for each Parameter."""

        def now(decay: Tensor | Cell) -> Tensor:
            return (
                self._decay_at(decay, 0) * self.loss_scale
                if isinstance(decay, Cell)
                else Tensor(decay, float32)
            )

        decays = self.weight_decay
        return tuple(map(now, decays)) if isinstance(decays, tuple) else now(decays)

    def _decay_at(self, decay: Decay, steps_ago: int) -> Any:
        return _rate_at(decay, self.global_step - steps_ago) if isinstance(decay, Cell) else decay

    def _decay(self, index: int) -> Any:
        """In `_update`, the weight decay of `parameters[index]`."""
        return self._decay_at(self._decays[index], 1)

    def get_lr_parameter(self, param: Parameter | Sequence[Parameter]) -> Any:
        """What holds the learning rate of a Parameter, or of each of a list. Assign to it to change the rate."""
        if not isinstance(param, Tensor):
            return [self.get_lr_parameter(parameter) for parameter in ParameterTuple(param)]
        rates = dict(zip(self.parameters, self._rates, strict=True))
        if param not in rates:
            raise ValueError(f"{param} is not among the optimizer's Parameters")
        return rates[param]

    def _rates_now(self) -> tuple[Tensor, ...]:
        now = {rate: _rate_at(rate, self.global_step) for rate in dict.fromkeys(self._rates)}
        return tuple(now[rate] for rate in self._rates)

    def get_lr(self) -> Any:
        """This step's rate, or one for each Parameter if groups have their own."""
        rates = self._rates_now()
        return rates if self.is_group_lr else rates[0]

    def decay_weight(self, gradients: Sequence[Tensor]) -> Gradients:
        """Add the L2 penalty's gradient, at the loss's scale. A sparse gradient gets it only in its own rows."""
        return self._with_penalty(gradients, 0)

    def _with_penalty(self, gradients: Sequence[Tensor], steps_ago: int) -> Gradients:
        def penalized(gradient: Tensor, parameter: Parameter, decay: Decay) -> Tensor:
            if decay == 0:
                return gradient
            total = gradient + widened(parameter) * (self._decay_at(decay, steps_ago) * self.loss_scale)
            rows = updated_rows(parameter, gradient)
            return total if rows is None else ops.where(rows, total, 0)

        return tuple(penalized(*each) for each in zip(gradients, self.parameters, self._decays, strict=True))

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
        """The reverse, for a checkpoint of any origin. The optimizer's values may stand under a prefix."""
        values, weights = dict(values), set(self.parameters)
        marks = [own.name for own in self._params.values() if own._kept_for is None and own not in weights]
        for prefix in {
            key.removesuffix(name) for key in values for name in marks if f".{key}".endswith(f".{name}")
        }:
            own = {
                key.removeprefix(prefix): values.pop(key) for key in list(values) if key.startswith(prefix)
            }
            self._complete(own)
            values |= {prefix + name: value for name, value in own.items()}
        return values

    def _complete(self, values: Named) -> None:
        """Add the state that a checkpoint lacks but that follows from the rest, and remove what has no use here."""
        for master in self.master_weights:
            weight = None if master._kept_for is None else values.get(master._kept_for.name)
            if isinstance(weight, Tensor) and master.name not in values:
                values[master.name] = read_as(weight, float32)

    def _step(self) -> Tensor:
        """In `_update`, the number of this step, from 1."""
        return self.global_step.reshape(()).astype(float32)

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        """Update `parameters[index]`."""
        raise NotImplementedError(f"{type(self).__name__} must define construct(gradients)")

    def _updater(self) -> Update:
        """What updates each Parameter in this step. It may work out once what they all share."""
        return self._update

    def _construct(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        depend_on((self, "frozen"), lambda: [parameter.requires_grad for parameter in self.parameters])
        with in_master_precision(() if self._is_built_in() else self.master_weights):
            return super()._construct(args, kwargs)

    def construct(self, gradients: Sequence[Tensor]) -> Any:
        if len(gradients) != len(self.parameters):
            raise ValueError(
                f"the optimizer has {len(self.parameters)} Parameters, but got {len(gradients)} gradients"
            )
        rates = self._rates_now()
        ops.assign_add(self.global_step, 1)
        gradients = gradients if self._decouples_decay else self._with_penalty(gradients, 1)
        update, masters = self._updater(), {master._kept_for: [master] for master in self.master_weights}
        for index, gradient in enumerate(self.scale_grad(self.gradients_centralization(gradients))):
            if (weight := self.parameters[index]).requires_grad:
                if is_half(weight) and weight not in masters:
                    warnings.warn(_NO_MASTER.format(weight.name), stacklevel=1)
                with in_master_precision(masters.get(weight, ())):
                    update(index, widened(gradient), rates[index])
        return True


def opt_init_args_register(init: Callable[..., None]) -> Callable[..., None]:
    """Decorates a subclass's `__init__`. Nothing here rebuilds an optimizer, so its arguments aren't kept."""
    return init


def updated_rows(parameter: Parameter, gradient: Tensor) -> Tensor | None:
    """The mask of the rows that a sparse gradient holds, or None for a dense gradient."""
    return (gradient != 0).any(1, True) if isinstance(parameter, SparseTable) else None


def _as_rate(rate: Any, name: str) -> Rate:
    if isinstance(rate, Cell):
        return rate
    values = np.asarray(list(rate) if isinstance(rate, Iterable) and not hasattr(rate, "shape") else rate)
    if values.dtype.kind not in "iuf":
        raise TypeError(f"a learning rate should be a number, a sequence of them or a Cell, but got {rate!r}")
    if values.ndim > 1 or not values.size or not (values >= 0).all():
        raise ValueError(f"a learning rate should be one or more numbers, none negative, but got {rate}")
    return (_ListedRates if values.ndim else Parameter)(Tensor(values, float32), name, requires_grad=False)


def _as_decay(decay: Any) -> Decay:
    return decay if isinstance(decay, Cell) else number("weight_decay", decay, at_least=0)


def _rate_at(rate: Rate, step: Tensor) -> Tensor:
    if isinstance(rate, Cell):
        # A copy, so that a schedule that writes to its argument doesn't change the count.
        return Tensor(rate._inline(Tensor(step)), float32).reshape(())
    return rate(step.reshape(())) if isinstance(rate, _ListedRates) else rate.value()
