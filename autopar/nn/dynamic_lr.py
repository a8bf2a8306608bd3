"""Learning rates as lists, one for each step. Each is the schedule of its name, counted in whole epochs."""

from collections.abc import Sequence

import numpy as np

from ..common.tensor import Tensor
from ..ops._settings import at_least
from . import learning_rate_schedule as schedules
from ._bounds import number

__all__ = [
    "cosine_decay_lr",
    "exponential_decay_lr",
    "inverse_decay_lr",
    "natural_exp_decay_lr",
    "piecewise_constant_lr",
    "polynomial_decay_lr",
    "warmup_lr",
]


def piecewise_constant_lr(milestone: Sequence[int], learning_rates: Sequence[float]) -> list[float]:
    """Each rate, until the step that is its milestone."""
    if len(milestone) != len(learning_rates):
        raise ValueError(f"there are {len(milestone)} milestones, but {len(learning_rates)} learning rates")
    rates: list[float] = []
    for end, rate in zip(milestone, learning_rates, strict=True):
        rates += [number("learning_rates", rate)] * (at_least("milestone", end, len(rates)) - len(rates))
    return rates


def _by_epoch(schedule: schedules.LearningRateSchedule, total_step: int, step_per_epoch: int) -> list[float]:
    epochs = np.arange(at_least("total_step", total_step)) // at_least("step_per_epoch", step_per_epoch)
    return schedule._rate(Tensor(epochs.astype(np.float64))).tolist()


def exponential_decay_lr(
    learning_rate: float,
    decay_rate: float,
    total_step: int,
    step_per_epoch: int,
    decay_epoch: int,
    is_stair: bool = False,
) -> list[float]:
    schedule = schedules.ExponentialDecayLR(learning_rate, decay_rate, decay_epoch, is_stair)
    return _by_epoch(schedule, total_step, step_per_epoch)


def natural_exp_decay_lr(
    learning_rate: float,
    decay_rate: float,
    total_step: int,
    step_per_epoch: int,
    decay_epoch: int,
    is_stair: bool = False,
) -> list[float]:
    schedule = schedules.NaturalExpDecayLR(learning_rate, decay_rate, decay_epoch, is_stair)
    return _by_epoch(schedule, total_step, step_per_epoch)


def inverse_decay_lr(
    learning_rate: float,
    decay_rate: float,
    total_step: int,
    step_per_epoch: int,
    decay_epoch: int,
    is_stair: bool = False,
) -> list[float]:
    schedule = schedules.InverseDecayLR(learning_rate, decay_rate, decay_epoch, is_stair)
    return _by_epoch(schedule, total_step, step_per_epoch)


def cosine_decay_lr(
    min_lr: float, max_lr: float, total_step: int, step_per_epoch: int, decay_epoch: int
) -> list[float]:
    return _by_epoch(schedules.CosineDecayLR(min_lr, max_lr, decay_epoch), total_step, step_per_epoch)


def polynomial_decay_lr(
    learning_rate: float,
    end_learning_rate: float,
    total_step: int,
    step_per_epoch: int,
    decay_epoch: int,
    power: float,
    update_decay_epoch: bool = False,
) -> list[float]:
    schedule = schedules.PolynomialDecayLR(
        learning_rate, end_learning_rate, decay_epoch, power, update_decay_epoch
    )
    return _by_epoch(schedule, total_step, step_per_epoch)


def warmup_lr(learning_rate: float, total_step: int, step_per_epoch: int, warmup_epoch: int) -> list[float]:
    return _by_epoch(schedules.WarmUpLR(learning_rate, warmup_epoch), total_step, step_per_epoch)
