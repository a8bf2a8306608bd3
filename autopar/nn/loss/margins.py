"""Losses of margins and distances, whose labels are mostly 1 or -1."""

from ... import ops
from ...common.tensor import Tensor
from ...ops._settings import typed
from ...ops.function._operands import widened
from .loss import LossBase

__all__ = [
    "CosineEmbeddingLoss",
    "HingeEmbeddingLoss",
    "MarginRankingLoss",
    "MultiLabelSoftMarginLoss",
    "SoftMarginLoss",
    "TripletMarginLoss",
]


class SoftMarginLoss(LossBase):
    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.get_loss(-ops.logsigmoid(widened(logits) * labels)).astype(logits.dtype)


class MultiLabelSoftMarginLoss(LossBase):
    """Binary cross entropy of logits, averaged over the classes. Its labels are 0 or 1."""

    def __init__(self, weight: Tensor | None = None, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.weight = weight

    def construct(self, x: Tensor, target: Tensor) -> Tensor:
        losses = ops.sigmoid_cross_entropy_with_logits(widened(x), target.astype(widened(x).dtype))
        losses = losses if self.weight is None else losses * self.weight
        return self.get_loss(losses.mean(-1)).astype(x.dtype)


class _MarginLoss(LossBase):
    def __init__(self, margin: float = 0.0, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.margin = typed("margin", margin, float)


class MarginRankingLoss(_MarginLoss):
    """Where the label is 1, `input1` should exceed `input2` by `margin`; where it is -1, the reverse."""

    def construct(self, input1: Tensor, input2: Tensor, target: Tensor) -> Tensor:
        return self.get_loss(ops.relu(self.margin - target * (widened(input1) - input2))).astype(input1.dtype)


class HingeEmbeddingLoss(_MarginLoss):
    """Of distances, which should be 0 where the label is 1, and at least `margin` where it is -1."""

    def __init__(self, margin: float = 1.0, reduction: str = "mean") -> None:
        super().__init__(margin, reduction)

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.get_loss(_by_label(labels, logits, ops.relu(self.margin - logits)))


class CosineEmbeddingLoss(_MarginLoss):
    """Two rows should be parallel where the label is 1, and have a cosine of at most `margin` where it is -1."""

    def construct(self, logits_x1: Tensor, logits_x2: Tensor, labels: Tensor) -> Tensor:
        a, b = (ops.l2_normalize(widened(x), -1, 1e-12) for x in (logits_x1, logits_x2))
        cosine = (a * b).sum(-1)
        losses = _by_label(labels, 1 - cosine, ops.relu(cosine - self.margin))
        return self.get_loss(losses).astype(logits_x1.dtype)


def _by_label(labels: Tensor, similar: Tensor, different: Tensor) -> Tensor:
    return ops.where(labels == 1, similar, ops.where(labels == -1, different, 0))


class TripletMarginLoss(_MarginLoss):
    """A row of `x` should be nearer to `positive` than to `negative` by `margin`, in the `p`-norm.

    With `swap`, the distance from `positive` to `negative` counts if it is the shorter.
    """

    def __init__(
        self, p: int = 2, swap: bool = False, eps: float = 1e-6, reduction: str = "mean", margin: float = 1.0
    ) -> None:
        super().__init__(margin, reduction)
        self.p, self.swap, self.eps = p, typed("swap", swap, bool), typed("eps", eps, float)

    def _distance(self, a: Tensor, b: Tensor) -> Tensor:
        return ops.norm(widened(a) - b + self.eps, self.p, -1)

    def construct(self, x: Tensor, positive: Tensor, negative: Tensor, margin: float | None = None) -> Tensor:
        far = self._distance(x, negative)
        far = ops.minimum(far, self._distance(positive, negative)) if self.swap else far
        excess = self._distance(x, positive) - far + (self.margin if margin is None else margin)
        return self.get_loss(ops.relu(excess)).astype(x.dtype)
