"""Optimizers that scale each Parameter's step by its norm. The norms are of whole tensors, however sharded."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ... import ops
from ...common.parameter import Parameter, ParameterTuple
from ...common.tensor import Tensor
from ...ops._settings import typed
from ...ops.function._operands import widened
from ...ops.function.updates import running_mean
from .._bounds import number
from ._state import state_for
from .adam import WithMoments
from .optimizer import Named, Optimizer

__all__ = ["LARS", "AdaFactor", "Lamb"]


def _norm(x: Tensor) -> Tensor:
    return ops.sqrt(ops.square(widened(x)).sum())


def _trust(weight_norm: Tensor, gradient_norm: Tensor, ratio: Tensor) -> Tensor:
    return ops.where((weight_norm > 0) & (gradient_norm > 0), ratio, 1.0)


def _rms(x: Tensor) -> Tensor:
    return _norm(x) / max(x.size, 1) ** 0.5


class Lamb(WithMoments):
    """Adam's direction, with a length in proportion to the weight's. The trust ratio is at most 10."""

    _decouples_decay = True

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay)
        self._start(beta1, beta2, eps, ("lamb_m", "lamb_v"))

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        weight, (power1, power2) = widened(self.parameters[index]), self._powers()
        first, second = self.moment1[index], self.moment2[index]
        mean = ops.assign(first, running_mean(first, gradient, self.beta1)) / (1 - power1)
        square = ops.assign(second, running_mean(second, ops.square(gradient), self.beta2)) / (1 - power2)
        decay = weight * self._decay(index)
        # MindSpore measures the step with `eps` under the root, and takes it with `eps` outside.
        length = _norm(mean / ops.sqrt(square + self.eps) + decay)
        trust = ops.minimum(_trust(_norm(weight), _norm(gradient), _norm(weight) / length), 10.0)
        step = mean / (ops.sqrt(square) + self.eps) + decay
        ops.apply_gradient_descent(self.parameters[index], rate * trust, step)


class LARS(Optimizer):
    """Rescales the gradients of the Parameters that `lars_filter` picks, and hands them all to `optimizer`.

    It takes over that optimizer's weight decay, for the picked Parameters alone, and its loss scale.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        epsilon: float = 1e-05,
        coefficient: float = 0.001,
        use_clip: bool = False,
        lars_filter: Callable[[Parameter], bool] = lambda x: (
            "LayerNorm" not in x.name and "bias" not in x.name
        ),
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"For 'LARS', 'optimizer' should be an Optimizer, but got {optimizer!r}")
        super().__init__(0.0, optimizer.parameters, loss_scale=optimizer.loss_scale)
        self.opt = optimizer
        self.epsilon, self.coefficient = number("epsilon", epsilon), number("coefficient", coefficient)
        self.use_clip = typed("use_clip", use_clip, bool)
        self.lars_flag = tuple(map(lars_filter, self.parameters))
        for shared in (
            "global_step",
            "learning_rate",
            "master_weights",
            "_rates",
            "_decays",
            "_default_decay",
            "is_group",
            "is_group_lr",
            "dynamic_lr",
        ):
            setattr(self, shared, getattr(optimizer, shared))
        optimizer._decays, optimizer.loss_scale = (0.0,) * self.param_length, 1.0
        self._publish_settings()
        optimizer._publish_settings()

    def _complete(self, values: Named) -> None:
        for name in ("fake_lr", "fake_param"):  # MindSpore's placeholders
            values.pop(self._beside_step(name), None)

    def _rescaled(self, index: int, gradient: Tensor, rate: Tensor) -> Tensor:
        weight, decay = widened(self.parameters[index]), self._decay_at(self._decays[index], 0)
        size, slope = _norm(weight), _norm(gradient)
        trust = _trust(size, slope, self.coefficient * size / (slope + decay * size + self.epsilon))
        return (gradient + weight * decay) * (ops.minimum(trust / rate, 1.0) if self.use_clip else trust)

    def construct(self, gradients: Sequence[Tensor]) -> Any:
        rates = self._rates_now()
        return self.opt(
            tuple(
                self._rescaled(index, gradient, rates[index]) if self.lars_flag[index] else gradient
                for index, gradient in enumerate(self.scale_grad(gradients))
            )
        )


class AdaFactor(Optimizer):
    """Keeps a matrix's mean square gradient as its row and column means. With `beta1=0` that is all its state.

    With `relative_step`, the rate is `min(0.01, step ** -0.5)`; with `warmup_init`, `1e-6 * step` replaces 0.01.
    `scale_parameter` multiplies it by the weight's root mean square, unless `learning_rate` is a list or a Cell.
    """

    _decouples_decay = _decays_norms = True

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = 0.8,
        beta1: float | None = 0.9,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        compression: bool = False,
        loss_scale: float = 1.0,
    ) -> None:
        if (learning_rate is None) != typed("relative_step", relative_step, bool):
            raise ValueError("For 'AdaFactor', give either 'learning_rate' or relative_step=True")
        if typed("warmup_init", warmup_init, bool) and not relative_step:
            raise ValueError("For 'AdaFactor', 'warmup_init' needs relative_step=True")
        super().__init__(0.0 if relative_step else learning_rate, params, weight_decay, loss_scale)
        if typed("compression", compression, bool):
            warnings.warn("AdaFactor's 'compression' has no effect in autopar", stacklevel=2)
        is_number = isinstance(learning_rate, int | float | None)
        self.eps = tuple(number("eps", item, at_least=0) for item in eps)
        self.clip_threshold = number("clip_threshold", clip_threshold, above=0)
        self.decay_rate = number("decay_rate", decay_rate, at_least=0)
        self.beta1 = number("beta1", beta1 or 0, at_least=0, below=1)
        self.scale_parameter = typed("scale_parameter", scale_parameter, bool) and is_number
        self.relative_step, self.warmup_init = relative_step, warmup_init
        if self.beta1:
            self.exp_avg = self._state("exp_avg")
        squares = zip(*map(_square_state, self.parameters), strict=True)
        self.exp_avg_sq_row, self.exp_avg_sq_col, self.exp_avg_sq = map(ParameterTuple, squares)

    @property
    def step(self) -> Tensor:
        """The number of steps taken."""
        return self._step().reshape(1)

    def _root_mean_square(self, index: int, square: Tensor) -> Tensor:
        whole, keep = self.exp_avg_sq[index], 1 - self._step() ** -self.decay_rate
        if square.ndim < 2:
            return ops.sqrt(ops.assign(whole, running_mean(whole, square, keep)))
        rows, columns = (
            ops.assign(state, running_mean(state, ops.mean(square, axis), keep))
            for state, axis in ((self.exp_avg_sq_row[index], -1), (self.exp_avg_sq_col[index], -2))
        )
        shares = rows / ops.mean(rows, -1, True)
        return ops.expand_dims(ops.sqrt(shares), -1) * ops.expand_dims(ops.sqrt(columns), -2)

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        weight = widened(self.parameters[index])
        if self.relative_step:
            rate = ops.minimum(1e-6 * self._step() if self.warmup_init else 1e-2, self._step() ** -0.5)
        if self.scale_parameter:
            rate = rate * ops.maximum(_rms(weight), self.eps[1])
        step = gradient / self._root_mean_square(index, ops.square(gradient) + self.eps[0])
        step = step * (rate / ops.maximum(_rms(step) / self.clip_threshold, 1.0))
        if self.beta1:
            step = ops.assign(self.exp_avg[index], running_mean(self.exp_avg[index], step, self.beta1))
        ops.assign(self.parameters[index], weight * (1 - rate * self._decay(index)) - step)

    def _mindspore_names(self) -> dict[str, str]:
        states = (*self.exp_avg_sq_row, *self.exp_avg_sq_col, *self.exp_avg_sq)
        return {state.name: re.sub(r"(exp_avg_sq\w*)\.", r"\1_", state.name, count=1) for state in states}

    def _as_mindspore_state(self, values: Named) -> Named:
        names = self._mindspore_names()
        renamed = {names.get(name, name): value for name, value in values.items()}
        return renamed | {self._beside_step("afactor_step"): self.step}

    def _from_mindspore_state(self, values: Named) -> Named:
        names = {theirs: ours for ours, theirs in self._mindspore_names().items()}
        renamed = {names.get(name, name): value for name, value in values.items()}
        if (steps := renamed.pop(self._beside_step("afactor_step"), None)) is not None:
            renamed[self.global_step.name] = steps.astype(self.global_step.dtype)
        return super()._from_mindspore_state(renamed)

    def _complete(self, values: Named) -> None:
        super()._complete(values)
        for index, weight in enumerate(self.parameters):
            for unused in (
                [self.exp_avg_sq] if weight.ndim > 1 else [self.exp_avg_sq_row, self.exp_avg_sq_col]
            ):
                values.setdefault(unused[index].name, unused[index].value())


def _square_state(parameter: Parameter) -> list[Parameter]:
    """The means of the rows, of the columns, and of the elements. As in MindSpore, an unused one has one element."""
    shape, unused = parameter.shape, (1,)
    shapes = (shape[:-1], shape[:-2] + shape[-1:], unused) if len(shape) > 1 else (unused, unused, shape)
    return [
        state_for(parameter, f"exp_avg_sq{suffix}", own)
        for suffix, own in zip(("_row", "_col", ""), shapes, strict=True)
    ]
