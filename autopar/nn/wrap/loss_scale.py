"""Training with a scaled loss, which keeps small gradients from vanishing in half precision."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ... import ops
from ...common.dtype import float32, int32
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ...engine.capture.trees import leaves
from ...ops._settings import at_least
from ...ops.function._operands import widened
from .._bounds import number
from ..cell import Cell
from ..optim import Optimizer
from ..optim._state import in_master_precision
from .cell_wrapper import TrainOneStepCell

__all__ = ["DynamicLossScaleUpdateCell", "FixedLossScaleUpdateCell", "TrainOneStepWithLossScaleCell"]


def all_finite(inputs: Any) -> Tensor:
    """Whether no element of the tensors is infinite or NaN."""
    finite = [ops.isfinite(tensor).all() for tensor in leaves(inputs)]
    return functools.reduce(ops.logical_and, finite or [Tensor(True)])


class FixedLossScaleUpdateCell(Cell):
    """Leaves the scale as it is."""

    def __init__(self, loss_scale_value: float) -> None:
        super().__init__()
        self.loss_scale_value = number("loss_scale_value", loss_scale_value, above=0)

    def get_loss_scale(self) -> float:
        """The scale to start with."""
        return self.loss_scale_value

    def construct(self, loss_scale: Parameter, overflow: Tensor) -> Tensor:
        return overflow


class DynamicLossScaleUpdateCell(FixedLossScaleUpdateCell):
    """Divides the scale by `scale_factor`, down to 1, at an overflow, and multiplies it after `scale_window`
    steps without one."""

    def __init__(self, loss_scale_value: float, scale_factor: float, scale_window: int) -> None:
        super().__init__(loss_scale_value)
        self.scale_factor = number("scale_factor", scale_factor, above=0)
        self.scale_window = at_least("scale_window", scale_window)
        self.cur_iter = Parameter(Tensor(1, int32), "current_iterator_step", requires_grad=False)
        self.last_overflow_iter = Parameter(
            Tensor(0, int32), "last_overflow_iterator_step", requires_grad=False
        )

    def construct(self, loss_scale: Parameter, overflow: Tensor) -> Tensor:
        is_due = self.cur_iter - self.last_overflow_iter >= self.scale_window
        raised = loss_scale * self.scale_factor
        # An infinite scale could never be divided down again.
        calm = ops.where(is_due & ops.isfinite(raised), raised, loss_scale)
        ops.assign(loss_scale, ops.where(overflow, ops.maximum(loss_scale / self.scale_factor, 1), calm))
        ops.assign(
            self.last_overflow_iter, ops.where(overflow | is_due, self.cur_iter, self.last_overflow_iter)
        )
        ops.assign_add(self.cur_iter, 1)
        return overflow


class TrainOneStepWithLossScaleCell(TrainOneStepCell):
    """Gives `(loss, overflow, scale)`. If any gradient isn't finite, the weights and the optimizer stay as
    they were, on every rank.

    `scale_sense` is the scale, as a Tensor, or a Cell that updates it.
    """

    def __init__(self, network: Cell, optimizer: Optimizer, scale_sense: Any) -> None:
        super().__init__(network, optimizer)
        self.loss_scaling_manager = scale_sense if isinstance(scale_sense, Cell) else None
        if self.loss_scaling_manager is not None:
            scale_sense = Tensor(scale_sense.get_loss_scale(), float32)
        elif not isinstance(scale_sense, Tensor):
            raise TypeError(f"'scale_sense' should be a Cell or a Tensor, but got {scale_sense!r}")
        if scale_sense.shape not in ((), (1,)):
            raise ValueError(f"'scale_sense' should have shape () or (1,), but has shape {scale_sense.shape}")
        self.scale_sense = Parameter(scale_sense, "scale_sense", requires_grad=False)
        self.hyper_map = ops.HyperMap()

    def set_sense_scale(self, sens: Tensor) -> None:
        if not isinstance(sens, Tensor):
            raise TypeError(f"For 'set_sense_scale', 'sens' should be a Tensor, but got {sens!r}")
        self.scale_sense.set_data(sens)

    def start_overflow_check(self, pre_cond: Any, compute_input: Any) -> tuple[bool, Any]:
        """A status to hand to `get_overflow_status`, and `compute_input`. A CPU has no flag to clear."""
        return False, compute_input

    def get_overflow_status(self, status: Any, compute_output: Any) -> Tensor:
        """Whether any element of the tensors is infinite or NaN."""
        return ops.logical_not(all_finite(compute_output))

    def process_loss_scale(self, overflow: Tensor) -> Tensor:
        """Update the scale, and say whether to skip this step."""
        manager = self.loss_scaling_manager
        return overflow if manager is None else manager(self.scale_sense, overflow)

    def construct(self, *inputs: Any) -> Any:
        scale = self.scale_sense.reshape(())
        loss, gradients = self._loss_and_gradients(inputs, scale)
        gradients = self.grad_reducer(tuple(widened(gradient) / scale for gradient in gradients))
        used = [each for each, weight in zip(gradients, self.weights, strict=True) if weight.requires_grad]
        overflow = self.get_overflow_status(None, used)
        skips = self.process_loss_scale(overflow)
        with (
            in_master_precision(getattr(self.optimizer, "master_weights", ())),
            _undone_if(skips, self.optimizer),
        ):
            self._update(gradients)
        return loss, overflow, self.scale_sense.value()


_TrainPipelineWithLossScaleCell = TrainOneStepWithLossScaleCell


@contextmanager
def _undone_if(condition: Tensor, optimizer: Optimizer) -> Iterator[None]:
    """Takes back what is written to the optimizer's Parameters. Unlike a branch, it fuses with the writes."""
    attributes = [vars(part) for _, part in optimizer.cells_and_names()]
    frozen = {weight for weight in optimizer.parameters if not weight.requires_grad}
    before = {
        parameter: parameter.value()
        for parameter in leaves(attributes, Parameter)
        if frozen.isdisjoint([parameter, parameter._kept_for])
    }
    yield
    for parameter, value in before.items():
        ops.assign(parameter, ops.where(condition, value, parameter))
