"""Earlier names of the ops that rearrange elements."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...common.dtype import Type, float32, int32
from ...common.tensor import Tensor
from .. import function as F
from .._classes import class_for
from .._settings import Configured

__all__ = [
    "GatherV2", "Pack", "ScalarToArray", "ScalarToTensor", "ScatterNonAliasingAdd", "SparseGatherV2",
    "TupleToArray", "Unpack", "scalar_to_tensor", "tensor_slice", "tuple_to_array",
]  # fmt: skip


def scalar_to_tensor(x: float, dtype: Type = float32) -> Tensor:
    return Tensor(x, dtype)


def tuple_to_array(x: Sequence[float]) -> Tensor:
    return Tensor(x, int32 if all(isinstance(number, int) for number in x) else float32)


GatherV2 = class_for("GatherV2", F.gather)
SparseGatherV2 = class_for("SparseGatherV2", F.gather)
"""Its gradient is dense, like any other."""
ScatterNonAliasingAdd = class_for("ScatterNonAliasingAdd", F.scatter_nd_add)
ScalarToArray = class_for("ScalarToArray", Tensor)
ScalarToTensor = class_for("ScalarToTensor", scalar_to_tensor)
TupleToArray = class_for("TupleToArray", tuple_to_array)

tensor_slice = F.slice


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
