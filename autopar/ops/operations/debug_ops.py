"""Ops that keep a tensor for the next `SummaryRecord.record`."""

import functools
from typing import ClassVar

import numpy as np

from ...common.tensor import Tensor
from ...engine.ir.builder import bind
from ...engine.ir.primitives.host import Callback
from .._base import as_tensor, lift
from ..primitive import Primitive

__all__ = ["HistogramSummary", "ImageSummary", "ScalarSummary", "TensorSummary"]

pending: dict[tuple[str, str], np.ndarray] = {}
"""The latest value for each kind and name."""


class _Summary(Primitive):
    kind: ClassVar[str]

    def compute(self, name: str, value: Tensor) -> None:
        lift(bind, Callback(functools.partial(pending.__setitem__, (self.kind, name))), [as_tensor(value)])


class ScalarSummary(_Summary):
    kind = "scalar"


class HistogramSummary(_Summary):
    kind = "histogram"


class ImageSummary(_Summary):
    kind = "image"


class TensorSummary(_Summary):
    kind = "tensor"
