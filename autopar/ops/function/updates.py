"""The optimizers' update rules. Each is one elementwise pass, written as a function that gives the new state."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ...common.parameter import Parameter, overwrite
from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from .._base import Operand, op
from . import elementwise as E
from ._operands import widened

__all__ = [
    "adam",
    "adam_weight_decay",
    "apply_ada_max",
    "apply_adadelta",
    "apply_adagrad",
    "apply_add_sign",
    "apply_centered_rms_prop",
    "apply_ftrl",
    "apply_gradient_descent",
    "apply_momentum",
    "apply_power_sign",
    "apply_proximal_adagrad",
    "apply_proximal_gradient_descent",
    "apply_rms_prop",
    "sgd",
]

State = tuple[Tensor, ...]


def _operand(name: str, x: Any, shape: tuple[int, ...]) -> Any:
    if not isinstance(x, Tensor):
        return x
    if x.shape != shape and x.size != 1:
        raise ShapeError(f"'{name}' should have shape {shape}, or be one number, but has shape {x.shape}")
    return widened(x if x.shape == shape else x.reshape(()))


def _store(target: Tensor, value: Tensor, only: Tensor | None) -> Tensor:
    value = value.astype(target.dtype)
    value = value if only is None else E.where(only, value, target)
    return Tensor(overwrite(target, value)) if isinstance(target, Parameter) else value


def _updates(*names: str) -> Callable[[Callable[..., State]], Callable[..., State]]:
    """Make an op of a rule that gives new values for the arguments `names`.

    The op returns them, and writes those that are Parameters; with `only`, just where that mask is true.
    """

    def decorate(rule: Callable[..., State]) -> Callable[..., State]:
        signature = inspect.signature(rule)

        @functools.wraps(rule)
        def update(*args: Any, only: Tensor | None = None, **kwargs: Any) -> State:
            given = signature.bind(*args, **kwargs).arguments
            for name in names:
                if not isinstance(given[name], Tensor):
                    raise TypeError(f"'{name}' should be a Parameter or a Tensor, but got {given[name]!r}")
            shape = given[names[0]].shape
            values = rule(**{name: _operand(name, x, shape) for name, x in given.items()})
            return tuple(_store(given[name], new, only) for name, new in zip(names, values, strict=True))

        return op(update)

    return decorate


def running_mean(mean: Tensor, sample: Tensor, keep: Operand) -> Tensor:
    return mean * keep + sample * (1 - keep)


def _plus(x: Tensor, y: Tensor, times: Operand) -> Tensor:
    """`x + y * times`, at no cost if `times` is known to be zero."""
    return x + y * times if isinstance(times, Tensor) or times else x


def _shrunk(x: Tensor, by: Operand) -> Tensor:
    """Moved towards zero, and no further."""
    return E.sign(x) * E.maximum(E.abs(x) - by, 0)


@_updates("var")
def apply_gradient_descent(var: Tensor, alpha: Operand, delta: Tensor) -> State:
    return (var - delta * alpha,)


@_updates("variable", "accumulation")
def apply_momentum(
    variable: Tensor,
    accumulation: Tensor,
    learning_rate: Operand,
    gradient: Tensor,
    momentum: Operand,
    use_nesterov: bool = False,
) -> State:
    accumulation = accumulation * momentum + gradient
    direction = gradient + accumulation * momentum if use_nesterov else accumulation
    return variable - direction * learning_rate, accumulation


@_updates("parameters", "accum", "stat")
def sgd(
    parameters: Tensor,
    gradient: Tensor,
    learning_rate: Operand,
    accum: Tensor,
    momentum: Operand,
    stat: Tensor,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> State:
    """`stat` is positive until the first step, at which the momentum becomes the gradient."""
    gradient, is_on = _plus(gradient, parameters, weight_decay), momentum > 0
    moving = E.where(stat > 0, gradient, accum * momentum + gradient * (1 - dampening))
    direction = E.where(is_on, gradient + moving * momentum if nesterov else moving, gradient)
    return (
        parameters - direction * learning_rate,
        E.where(is_on, moving, accum),
        E.where(is_on, E.minimum(stat, 0), stat),
    )


@_updates("var", "m", "v")
def adam(
    var: Tensor,
    m: Tensor,
    v: Tensor,
    beta1_power: Operand,
    beta2_power: Operand,
    lr: Operand,
    beta1: Operand,
    beta2: Operand,
    epsilon: Operand,
    gradient: Tensor,
    use_nesterov: bool = False,
) -> State:
    m, v = running_mean(m, gradient, beta1), running_mean(v, E.square(gradient), beta2)
    direction = running_mean(m, gradient, beta1) if use_nesterov else m
    corrected = lr * (1 - beta2_power) ** 0.5 / (1 - beta1_power)
    return var - direction * corrected / (E.sqrt(v) + epsilon), m, v


@_updates("var", "m", "v")
def adam_weight_decay(
    var: Tensor,
    m: Tensor,
    v: Tensor,
    lr: Operand,
    beta1: Operand,
    beta2: Operand,
    epsilon: Operand,
    decay: Operand,
    gradient: Tensor,
) -> State:
    """Decoupled weight decay, and no bias correction."""
    m, v = running_mean(m, gradient, beta1), running_mean(v, E.square(gradient), beta2)
    return var - _plus(m / (E.sqrt(v) + epsilon), var, decay) * lr, m, v


@_updates("var", "m", "v")
def apply_ada_max(
    var: Tensor,
    m: Tensor,
    v: Tensor,
    beta1_power: Operand,
    lr: Operand,
    beta1: Operand,
    beta2: Operand,
    epsilon: Operand,
    grad: Tensor,
) -> State:
    m, v = running_mean(m, grad, beta1), E.maximum(v * beta2, E.abs(grad))
    return var - m * (lr / (1 - beta1_power)) / (v + epsilon), m, v


@_updates("var", "mean_square", "moment")
def apply_rms_prop(
    var: Tensor,
    mean_square: Tensor,
    moment: Tensor,
    learning_rate: Operand,
    grad: Tensor,
    decay: Operand,
    momentum: Operand,
    epsilon: Operand,
) -> State:
    mean_square = running_mean(mean_square, E.square(grad), decay)
    moment = moment * momentum + grad * learning_rate / E.sqrt(mean_square + epsilon)
    return var - moment, mean_square, moment


@_updates("var", "mean_gradient", "mean_square", "moment")
def apply_centered_rms_prop(
    var: Tensor,
    mean_gradient: Tensor,
    mean_square: Tensor,
    moment: Tensor,
    grad: Tensor,
    learning_rate: Operand,
    decay: Operand,
    momentum: Operand,
    epsilon: Operand,
) -> State:
    mean_gradient = running_mean(mean_gradient, grad, decay)
    mean_square = running_mean(mean_square, E.square(grad), decay)
    variance = E.maximum(mean_square - E.square(mean_gradient), 0)  # rounding can take it below zero
    moment = moment * momentum + grad * learning_rate / E.sqrt(variance + epsilon)
    return var - moment, mean_gradient, mean_square, moment


@_updates("var", "accum")
def apply_adagrad(
    var: Tensor, accum: Tensor, lr: Operand, grad: Tensor, epsilon: float = 0.0, update_slots: bool = True
) -> State:
    accum = accum + E.square(grad) if update_slots else accum
    return var - grad * lr / (E.sqrt(accum) + epsilon), accum


@_updates("var", "accum", "accum_update")
def apply_adadelta(
    var: Tensor,
    accum: Tensor,
    accum_update: Tensor,
    lr: Operand,
    rho: Operand,
    epsilon: Operand,
    grad: Tensor,
) -> State:
    accum = running_mean(accum, E.square(grad), rho)
    step = grad * E.sqrt((accum_update + epsilon) / (accum + epsilon))
    return var - step * lr, accum, running_mean(accum_update, E.square(step), rho)


@_updates("var", "accum", "linear")
def apply_ftrl(
    var: Tensor,
    accum: Tensor,
    linear: Tensor,
    grad: Tensor,
    lr: Operand,
    l1: Operand,
    l2: Operand,
    lr_power: Operand,
    l2_shrinkage: float = 0.0,
) -> State:
    grown = accum + E.square(grad)
    stiffness = grown**-lr_power / lr
    linear = linear + _plus(grad, var, 2 * l2_shrinkage) - (stiffness - accum**-lr_power / lr) * var
    return E.where(E.abs(linear) > l1, _shrunk(-linear, l1) / (stiffness + 2 * l2), 0), grown, linear


@_updates("var", "m")
def apply_add_sign(
    var: Tensor, m: Tensor, lr: Operand, alpha: Operand, sign_decay: Operand, beta: Operand, grad: Tensor
) -> State:
    m = running_mean(m, grad, beta)
    return var - (E.sign(grad) * E.sign(m) * sign_decay + alpha) * grad * lr, m


@_updates("var", "m")
def apply_power_sign(
    var: Tensor, m: Tensor, lr: Operand, logbase: Operand, sign_decay: Operand, beta: Operand, grad: Tensor
) -> State:
    m = running_mean(m, grad, beta)
    return var - E.exp(E.sign(grad) * E.sign(m) * (logbase * sign_decay)) * grad * lr, m


def _proximal_step(var: Tensor, grad: Tensor, rate: Operand, l1: Operand, l2: Operand) -> Tensor:
    return _shrunk(var - grad * rate, rate * l1) / (1 + rate * l2)


@_updates("var")
def apply_proximal_gradient_descent(
    var: Tensor, alpha: Operand, l1: Operand, l2: Operand, delta: Tensor
) -> State:
    return (_proximal_step(var, delta, alpha, l1, l2),)


@_updates("var", "accum")
def apply_proximal_adagrad(
    var: Tensor, accum: Tensor, lr: Operand, l1: Operand, l2: Operand, grad: Tensor
) -> State:
    accum = accum + E.square(grad)
    return _proximal_step(var, grad, lr / E.sqrt(accum), l1, l2), accum
