"""Losses."""

from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from .._base import op
from .activation import log_softmax
from .elementwise import cast, square, where
from .indexing import checked, one_hot
from .reduction import mean, sum

__all__ = ["cross_entropy", "mse_loss"]


def reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"'reduction' should be 'mean', 'sum' or 'none', but got {reduction!r}")
    return losses if reduction == "none" else mean(losses) if reduction == "mean" else sum(losses)


@op
def mse_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return reduced(square(input - target), reduction)


@op
def cross_entropy(
    input: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Of logits `[batch, classes, ...]` and labels `[batch, ...]`. The mean is over the labels that count."""
    if target.shape != input.shape[:1] + input.shape[2:]:
        raise ShapeError(f"logits of shape {input.shape} don't fit labels of shape {target.shape}")
    counts = target != ignore_index
    labels = checked(where(counts, target, 0), range(input.shape[1]))
    chosen = one_hot(labels, input.shape[1], True, False, axis=1)
    losses = where(counts, -sum(where(chosen, log_softmax(input, 1), 0), 1), 0)
    return sum(losses) / sum(cast(counts, input.dtype)) if reduction == "mean" else reduced(losses, reduction)
