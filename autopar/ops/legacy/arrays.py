"""Earlier names of the ops that rearrange elements."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...common.tensor import Tensor
from .. import function as F
from .._classes import class_for
from .._settings import Configured

__all__ = ["GatherV2", "Pack", "ScatterNonAliasingAdd", "SparseGatherV2", "Unpack", "pack", "tensor_slice"]

GatherV2 = class_for("GatherV2", F.gather)
SparseGatherV2 = class_for("SparseGatherV2", F.gather)
"""Its gradient is dense, like any other."""
ScatterNonAliasingAdd = class_for("ScatterNonAliasingAdd", F.scatter_nd_add)

pack, tensor_slice = F.stack, F.slice


@dataclass(eq=False)
class Pack(Configured):
    axis: int = 0

    def compute(self, tensors: Sequence[Tensor]) -> Tensor:
        return F.stack(tensors, self.axis)


@dataclass(eq=False)
class Unpack(Configured):
    axis: int = 0

    def compute(self, x: Tensor) -> tuple[Tensor, ...]:
        return F.unstack(x, self.axis)
