"""Earlier names of arithmetic and reductions."""

from ...common.dtype import int32
from ...common.tensor import Tensor
from .. import function as F
from .._base import Axes, op
from .._classes import class_for

__all__ = [
    "TensorAdd", "reduce_max", "reduce_mean", "reduce_min", "reduce_sum",
    "tensor_add", "tensor_div", "tensor_exp", "tensor_floordiv", "tensor_ge", "tensor_gt", "tensor_le",
    "tensor_lt", "tensor_mod", "tensor_mul", "tensor_pow", "tensor_sub",
]  # fmt: skip

TensorAdd = class_for("TensorAdd", F.add)

tensor_add, tensor_sub, tensor_mul, tensor_div = F.add, F.sub, F.mul, F.real_div
tensor_floordiv, tensor_mod, tensor_pow, tensor_exp = F.floor_div, F.floor_mod, F.pow, F.exp
tensor_lt, tensor_le, tensor_gt, tensor_ge = F.less, F.less_equal, F.greater, F.greater_equal
reduce_mean, reduce_max, reduce_min = F.mean, F.amax, F.amin


@op
def reduce_sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Unlike `sum`, it keeps int32."""
    return F.sum(x, axis, keepdims, dtype=int32 if getattr(x, "dtype", None) is int32 else None)
