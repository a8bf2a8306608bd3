"""Normalizations."""

import functools
import math
from collections.abc import Callable, Sequence

from ...common.dtype import float64
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ...engine.ir.builder import bind
from ...engine.ir.graph import Value
from ...engine.ir.primitive import Cotangents
from ...engine.ir.primitives.composite import LayerNorm, standardize
from ...engine.ir.primitives.markers import OwnGradient
from ...engine.ir.primitives.reduction import reduce, sum_to
from ...engine.ir.primitives.shape import broadcast, reshape
from ...engine.ir.types import ShapeError
from .._base import Axes, lift, op, promote
from .._settings import at_least
from ._operands import per_channel, widened
from .elementwise import maximum, sqrt, square
from .reduction import mean, sum

__all__ = ["batch_norm", "group_norm", "l2_normalize", "layer_norm", "rms_norm"]


def trailing_axes(x: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    first = x.ndim - len(shape)
    if x.shape[first:] != tuple(shape):
        raise ShapeError(f"shape {x.shape} doesn't end in the normalized shape {tuple(shape)}")
    return tuple(range(first, x.ndim))


@op
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    (x,) = promote(input, floating=True)
    axes = trailing_axes(x, (normalized_shape,) if isinstance(normalized_shape, int) else normalized_shape)
    y = lift(standardize, x, axes, eps)
    y = y if weight is None else y * weight.astype(x.dtype)
    return y if bias is None else y + bias.astype(x.dtype)


@op
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    (x,) = promote(input, floating=True)
    if x.ndim < 2 or x.shape[1] % at_least("num_groups", num_groups):
        raise ShapeError(f"axis 1 of shape {x.shape} can't be divided into {num_groups} groups")
    wide = widened(x)
    gain = Tensor(1, wide.dtype) if weight is None else per_channel("weight", weight.astype(wide.dtype), x)
    shift = Tensor(0, wide.dtype) if bias is None else per_channel("bias", bias.astype(wide.dtype), x)
    centre, variance = _moments(wide, functools.partial(lift, functools.partial(_group_means, num_groups)))
    scale = 1 / sqrt(variance + eps)
    y = (wide - centre) * (scale * gain) + shift
    gradient = OwnGradient(5, functools.partial(_group_norm_gradient, num_groups))
    return lift(gradient, wide, gain, shift, centre, scale, y).astype(x.dtype)


def _group_means(groups: int, x: Value) -> Value:
    """For each sample and channel, the mean of its group. A channel's own sum comes first: it suits any layout."""
    sums = reduce("sum", x, range(2, x.ndim))
    grouped = reshape(sums, (x.shape[0], groups, x.shape[1] // groups))
    means = reduce("sum", grouped, [2]) * (groups / max(1, math.prod(x.shape[1:])))
    return reshape(broadcast(means, grouped.shape), sums.shape)


def _group_norm_gradient(
    groups: int, arguments: Sequence[Value], results: Sequence[Value], cotangents: Sequence[Value]
) -> Cotangents:
    """Like a batch norm's, from two sums for each sample and channel."""
    (x, weight, bias, centre, scale), (d_out,) = arguments, cotangents
    d_bias, d_weight = sum_to(d_out, scale.shape), sum_to(d_out * (centre - x), scale.shape) * -scale
    share = scale * (1 / max(1, math.prod(x.shape[2:])))
    offset, slope = (_group_means(groups, each * weight) * share for each in (d_bias, d_weight * scale))
    d_x = d_out * (scale * weight) - x * slope + (centre * slope - offset)
    return [d_x, sum_to(d_weight, weight.shape), sum_to(d_bias, bias.shape), None, None]


@op
def rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """`x` over its root mean square along `gamma`'s axes, times `gamma`; and the reciprocal of that root."""
    y, scale = lift(bind, LayerNorm(trailing_axes(x, gamma.shape), epsilon, centres=False), [widened(x)])
    return y.astype(x.dtype) * gamma.astype(x.dtype), scale


@op
def l2_normalize(x: Tensor, axis: Axes = 0, epsilon: float = 1e-4) -> Tensor:
    """`epsilon` is the least that the sum of squares counts as."""
    (x,) = promote(x, floating=True)
    wide = widened(x)
    return (wide / sqrt(maximum(sum(square(wide), axis, True), epsilon))).astype(x.dtype)


def _batch_norm_gradient(
    arguments: Sequence[Value], results: Sequence[Value], cotangents: Sequence[Value]
) -> Cotangents:
    """The chain rule through the statistics, folded into two sums that don't wait for each other."""
    (x, weight, _, centre, scale), (d_out,) = arguments, cotangents
    share, gain = weight.type.size / max(1, x.type.size), scale * weight
    # No pass shares a whole tensor with another, not even the forward `x - centre`: it would have to be stored.
    d_bias, d_weight = sum_to(d_out, weight.shape), sum_to(d_out * (centre - x), weight.shape) * -scale
    slope = d_weight * share * scale
    return [(d_out - x * slope + (centre * slope - d_bias * share)) * gain, d_weight, d_bias, None, None]


def _moments(x: Tensor, average: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The mean and the variance. With digits to spare, both come from one pass, as `x` is being made."""
    if x.dtype == float64:
        centre = average(x)
        return centre, average(square(x - centre))
    precise = x.astype(float64)
    centre = average(precise)
    variance = maximum(average(square(precise)) - square(centre), 0)
    return centre.astype(x.dtype), variance.astype(x.dtype)


def batch_normalized(
    x: Tensor,
    running: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`batch_norm`, and the mean and variance that it used. The sums are plain ones, so the batch can be split."""
    (x,) = promote(x, floating=True)
    wide, names = widened(x), ("weight", "bias", "mean", "variance")
    weight, bias, centre, variance = (
        per_channel(name, vector.astype(wide.dtype), x)
        for name, vector in zip(names, (weight, bias, *running), strict=True)
    )
    if training:
        axes, count = (0, *range(2, x.ndim)), x.size // x.shape[1]
        moments = _moments(wide, lambda terms: mean(terms, axes, True))
        centre, variance = (moment.reshape(weight.shape) for moment in moments)
        for old, new in zip(running, (centre, variance * (count / max(1, count - 1))), strict=True):
            if isinstance(old, Parameter):
                old.set_data(old * (1 - momentum) + new.reshape(-1) * momentum)
    scale = 1 / sqrt(variance + eps)
    y = (wide - centre) * (scale * weight) + bias
    if training:
        y = lift(OwnGradient(5, _batch_norm_gradient), wide, weight, bias, centre, scale, y)
    return y.astype(x.dtype), centre.reshape(-1), variance.reshape(-1)


@op
def batch_norm(
    input_x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor,
    bias: Tensor,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel, axis 1. In training that is by the whole batch's statistics, however it is
    sharded, and running ones that are Parameters move towards them by `momentum`; the variance unbiased."""
    return batch_normalized(input_x, (running_mean, running_var), weight, bias, training, momentum, eps)[0]
