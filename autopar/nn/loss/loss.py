"""Losses, as Cells."""

from typing import Any

from ... import ops
from ...common.dtype import float32, float_type
from ...common.tensor import Tensor
from ...ops._base import call_as
from ...ops._settings import choice, fraction, typed
from ...ops.function._operands import widened
from ...ops.function.indexing import checked
from ...ops.function.loss import REDUCTIONS, class_numbers, in_float32
from ..cell import Cell

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "LossBase",
    "MAELoss",
    "MSELoss",
    "NLLLoss",
    "RMSELoss",
    "SmoothL1Loss",
    "SoftmaxCrossEntropyWithLogits",
]


class LossBase(Cell):
    """To write a loss, define `construct(logits, labels)` and end it with `self.get_loss(losses)`."""

    def __init__(self, reduction: str | None = "mean") -> None:
        super().__init__()
        if reduction not in (*REDUCTIONS, None):
            raise ValueError(
                f"For '{type(self).__name__}', 'reduction' should be one of {REDUCTIONS}, but got {reduction!r}"
            )
        self.reduction = reduction or "none"
        self.reduce, self.average = self.reduction != "none", self.reduction != "sum"
        self.reduce_mean, self.reduce_sum = ops.ReduceMean(), ops.ReduceSum()
        self.mul, self.cast = ops.Mul(), ops.Cast()

    def get_axis(self, x: Tensor) -> tuple[int, ...]:
        return tuple(range(x.ndim))

    def get_loss(self, x: Tensor, weights: Any = 1.0) -> Tensor:
        """The losses `x`, weighted and reduced."""
        y = widened(x) if x.dtype in float_type else x.astype(float32)
        y = y if isinstance(weights, float) and weights == 1 else y * weights
        if self.reduce:
            y = (self.reduce_mean if self.average else self.reduce_sum)(y, self.get_axis(y))
        return y.astype(x.dtype) if x.dtype in float_type else y


_Loss = LossBase


class MSELoss(LossBase):
    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return in_float32(lambda x, y: self.get_loss(ops.mse_loss(x, y, "none")), logits, labels)


class RMSELoss(LossBase):
    def __init__(self) -> None:
        super().__init__()

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        def loss(x: Tensor, y: Tensor) -> Tensor:
            mean = ops.mse_loss(x, y)
            is_exact = mean == 0  # where the root has no derivative
            return ops.where(is_exact, 0, ops.sqrt(ops.where(is_exact, 1, mean)))

        return in_float32(loss, logits, labels)


class L1Loss(LossBase):
    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return in_float32(lambda x, y: self.get_loss(ops.l1_loss(x, y, "none")), logits, labels)


class MAELoss(L1Loss):
    pass


class SmoothL1Loss(LossBase):
    def __init__(self, beta: float = 1.0, reduction: str = "none") -> None:
        super().__init__(reduction)
        self.beta, self.smooth_l1_loss = beta, ops.SmoothL1Loss(beta)

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return in_float32(lambda x, y: self.get_loss(self.smooth_l1_loss(x, y)), logits, labels)


class HuberLoss(LossBase):
    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction)
        self.delta = typed("delta", delta, float)

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return in_float32(
            lambda x, y: self.get_loss(ops.huber_loss(x, y, "none", self.delta)), logits, labels
        )


class KLDivLoss(LossBase):
    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = choice("reduction", reduction, (*REDUCTIONS, "batchmean"))

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ops.kl_div(logits, labels, self.reduction)


class BCELoss(LossBase):
    """Binary cross entropy of probabilities."""

    def __init__(self, weight: Tensor | None = None, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.weight = weight
        self.binary_cross_entropy = ops.BinaryCrossEntropy(self.reduction)

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.binary_cross_entropy(logits, labels, self.weight)


class BCEWithLogitsLoss(LossBase):
    def __init__(
        self, reduction: str = "mean", weight: Tensor | None = None, pos_weight: Tensor | None = None
    ) -> None:
        super().__init__(reduction)
        self.weight, self.pos_weight = weight, pos_weight
        self.bce_with_logits_loss = ops.BCEWithLogitsLoss(self.reduction)

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.bce_with_logits_loss(logits, labels, self.weight, self.pos_weight)


class SoftmaxCrossEntropyWithLogits(LossBase):
    """The labels are one-hot, or with `sparse` the classes' numbers. It reduces nothing by default.

    The classes are along the last axis.
    """

    def __init__(self, sparse: bool = False, reduction: str = "none") -> None:
        super().__init__(reduction)
        self.sparse = typed("sparse", sparse, bool)
        self.softmax_cross_entropy, self.one_hot = ops.SoftmaxCrossEntropyWithLogits(), ops.OneHot()
        self.sparse_softmax_cross_entropy = ops.SparseSoftmaxCrossEntropyWithLogits()

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.sparse:
            classes = logits.shape[-1]
            labels = call_as(type(self).__name__, checked, class_numbers(logits, labels), range(classes))
            if self.reduction == "mean" and logits.ndim == 2:
                return self.sparse_softmax_cross_entropy(logits, labels)
            labels = self.one_hot(labels, classes, Tensor(1, logits.dtype), Tensor(0, logits.dtype))
        return self.get_loss(self.softmax_cross_entropy(logits, labels)[0])


class NLLLoss(LossBase):
    def __init__(
        self, weight: Tensor | None = None, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        self.weight, self.ignore_index = weight, typed("ignore_index", ignore_index, int)

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ops.nll_loss(logits, labels, self.weight, self.ignore_index, self.reduction)


class CrossEntropyLoss(NLLLoss):
    """`ops.cross_entropy`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, ignore_index, reduction)
        self.label_smoothing = fraction("label_smoothing", label_smoothing)

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ops.cross_entropy(
            logits, labels, self.weight, self.ignore_index, self.reduction, self.label_smoothing
        )
