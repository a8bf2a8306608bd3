"""Losses."""

from collections.abc import Callable, Sequence
from typing import Any

from ...common.dtype import float16, float_type, int64
from ...common.tensor import Tensor
from ...engine.ir.graph import Value
from ...engine.ir.primitive import Cotangents
from ...engine.ir.primitives import elementwise
from ...engine.ir.primitives.markers import OwnGradient, StopGradient
from ...engine.ir.primitives.reduction import reduce
from ...engine.ir.types import ShapeError
from .._base import lift, op, promote
from .._settings import choice, fraction
from ..own_gradient import with_own_gradient
from ._operands import per_channel, widened
from .activation import log1p_exp, log_softmax, softmax
from .array import expand_dims
from .creation import zeros_like
from .elementwise import abs, exp, floor, log, square, where
from .indexing import checked, gather, one_hot
from .reduction import mean, sum

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "l2_loss",
    "mse_loss",
    "nll_loss",
    "sigmoid_cross_entropy_with_logits",
    "smooth_l1_loss",
    "softmax_cross_entropy_with_logits",
    "sparse_softmax_cross_entropy_with_logits",
]

REDUCTIONS = ("mean", "sum", "none")


def reduced(losses: Tensor, reduction: str) -> Tensor:
    reduction = choice("reduction", reduction, REDUCTIONS)
    return losses if reduction == "none" else mean(losses) if reduction == "mean" else sum(losses)


def _require_same_shape(logits: Tensor, labels: Tensor) -> None:
    if logits.shape != labels.shape:
        raise ShapeError(f"logits of shape {logits.shape} don't fit labels of shape {labels.shape}")


def in_float32(loss: Callable[[Tensor, Tensor], Tensor], input: Tensor, target: Tensor) -> Tensor:
    """Rounds only the result to 16 bits: one element's loss may overflow where their mean doesn't."""
    input, target = promote(input, target, floating=True)
    return loss(widened(input), widened(target)).astype(input.dtype)


@op
def mse_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return in_float32(lambda x, y: reduced(square(x - y), reduction), input, target)


@op
def l1_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return in_float32(lambda x, y: reduced(abs(x - y), reduction), input, target)


@op
def l2_loss(input: Tensor) -> Tensor:
    """Half the sum of squares."""
    (x,) = promote(input, floating=True)
    return (sum(square(widened(x))) / 2).astype(x.dtype)


@op
def smooth_l1_loss(input: Tensor, target: Tensor, beta: float = 1.0, reduction: str = "none") -> Tensor:
    """Quadratic for errors under `beta`, and with slope 1 beyond."""
    _require_same_shape(input, target)
    if beta < 0:
        raise ValueError(f"'beta' should not be negative, but got {beta}")

    def loss(x: Tensor, y: Tensor) -> Tensor:
        size = abs(error := x - y)
        small = where(size < beta, error, 0)  # the square of an infinite one would make its gradient NaN
        losses = where(size < beta, square(small) / (2 * beta), size - beta / 2) if beta else size
        return reduced(losses, reduction)

    return in_float32(loss, input, target)


@op
def huber_loss(input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    if delta <= 0:
        raise ValueError(f"'delta' should be positive, but got {delta}")
    return in_float32(lambda x, y: smooth_l1_loss(x, y, delta, reduction) * delta, input, target)


@op
def kl_div(logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    """Of log-probabilities from probabilities. The reduction "batchmean" is the sum over the batch size."""
    _require_same_shape(logits, labels)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        losses = y * where(y > 0, log(where(y > 0, y, 1)) - x, 0)
        return sum(losses) / len(losses) if reduction == "batchmean" else reduced(losses, reduction)

    return in_float32(loss, logits, labels)


@op
def binary_cross_entropy(
    logits: Tensor, labels: Tensor, weight: Tensor | None = None, reduction: str = "mean"
) -> Tensor:
    """`logits` are probabilities here. A trifle under each logarithm keeps the losses of 0 and 1 finite."""
    _require_same_shape(logits, labels)
    trifle = 2.0**-24 if logits.dtype is float16 else 1e-12
    losses = -(labels * log(logits + trifle) + (1 - labels) * log(1 - logits + trifle))
    return reduced(losses if weight is None else losses * weight, reduction).astype(logits.dtype)


@op
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    _require_same_shape(input, target)
    (input,) = promote(input, floating=True)
    positive = target if pos_weight is None else target * pos_weight
    losses = positive * log1p_exp(-input) + (1 - target) * log1p_exp(input)
    return reduced(losses if weight is None else losses * weight, reduction)


@op
def sigmoid_cross_entropy_with_logits(logits: Tensor, label: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(logits, label, reduction="none")


def _by_logits(logits: Tensor, labels: Tensor, loss: Tensor, d_loss: Tensor) -> Any:
    return (softmax(logits) - labels) * expand_dims(d_loss, -1), zeros_like(labels)


@op
def softmax_cross_entropy_with_logits(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The loss of each row of probabilities `labels`, and its gradient, `softmax(logits) - labels`.

    As in MindSpore, that is the gradient even of rows that don't sum to 1, and the labels get none.
    """
    _require_same_shape(logits, labels)
    labels = labels.astype(logits.dtype)
    loss = -sum(labels * where(labels != 0, log_softmax(logits), 0), -1)
    return with_own_gradient((logits, labels), loss, _by_logits), softmax(logits) - labels


def class_numbers(logits: Tensor, labels: Tensor) -> Tensor:
    """Sparse labels as integers. Scripts also give them as a column, or as floats; a fraction is no class, -1."""
    if labels.shape == (*logits.shape[:-1], 1):
        labels = labels.reshape(logits.shape[:-1])
    if labels.dtype in float_type and labels.shape != logits.shape:
        return where(labels == floor(labels), labels, -1).astype(int64)
    return labels


@op
def sparse_softmax_cross_entropy_with_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean loss of logits `[batch, classes]` and the classes' numbers, `[batch]` or `[batch, 1]`."""
    return cross_entropy(logits, class_numbers(logits, labels))


def _log_total_gradient(
    arguments: Sequence[Value], results: Sequence[Value], cotangents: Sequence[Value]
) -> Cotangents:
    """The softmax, computed afresh from the logits. What it shared with the forward pass would be kept in float32."""
    (x, greatest), (log_total,), (d_out,) = arguments, results, cotangents
    return [d_out * elementwise.exp(-log_total - (greatest - x)), None]


def weighted_nll(
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float = 0.0,
    from_logits: bool = False,
    axis: int = 1,
) -> tuple[Tensor, Tensor]:
    """The loss of each label, and the total weight of those that count. `axis` is that of the classes.

    The softmax of logits is spelled in plain reductions, so that ranks can share out a large vocabulary.
    """
    x = widened(scores)
    axis = min(axis, x.ndim - 1)
    if target.dtype in float_type:
        raise TypeError(f"labels that name classes should be integers, but these are {target.dtype}")
    if target.shape != x.shape[:axis] + x.shape[axis + 1 :]:
        raise ShapeError(f"logits of shape {x.shape} don't fit labels of shape {target.shape}")
    counts = target != ignore_index
    labels = checked(where(counts, target, 0), range(x.shape[axis]))
    greatest: Tensor | float = 0.0
    log_total: Tensor | float = 0.0
    if from_logits:
        greatest = lift(StopGradient(), lift(reduce, "max", x, [axis]))
        log_total = log(sum(exp(x - greatest), axis, True))
        log_total = lift(OwnGradient(2, _log_total_gradient), x, greatest, log_total)
    # A mask and a sum rather than a gather, since these fuse with the softmax and its gradient.
    picked = sum(where(one_hot(labels, x.shape[axis], True, False, axis=axis), x, 0), axis, True)
    losses, shares = (log_total - (picked - greatest)).reshape(labels.shape), counts.astype(x.dtype)
    by_class: Tensor | float = 1.0
    if weight is not None:
        by_class = per_channel("weight", weight.astype(x.dtype), x, axis)
        by_label = gather(weight.astype(x.dtype), labels, 0)
        losses, shares = losses * by_label, shares * by_label
    if fraction("label_smoothing", smoothing):
        losses = (1 - smoothing) * losses + smoothing * mean((log_total + greatest - x) * by_class, axis)
    return where(counts, losses, 0), sum(shares)


def _over_labels(losses: Tensor, total_weight: Tensor, reduction: str) -> Tensor:
    return sum(losses) / total_weight if reduction == "mean" else reduced(losses, reduction)


@op
def nll_loss(
    inputs: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy` of log-probabilities and integer labels."""
    losses = weighted_nll(inputs, target, weight, ignore_index, label_smoothing)
    return _over_labels(*losses, reduction).astype(inputs.dtype)


@op
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Of logits `[batch, classes, ...]`, and labels `[batch, ...]` or probabilities shaped like the logits.

    `weight` has one for each class. With labels, the mean is over the weights of those that count.
    """
    axis = min(1, input.ndim - 1)
    (x,) = promote(input, floating=True)
    if target.shape != x.shape or target.dtype not in float_type:
        losses = weighted_nll(x, target, weight, ignore_index, label_smoothing, from_logits=True)
        return _over_labels(*losses, reduction).astype(x.dtype)
    x = log_softmax(x, axis)
    target = target * (1 - fraction("label_smoothing", label_smoothing)) + label_smoothing / x.shape[axis]
    x = x if weight is None else x * per_channel("weight", weight.astype(x.dtype), x, axis)
    return reduced(-sum(x * target.astype(x.dtype), axis), reduction)
