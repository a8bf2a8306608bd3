"""The training step: AdamW with its schedule, clipping, and loss scaling for float16."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ... import nn, ops
from ...common.dtype import float32
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ..config import Train


class WarmUpAndDecay(nn.Cell):
    """A learning-rate schedule: linear warm-up to the peak, then decay towards `train.min_learning_rate`."""

    def __init__(self, train: Train) -> None:
        super().__init__()
        self.peak, self.steps, self.decay = train.learning_rate, train.steps, train.decay
        self.floor = train.min_learning_rate / self.peak if self.peak else 0.0
        self.peak_step = max(1, train.warmup_steps or round(train.warmup * train.steps))

    def construct(self, steps_taken: Tensor) -> Tensor:
        taken = steps_taken.astype(float32)
        left = ops.minimum((self.steps - taken) / max(1, self.steps - self.peak_step + 1), 1.0)
        falling: dict[str, Any] = {
            "linear": left,
            "cosine": ops.square(ops.sin(left * (math.pi / 2))),
            "none": 1.0,
        }
        decayed = self.floor + (1 - self.floor) * falling[self.decay]
        return self.peak * ops.minimum((taken + 1) / self.peak_step, decayed)


def adamw(weights: Sequence[Parameter], train: Train) -> nn.AdamW:
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": train.weight_decay},
        {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
    ]
    return nn.AdamW(groups, WarmUpAndDecay(train), train.beta1, train.beta2)


class ClippedStep(nn.TrainOneStepCell):
    """A step whose gradients have a joint norm of at most `clip_norm`, if that isn't 0.

    It gives the objective's dict, with "learning_rate" and, if it clips, the "gradient_norm" before that. Without
    the norm, a back end can apply each gradient as it is computed, and never store it.
    """

    clip_norm = 0.0

    def _loss_and_gradients(self, inputs: Sequence[Any], sens: Any) -> tuple[Any, Sequence[Tensor]]:
        results, gradients = super()._loss_and_gradients(inputs, sens)
        results = results | {"learning_rate": self.optimizer.get_lr()}
        if not self.clip_norm:
            return results, gradients
        gradients = [gradient.astype(float32) for gradient in gradients]
        norm = ops.sqrt(sum(ops.square(gradient).sum() for gradient in gradients)) / sens
        scale = self.clip_norm / ops.maximum(norm, self.clip_norm)
        return results | {"gradient_norm": norm}, [gradient * scale for gradient in gradients]

    @contextmanager
    def without_skips(self) -> Iterator[None]:
        """Inside the block a step makes its update, so that there is one to verify."""
        yield


class ScaledStep(nn.TrainOneStepWithLossScaleCell, ClippedStep):
    """The step for float16, with dynamic loss scaling. Its dict also has "skipped" and the next "loss_scale"."""

    def __init__(self, loss: nn.Cell, optimizer: nn.Optimizer) -> None:
        super().__init__(loss, optimizer, nn.DynamicLossScaleUpdateCell(2**16, 2, 2000))  # as PyTorch's

    def construct(self, *inputs: Any) -> dict[str, Tensor]:
        results, overflow, scale = super().construct(*inputs)
        return results | {"skipped": overflow, "loss_scale": scale}

    @contextmanager
    def without_skips(self) -> Iterator[None]:
        scale = float(self.scale_sense)
        self.scale_sense.set_data(min(scale, 2.0**8))
        yield
        self.scale_sense.set_data(scale)
