"""Cells that run a network on each micro-batch, and add up the results."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..._keys import warn_of_no_effect
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ...engine.capture.convert import convert
from ...engine.capture.micro_batches import is_batch, summed
from ...engine.capture.trees import leaves
from ...engine.ir.origin import user_line
from ...ops._settings import at_least, choice
from ..cell import Cell

__all__ = [
    "GradAccumulation",
    "GradAccumulationCell",
    "MicroBatchInterleaved",
    "Pipeline",
    "PipelineCell",
    "PipelineGradReducer",
]


class GradAccumulation(Cell):
    """Runs the network on `micro_size` equal parts of the batch, and adds up its results, and so its gradients."""

    def __init__(self, network: Cell, micro_size: int) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.micro_size = network, at_least("micro_size", micro_size)

    def construct(self, *inputs: Any) -> Any:
        for place, tensor in enumerate(leaves(inputs)):
            if is_batch(tensor) and (tensor.shape[0] % self.micro_size or not tensor.shape[0]):
                raise ValueError(
                    "{}:{}: ".format(*user_line())
                    + f"For '{type(self).__name__}', input {place} has {tensor.shape[0]} rows, which don't make "
                    f"{self.micro_size} equal micro-batches. Choose a batch that is a multiple of {self.micro_size}."
                )
        return summed(convert(self.network), inputs, self.micro_size)


class PipelineCell(GradAccumulation):
    """The same sum as `GradAccumulation` gives. In a pipeline, the parts follow one another through the stages.

    `stage_config` sets the `pipeline_stage` of the network's Cells, by their dotted paths.
    """

    def __init__(
        self,
        network: Cell,
        micro_size: int,
        stage_config: dict[str, int] | None = None,
        segment_config: dict[str, int] | None = None,
    ) -> None:
        super().__init__(network, micro_size)
        for path, stage in (stage_config or {}).items():
            cells = dict(network.cells_and_names())
            cells[choice("stage_config", path, cells)].pipeline_stage = stage
        if segment_config:
            warn_of_no_effect("segment_config", ", where no stage is interleaved")


class Pipeline(PipelineCell):
    """`PipelineCell`, by its newer name."""


GradAccumulationCell = GradAccumulation


class MicroBatchInterleaved(GradAccumulation):
    """The same sum as `GradAccumulation` gives, over `interleave_num` parts. It may stand inside a `Pipeline`."""

    def __init__(self, network: Cell, interleave_num: int = 2) -> None:
        super().__init__(network, at_least("interleave_num", interleave_num))
        self.interleave_num = interleave_num


class PipelineGradReducer(Cell):
    """Divides gradients by `scale_sense`. Those of a `Pipeline` are the sums over micro-batches and ranks already."""

    _takes_rows = False

    def __init__(
        self, parameters: Iterable[Parameter], scale_sense: float = 1.0, opt_shard: bool | None = None
    ) -> None:
        super().__init__(auto_prefix=False)
        self._count = len(list(parameters))
        self.scale_sense = Parameter(Tensor(scale_sense) * 1.0, "scale_sense", requires_grad=False)

    def construct(self, grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if len(grads) != self._count:
            raise ValueError(f"the reducer has {self._count} Parameters, but got {len(grads)} gradients")
        return tuple((each / self.scale_sense).astype(each.dtype) for each in grads)
