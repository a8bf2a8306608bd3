"""The losses of `train.objective`. Each gives a dict of means over the batch, of which "loss" is minimized."""

import copy
from typing import Self

import numpy as np

from ... import nn, ops
from ...common.dtype import float32
from ...common.tensor import Tensor
from ...models import Llama
from ...ops.function.loss import weighted_nll
from ..data.batches import IGNORED


def _cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each label's loss, and the number of labels that count.

    For `ops.cross_entropy` the logits would be transposed, or flattened so that no plan could split their length.
    """
    return weighted_nll(logits, labels, None, IGNORED, from_logits=True, axis=2)


class Objective(nn.Cell):
    def __init__(self, model: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.model = model

    def count(self, labels: np.ndarray) -> int:
        """The number of terms in the means of a batch with these labels."""
        raise NotImplementedError


class NextTokenLoss(Objective):
    """Cross-entropy in nats, averaged over the labels that count."""

    def count(self, labels: np.ndarray) -> int:
        return int((labels != IGNORED).sum())

    def construct(self, ids: Tensor, labels: Tensor, segments: Tensor | None = None) -> dict[str, Tensor]:
        logits = self.model(ids) if segments is None else self.model(ids, segments=segments)
        losses, count = _cross_entropy(logits, labels)
        return {"loss": losses.sum() / count}


class BalancedLoss(NextTokenLoss):
    """Cross-entropy and, in training, `weight` times the experts' balancing loss over `groups` parts of the batch."""

    model: Llama

    def __init__(self, model: Llama, weight: float, groups: int) -> None:
        super().__init__(model)
        self.weight, self.groups = weight, groups

    def construct(self, ids: Tensor, labels: Tensor, segments: Tensor | None = None) -> dict[str, Tensor]:
        if not self.training:
            return super().construct(ids, labels, segments)
        positions = ops.arange(labels.shape[-1])
        # All after a row's last label is padding.
        is_text = positions <= ops.where(labels != IGNORED, positions, -1).amax(-1, keepdims=True)
        logits, load = self.model.logits_and_load(ids, segments=segments, mask=is_text)
        assert load is not None
        losses, count = _cross_entropy(logits, labels)
        loss, balance = losses.sum() / count, nn.balancing_loss(load, self.groups)
        return {
            "loss": loss + self.weight * balance if self.weight else loss,
            "balancing_loss": ops.stop_gradient(balance),
        }


class PreferenceLoss(Objective):
    """Direct preference optimization (Rafailov et al., 2023), averaged over the pairs that have labels.

    A batch is `[pairs, 2, length]`: the chosen answer, then the rejected one. An answer's reward is `beta` times the
    log of its likelihood over that under the reference, which is the model as it is when this Cell is made.
    """

    def __init__(self, model: nn.Cell, beta: float) -> None:
        super().__init__(model)
        self.beta, self.reference = beta, _frozen_copy(model, "reference.")

    def set_train(self, mode: bool = True) -> Self:
        """The reference never has dropout."""
        super().set_train(mode)
        self.reference.set_train(False)
        return self

    def count(self, labels: np.ndarray) -> int:
        return int((labels != IGNORED).any((1, 2)).sum())

    def construct(self, ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        rows, targets = ids.reshape(-1, ids.shape[-1]), labels.reshape(-1, ids.shape[-1])
        # Subtracted token by token, since the sums are large and their difference small.
        before, now = (_cross_entropy(model(rows), targets)[0] for model in (self.reference, self.model))
        rewards = self.beta * (before - now).sum(-1).reshape(-1, 2)
        margins = rewards[:, 0] - rewards[:, 1]
        counts = (labels != IGNORED).any((1, 2)).astype(float32)

        def mean(terms: Tensor) -> Tensor:
            return (terms * counts).sum() / counts.sum()

        return {
            "loss": mean(-ops.logsigmoid(margins)),
            "reward_margin": ops.stop_gradient(mean(margins)),
            "reward_accuracy": mean((margins > 0).astype(float32)),
        }


def _frozen_copy(model: nn.Cell, prefix: str) -> nn.Cell:
    """A copy that shares the model's frozen Parameters, and has its own of the others, named with the prefix."""
    twin = copy.deepcopy(model, {id(shared): shared for shared in model.untrainable_params()})
    for own in twin.trainable_params():
        own.name, own.requires_grad = prefix + own.name, False
    return twin
