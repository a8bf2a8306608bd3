"""Setting the learning rate from a callback."""

from collections.abc import Callable
from typing import Any

from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ._base import Callback, RunContext


def fixed_rate(run: Any, callback: Callback) -> Parameter:
    """The one learning rate of the Model's optimizer."""
    if run.optimizer is None or run.optimizer.dynamic_lr or run.optimizer.is_group_lr:
        raise ValueError(
            f"{type(callback).__name__} needs a Model whose optimizer was given one number as its learning rate"
        )
    return run.optimizer.learning_rate


class LearningRateScheduler(Callback):
    """Sets the learning rate to `learning_rate_function(rate, step)` after each step."""

    def __init__(self, learning_rate_function: Callable[[float, int], float]) -> None:
        self.learning_rate_function = learning_rate_function

    def step_end(self, run_context: RunContext) -> None:
        rate = fixed_rate(run := run_context.original_args(), self)
        if (new := self.learning_rate_function(rate.item(), run.cur_step_num)) != rate.item():
            rate.set_data(Tensor(new, rate.dtype))
