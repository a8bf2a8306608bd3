"""Losses."""

from dataclasses import dataclass

from ....common.tensor import Tensor
from ... import function as F
from ..._base import Operand
from ..._classes import class_for
from ..._settings import Configured, choice
from ...function.loss import REDUCTIONS, class_numbers, weighted_nll
from ...gradients import stop_gradient

__all__ = [
    "BCEWithLogitsLoss",
    "BinaryCrossEntropy",
    "KLDivLoss",
    "L2Loss",
    "NLLLoss",
    "OneHot",
    "SigmoidCrossEntropyWithLogits",
    "SmoothL1Loss",
    "SoftmaxCrossEntropyWithLogits",
    "SparseSoftmaxCrossEntropyWithLogits",
]


@dataclass(eq=False)
class OneHot(Configured):
    axis: int = -1

    def compute(self, indices: Tensor, depth: int, on_value: Operand, off_value: Operand) -> Tensor:
        return F.one_hot(indices, depth, on_value, off_value, self.axis)


L2Loss = class_for("L2Loss", F.l2_loss)
SigmoidCrossEntropyWithLogits = class_for(
    "SigmoidCrossEntropyWithLogits", F.sigmoid_cross_entropy_with_logits
)
SoftmaxCrossEntropyWithLogits = class_for(
    "SoftmaxCrossEntropyWithLogits", F.softmax_cross_entropy_with_logits
)


@dataclass(eq=False)
class SparseSoftmaxCrossEntropyWithLogits(Configured):
    """The mean loss, or with `is_grad` its gradient by the logits."""

    is_grad: bool = False

    def compute(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss = F.sparse_softmax_cross_entropy_with_logits(logits, labels)
        if not self.is_grad:
            return loss
        wanted = F.one_hot(class_numbers(logits, labels), logits.shape[1])
        return (F.softmax(logits) - wanted.astype(logits.dtype)) / len(logits)


@dataclass(eq=False)
class SmoothL1Loss(Configured):
    beta: float = 1.0
    reduction: str = "none"

    def check(self) -> None:
        self.reduction = choice("reduction", self.reduction, REDUCTIONS)
        if self.beta <= 0:
            raise ValueError(f"'beta' should be positive, but got {self.beta}")

    def compute(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.smooth_l1_loss(logits, labels, self.beta, self.reduction)


@dataclass(eq=False)
class _Reducing(Configured):
    reduction: str = "mean"

    def check(self) -> None:
        self.reduction = choice("reduction", self.reduction, REDUCTIONS)


class BinaryCrossEntropy(_Reducing):
    def compute(self, logits: Tensor, labels: Tensor, weight: Tensor | None = None) -> Tensor:
        return F.binary_cross_entropy(logits, labels, weight, self.reduction)


class BCEWithLogitsLoss(_Reducing):
    def compute(
        self, logits: Tensor, label: Tensor, weight: Tensor | None = None, pos_weight: Tensor | None = None
    ) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, label, weight, pos_weight, self.reduction)


class KLDivLoss(_Reducing):
    def check(self) -> None:
        self.reduction = choice("reduction", self.reduction, (*REDUCTIONS, "batchmean"))

    def compute(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.kl_div(logits, labels, self.reduction)


@dataclass(eq=False)
class NLLLoss(_Reducing):
    """Gives the loss, and the total weight of the labels."""

    ignore_index: int = -100

    def compute(self, logits: Tensor, labels: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        _, total = weighted_nll(logits, labels, weight, self.ignore_index)
        loss = F.nll_loss(logits, labels, weight, self.ignore_index, self.reduction)
        return loss, stop_gradient(total).astype(weight.dtype)
