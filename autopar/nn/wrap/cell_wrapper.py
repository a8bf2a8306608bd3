"""A network with its loss, and with its optimizer."""

from collections.abc import Callable, Sequence
from typing import Any

from ... import context
from ...common.tensor import Tensor
from ...engine.capture.state import depend_on
from ...engine.capture.trees import map_leaves
from ...ops.gradients import linearize
from ..cell import Cell
from ..optim import Optimizer
from .grad_reducer import DistributedGradReducer

__all__ = ["TrainOneStepCell", "WithLossCell"]


class WithLossCell(Cell):
    """`loss_fn(backbone(data), label)`."""

    def __init__(self, backbone: Cell, loss_fn: Callable[..., Tensor]) -> None:
        super().__init__(auto_prefix=False)
        self._backbone, self._loss_fn = backbone, loss_fn

    @property
    def backbone_network(self) -> Cell:
        return self._backbone

    def construct(self, data: Any, label: Any) -> Tensor:
        return self._loss_fn(self._backbone(data), label)


class TrainOneStepCell(Cell):
    """A step of training: it gives the network's loss, and updates the weights by `sens` times its gradient."""

    def __init__(self, network: Cell, optimizer: Optimizer, sens: float = 1.0) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.optimizer, self.sens = network, optimizer, sens
        self.weights = optimizer.parameters
        self._reducer = DistributedGradReducer(self.weights)

    def grad_reducer(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """The gradients over all ranks' batches. Only in `data_parallel` are they not that already."""
        depend_on(context, context._ranks_are_replicas)
        return self._reducer(gradients) if context._ranks_are_replicas() else gradients

    def construct(self, *inputs: Any) -> Any:
        loss, pullback = linearize(lambda: self.network(*inputs), (), self.weights)
        _, gradients = pullback(map_leaves(lambda _: self.sens, loss))
        self.optimizer(self.grad_reducer(gradients))
        return loss
