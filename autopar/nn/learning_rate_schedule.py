"""Learning rates as Cells of the step, which counts from 0. They run inside the training graph."""

import math

from .. import ops
from ..common.dtype import float32
from ..common.tensor import Tensor
from ..ops._settings import at_least, typed
from ._bounds import number
from .cell import Cell

__all__ = [
    "CosineDecayLR",
    "ExponentialDecayLR",
    "InverseDecayLR",
    "LearningRateSchedule",
    "NaturalExpDecayLR",
    "PolynomialDecayLR",
    "WarmUpLR",
]


class LearningRateSchedule(Cell):
    """A subclass defines `construct(global_step)`."""

    def _rate(self, step: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define construct(global_step)")

    def construct(self, global_step: Tensor) -> Tensor:
        return self._rate(Tensor(global_step, float32))


class _Decay(LearningRateSchedule):
    def __init__(
        self, learning_rate: float, decay_rate: float, decay_steps: int, is_stair: bool = False
    ) -> None:
        super().__init__()
        self.learning_rate = number("learning_rate", learning_rate, above=0)
        self.decay_rate = number("decay_rate", decay_rate, above=0)
        self.decay_steps, self.is_stair = (
            at_least("decay_steps", decay_steps),
            typed("is_stair", is_stair, bool),
        )

    def _periods(self, step: Tensor) -> Tensor:
        return step // self.decay_steps if self.is_stair else step / self.decay_steps


class ExponentialDecayLR(_Decay):
    """`learning_rate * decay_rate ** (step / decay_steps)`. `is_stair` rounds the quotient down."""

    def _rate(self, step: Tensor) -> Tensor:
        return self.learning_rate * self.decay_rate ** self._periods(step)


class NaturalExpDecayLR(_Decay):
    """`learning_rate * exp(-decay_rate * step)`. `is_stair` holds it for `decay_steps` at a time."""

    def _rate(self, step: Tensor) -> Tensor:
        return self.learning_rate * ops.exp(-self.decay_rate * self.decay_steps * self._periods(step))


class InverseDecayLR(_Decay):
    """`learning_rate / (1 + decay_rate * step / decay_steps)`. `is_stair` rounds the quotient down."""

    def _rate(self, step: Tensor) -> Tensor:
        return self.learning_rate / (1 + self.decay_rate * self._periods(step))


class CosineDecayLR(LearningRateSchedule):
    """Half a cosine from `max_lr` down to `min_lr`, where it stays."""

    def __init__(self, min_lr: float, max_lr: float, decay_steps: int) -> None:
        super().__init__()
        self.min_lr = number("min_lr", min_lr, at_least=0)
        self.max_lr = number("max_lr", max_lr, above=min_lr)
        self.decay_steps = at_least("decay_steps", decay_steps)

    def _rate(self, step: Tensor) -> Tensor:
        angle = ops.minimum(step / self.decay_steps, 1) * math.pi
        return self.min_lr + (self.max_lr - self.min_lr) / 2 * (1 + ops.cos(angle))


class PolynomialDecayLR(LearningRateSchedule):
    """Falls to `end_learning_rate` as `(1 - step / decay_steps) ** power`.

    With `update_decay_steps`, each time that it gets there the span grows by `decay_steps`.
    """

    def __init__(
        self,
        learning_rate: float,
        end_learning_rate: float,
        decay_steps: int,
        power: float,
        update_decay_steps: bool = False,
    ) -> None:
        super().__init__()
        self.learning_rate = number("learning_rate", learning_rate, above=0)
        self.end_learning_rate = number("end_learning_rate", end_learning_rate, at_least=0)
        self.decay_steps, self.power = at_least("decay_steps", decay_steps), number("power", power, above=0)
        self.update_decay_steps = typed("update_decay_steps", update_decay_steps, bool)

    def _rate(self, step: Tensor) -> Tensor:
        spans = ops.maximum(-(-step // self.decay_steps), 1) if self.update_decay_steps else 1
        left = ops.maximum(1 - step / (spans * self.decay_steps), 0)
        return (self.learning_rate - self.end_learning_rate) * left**self.power + self.end_learning_rate


class WarmUpLR(LearningRateSchedule):
    """A line from 0 up to `learning_rate`, where it stays."""

    def __init__(self, learning_rate: float, warmup_steps: int) -> None:
        super().__init__()
        self.learning_rate = number("learning_rate", learning_rate, at_least=0)
        self.warmup_steps = at_least("warmup_steps", warmup_steps)

    def _rate(self, step: Tensor) -> Tensor:
        return self.learning_rate * ops.minimum(step / self.warmup_steps, 1)
