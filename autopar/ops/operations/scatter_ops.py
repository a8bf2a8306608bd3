"""Ops that write elements at positions that are data."""

from dataclasses import dataclass

from .. import function as F
from .._classes import class_for
from .._settings import Configured

__all__ = [
    "ScatterAdd", "ScatterDiv", "ScatterMax", "ScatterMin", "ScatterMul", "ScatterNd", "ScatterNdAdd",
    "ScatterNdDiv", "ScatterNdMax", "ScatterNdMin", "ScatterNdMul", "ScatterNdSub", "ScatterNdUpdate",
    "ScatterSub", "ScatterUpdate", "SparseToDense", "TensorScatterAdd", "TensorScatterDiv",
    "TensorScatterMax", "TensorScatterMin", "TensorScatterMul", "TensorScatterSub", "TensorScatterUpdate",
    "UnsortedSegmentMax", "UnsortedSegmentMin", "UnsortedSegmentSum",
]  # fmt: skip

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
