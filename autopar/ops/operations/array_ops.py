"""Ops that make, rearrange, pick and scatter elements."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...common.dtype import Type, int32, int64
from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from .. import function as F
from .._base import Axes, axis_of, int_of, ints_of, one_of
from .._classes import class_for
from .._settings import Configured
from ..legacy.arrays import GatherV2, Pack, ScatterNonAliasingAdd, SparseGatherV2, Unpack

__all__ = [
    "ArgMaxWithValue", "ArgMinWithValue", "Argmax", "Argmin", "BroadcastTo", "Cast", "Concat", "DType",
    "DepthToSpace", "Diag", "EmbeddingLookup", "ExpandDims", "Eye", "Fill", "Gather", "GatherD", "GatherNd",
    "GatherV2", "MaskedFill", "MaskedSelect", "Ones", "OnesLike", "Pack", "Range", "Rank", "Reshape",
    "ReverseV2", "ScatterAdd", "ScatterDiv", "ScatterMax", "ScatterMin", "ScatterMul", "ScatterNd",
    "ScatterNdAdd", "ScatterNdDiv", "ScatterNdMax", "ScatterNdMin", "ScatterNdMul", "ScatterNdSub",
    "ScatterNdUpdate", "ScatterNonAliasingAdd", "ScatterSub", "ScatterUpdate", "SearchSorted", "Select",
    "Shape", "Size", "Slice", "Sort", "SpaceToDepth", "SparseGatherV2", "SparseToDense", "Split", "Squeeze",
    "Stack", "StridedSlice", "TensorScatterAdd", "TensorScatterDiv", "TensorScatterMax", "TensorScatterMin",
    "TensorScatterMul", "TensorScatterSub", "TensorScatterUpdate", "Tile", "TopK", "Transpose", "Unique",
    "Unpack", "UnsortedSegmentMax", "UnsortedSegmentMin", "UnsortedSegmentSum", "Unstack", "Zeros",
    "ZerosLike",
]  # fmt: skip

Shape = class_for("Shape", F.shape)
DType = class_for("DType", F.dtype)
Rank = class_for("Rank", F.rank)
Size = class_for("Size", F.size)
Cast = class_for("Cast", F.cast)

Fill = class_for("Fill", F.fill)
Zeros = class_for("Zeros", F.zeros)
Ones = class_for("Ones", F.ones)
ZerosLike = class_for("ZerosLike", F.zeros_like)
OnesLike = class_for("OnesLike", F.ones_like)
Eye = class_for("Eye", F.eye)
Diag = class_for("Diag", F.diag)

Reshape = class_for("Reshape", F.reshape)
Transpose = class_for("Transpose", F.transpose)
ExpandDims = class_for("ExpandDims", F.expand_dims)
Tile = class_for("Tile", F.tile)
Slice = class_for("Slice", F.slice)
Select = class_for("Select", F.select)
MaskedFill = class_for("MaskedFill", F.masked_fill)

GatherD = class_for("GatherD", F.gather_d)
GatherNd = class_for("GatherNd", F.gather_nd)
EmbeddingLookup = class_for("EmbeddingLookup", F.embedding_lookup)
MaskedSelect = class_for("MaskedSelect", F.masked_select)
Unique = class_for("Unique", F.unique)

ScatterNd = class_for("ScatterNd", F.scatter_nd)
SparseToDense = class_for("SparseToDense", F.sparse_to_dense)
UnsortedSegmentSum = class_for("UnsortedSegmentSum", F.unsorted_segment_sum)
UnsortedSegmentMin = class_for("UnsortedSegmentMin", F.unsorted_segment_min)
UnsortedSegmentMax = class_for("UnsortedSegmentMax", F.unsorted_segment_max)
TensorScatterUpdate = class_for("TensorScatterUpdate", F.tensor_scatter_update)
TensorScatterAdd = class_for("TensorScatterAdd", F.tensor_scatter_add)
TensorScatterSub = class_for("TensorScatterSub", F.tensor_scatter_sub)
TensorScatterMul = class_for("TensorScatterMul", F.tensor_scatter_mul)
TensorScatterDiv = class_for("TensorScatterDiv", F.tensor_scatter_div)
TensorScatterMin = class_for("TensorScatterMin", F.tensor_scatter_min)
TensorScatterMax = class_for("TensorScatterMax", F.tensor_scatter_max)


@dataclass(eq=False)
class Range(Configured):
    maxlen: int = 1_000_000

    def compute(self, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
        return F.range(start, limit, delta, self.maxlen)


@dataclass(eq=False)
class Squeeze(Configured):
    axis: Axes = ()

    def check(self) -> None:
        ints_of(self.axis or (), "axis")

    def compute(self, x: Tensor) -> Tensor:
        return F.squeeze(x, self.axis)


@dataclass(eq=False)
class BroadcastTo(Configured):
    shape: Sequence[int]

    def check(self) -> None:
        ints_of(self.shape, "shape", least=-1)

    def compute(self, x: Tensor) -> Tensor:
        return F.broadcast_to(x, self.shape)


@dataclass(eq=False)
class Concat(Configured):
    axis: int = 0

    def compute(self, tensors: Sequence[Tensor]) -> Tensor:
        return F.cat(tensors, self.axis)


@dataclass(eq=False)
class Stack(Configured):
    axis: int = 0

    def compute(self, tensors: Sequence[Tensor]) -> Tensor:
        return F.stack(tensors, self.axis)


@dataclass(eq=False)
class Unstack(Configured):
    axis: int = 0
    num: int | None = None

    def compute(self, x: Tensor) -> tuple[Tensor, ...]:
        if self.num not in (None, x.shape[axis_of(self.axis, x.ndim)]):
            raise ShapeError(f"'num' is {self.num}, which is not the size of axis {self.axis} of {x.shape}")
        return F.unstack(x, self.axis)


@dataclass(eq=False)
class Split(Configured):
    axis: int = 0
    output_num: int = 1

    def check(self) -> None:
        int_of(self.output_num, "output_num", least=1)

    def compute(self, x: Tensor) -> tuple[Tensor, ...]:
        if x.shape[axis_of(self.axis, x.ndim)] % self.output_num:
            raise ShapeError(
                f"axis {self.axis} of shape {x.shape} can't be cut into {self.output_num} equal parts"
            )
        return F.tensor_split(x, self.output_num, self.axis)


@dataclass(eq=False)
class StridedSlice(Configured):
    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0

    def compute(self, x: Tensor, begin: Sequence[int], end: Sequence[int], strides: Sequence[int]) -> Tensor:
        masks = self.begin_mask, self.end_mask, self.ellipsis_mask, self.new_axis_mask, self.shrink_axis_mask
        return F.strided_slice(x, begin, end, strides, *masks)


@dataclass(eq=False)
class ReverseV2(Configured):
    axis: Axes

    def compute(self, x: Tensor) -> Tensor:
        return F.flip(x, self.axis)


@dataclass(eq=False)
class SpaceToDepth(Configured):
    block_size: int

    def check(self) -> None:
        int_of(self.block_size, "block_size", least=2)

    def compute(self, x: Tensor) -> Tensor:
        return F.space_to_depth(x, self.block_size)


@dataclass(eq=False)
class DepthToSpace(Configured):
    block_size: int

    def check(self) -> None:
        int_of(self.block_size, "block_size", least=2)

    def compute(self, x: Tensor) -> Tensor:
        return F.depth_to_space(x, self.block_size)


@dataclass(eq=False)
class Gather(Configured):
    batch_dims: int = 0

    def compute(self, params: Tensor, indices: Tensor, axis: int) -> Tensor:
        return F.gather(params, indices, axis, self.batch_dims)


@dataclass(eq=False)
class Argmax(Configured):
    axis: int = -1
    output_type: Type = int32

    def compute(self, x: Tensor) -> Tensor:
        return F.cast(F.argmax(x, self.axis), self.output_type)


@dataclass(eq=False)
class Argmin(Configured):
    axis: int = -1
    output_type: Type = int32

    def compute(self, x: Tensor) -> Tensor:
        return F.cast(F.argmin(x, self.axis), self.output_type)


@dataclass(eq=False)
class ArgMaxWithValue(Configured):
    """The position, and then the value."""

    axis: int = 0
    keep_dims: bool = False

    def compute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return F.max(x, self.axis, self.keep_dims)[::-1]


@dataclass(eq=False)
class ArgMinWithValue(Configured):
    """The position, and then the value."""

    axis: int = 0
    keep_dims: bool = False

    def compute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return F.min(x, self.axis, self.keep_dims)[::-1]


@dataclass(eq=False)
class Sort(Configured):
    axis: int = -1
    descending: bool = False

    def compute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return F.sort(x, self.axis, self.descending)


@dataclass(eq=False)
class TopK(Configured):
    """It sorts either way, as MindSpore's does."""

    sorted: bool = True

    def compute(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return F.topk(x, k)


@dataclass(eq=False)
class SearchSorted(Configured):
    dtype: Type = int64
    right: bool = False

    def check(self) -> None:
        one_of(self.dtype, "dtype", int32, int64)

    def compute(self, sequence: Tensor, values: Tensor) -> Tensor:
        return F.searchsorted(sequence, values, out_int32=self.dtype is int32, right=self.right)


@dataclass(eq=False)
class _Scatter(Configured):
    """Writes to a Parameter. Its writes never race, whatever `use_locking` says."""

    use_locking: bool = False


class ScatterUpdate(_Scatter):
    compute = staticmethod(F.scatter_update)


class ScatterAdd(_Scatter):
    compute = staticmethod(F.scatter_add)


class ScatterSub(_Scatter):
    compute = staticmethod(F.scatter_sub)


class ScatterMul(_Scatter):
    compute = staticmethod(F.scatter_mul)


class ScatterDiv(_Scatter):
    compute = staticmethod(F.scatter_div)


class ScatterMin(_Scatter):
    compute = staticmethod(F.scatter_min)


class ScatterMax(_Scatter):
    compute = staticmethod(F.scatter_max)


class ScatterNdUpdate(_Scatter):
    compute = staticmethod(F.scatter_nd_update)


class ScatterNdAdd(_Scatter):
    compute = staticmethod(F.scatter_nd_add)


class ScatterNdSub(_Scatter):
    compute = staticmethod(F.scatter_nd_sub)


class ScatterNdMul(_Scatter):
    compute = staticmethod(F.scatter_nd_mul)


class ScatterNdDiv(_Scatter):
    compute = staticmethod(F.scatter_nd_div)


class ScatterNdMin(_Scatter):
    compute = staticmethod(F.scatter_nd_min)


class ScatterNdMax(_Scatter):
    compute = staticmethod(F.scatter_nd_max)
