"""Losses, as Cells."""

from ... import ops
from ...common.tensor import Tensor
from ..cell import Cell

__all__ = ["CrossEntropyLoss", "LossBase", "MSELoss"]


class LossBase(Cell):
    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction


class MSELoss(LossBase):
    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ops.mse_loss(logits, labels, self.reduction)


class CrossEntropyLoss(LossBase):
    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ops.cross_entropy(logits, labels, reduction=self.reduction)
