"""A network with its loss, its gradients or its optimizer."""

from collections.abc import Callable, Sequence
from typing import Any

from ... import context
from ...common.parameter import Parameter, ParameterTuple
from ...common.tensor import Tensor
from ...engine.capture.convert import convert
from ...engine.capture.trees import map_leaves
from ...ops._settings import typed
from ...ops.function._operands import widened
from ...ops.gradients import GradOperation, linearize
from ..cell import Cell
from ..legacy import VirtualDatasetCellTriple, _VirtualDatasetCell  # noqa: F401
from ..optim import Optimizer
from .grad_reducer import DistributedGradReducer
from .micro_batches import GradAccumulationCell, MicroBatchInterleaved, PipelineCell  # noqa: F401

__all__ = [
    "ForwardValueAndGrad",
    "ParameterUpdate",
    "TrainOneStepCell",
    "VirtualDatasetCellTriple",
    "WithEvalCell",
    "WithGradCell",
    "WithLossCell",
]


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


class WithEvalCell(Cell):
    """Gives `(loss, outputs, label)`. With `add_cast_fp32`, the loss is taken of the other two in float32."""

    def __init__(self, network: Cell, loss_fn: Callable[..., Tensor], add_cast_fp32: bool = False) -> None:
        super().__init__(auto_prefix=False)
        self._network, self._loss_fn = network, loss_fn
        self.add_cast_fp32 = typed("add_cast_fp32", add_cast_fp32, bool)

    def construct(self, data: Any, label: Any) -> tuple[Any, ...]:
        outputs = self._network(data)
        if self.add_cast_fp32:
            outputs, label = map_leaves(widened, (outputs, label))
        return self._loss_fn(outputs, label), outputs, label


class WithGradCell(Cell):
    """The gradients of the loss, or of the network if there is none, by the network's trainable Parameters."""

    def __init__(self, network: Cell, loss_fn: Callable[..., Tensor] | None = None, sens: Any = None) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.loss_fn, self.sens = network, loss_fn, sens
        self.weights = ParameterTuple(network.trainable_params())
        self.network_with_loss = (network if loss_fn is None else WithLossCell(network, loss_fn)).set_train()

    def construct(self, *inputs: Any) -> tuple[Tensor, ...]:
        _, pullback = linearize(lambda: self.network_with_loss(*inputs), (), self.weights)
        return pullback(self.sens)[1]


class ForwardValueAndGrad(Cell):
    """The network's output, and what `GradOperation` with these flags gives. The network runs once."""

    def __init__(
        self,
        network: Callable[..., Any],
        weights: ParameterTuple | None = None,
        get_all: bool = False,
        get_by_list: bool = False,
        sens_param: bool = False,
    ) -> None:
        super().__init__(auto_prefix=False)
        if not callable(network):
            raise TypeError(f"For 'ForwardValueAndGrad', 'network' should be callable, but got {network!r}")
        self.grad = GradOperation(get_all, get_by_list, sens_param)
        if get_by_list and not isinstance(weights, ParameterTuple):
            raise TypeError(
                f"For 'ForwardValueAndGrad', with 'get_by_list', 'weights' should be a ParameterTuple, "
                f"but got {type(weights).__name__}"
            )
        self.network, self.weights = network, weights

    def construct(self, *inputs: Any) -> tuple[Any, Any]:
        outputs = []

        def forward(*arguments: Any) -> Any:
            outputs.append(convert(self.network)(*arguments))
            return outputs[0]

        gradients = self.grad(forward, self.weights)._inline(*inputs)  # type: ignore[attr-defined]
        return outputs[0], gradients


class ParameterUpdate(Cell):
    """Assigns its input to a Parameter, such as an optimizer's `learning_rate`."""

    _takes_rows = False

    def __init__(self, param: Parameter) -> None:
        super().__init__(auto_prefix=False)
        if not isinstance(param, Parameter):
            raise TypeError(f"For 'ParameterUpdate', 'param' should be a Parameter, but got {param!r}")
        self._param = param

    def construct(self, x: Tensor) -> Tensor:
        self._param.set_data(x)
        return x


class TrainOneStepCell(Cell):
    """A step of training: it gives the network's loss, and updates the weights by `sens` times its gradient.

    With `return_grad` it gives the loss and a dict of the gradients by name.

    A subclass's own `construct` has `network`, `weights`, `grad`, `sens`, `grad_reducer` and `optimizer`.
    """

    def __init__(
        self, network: Cell, optimizer: Optimizer, sens: float | None = None, return_grad: bool = False
    ) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.optimizer, self.sens = network, optimizer, 1.0 if sens is None else sens
        self.return_grad = typed("return_grad", return_grad, bool)
        self.weights = optimizer.parameters
        self.grad = GradOperation(get_by_list=True, sens_param=True)
        self.parallel_mode = context.get_auto_parallel_context("parallel_mode")
        self.reducer_flag = context._ranks_are_replicas()
        self._reducer = DistributedGradReducer(self.weights)

    def grad_reducer(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """The gradients over all ranks' batches. Only in `data_parallel` are they not that already."""
        return self._reducer._for_update(gradients)

    def _loss_and_gradients(self, inputs: Sequence[Any], sens: Any) -> tuple[Any, Sequence[Tensor]]:
        loss, pullback = linearize(lambda: self.network(*inputs), (), self.weights)
        return loss, pullback(map_leaves(lambda _: sens, loss))[1]

    def _update(self, gradients: Sequence[Tensor]) -> None:
        self.optimizer(gradients)

    def construct(self, *inputs: Any) -> Any:
        loss, gradients = self._loss_and_gradients(inputs, self.sens)
        gradients = self.grad_reducer(gradients)
        self._update(gradients)
        if self.return_grad:
            return loss, {weight.name: each for weight, each in zip(self.weights, gradients, strict=True)}
        return loss
