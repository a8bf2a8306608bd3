"""The base of all transforms, those that combine others, and those of plain arrays."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ...common.dtype import Type
from ...ops._settings import at_least, fraction
from .._draws import generator
from .._mapping import Step, chained

__all__ = [
    "Compose",
    "Concatenate",
    "Duplicate",
    "Fill",
    "OneHot",
    "PadEnd",
    "RandomApply",
    "RandomChoice",
    "RandomOrder",
    "TypeCast",
]

Operation = Callable[..., Any]


class TensorOperation:
    """A transform. It keeps no state and changes no input, so threads can share it."""

    __call__: ClassVar[Operation]

    def _is_of_pillow(self) -> bool:
        """Whether MindSpore runs it in Python, which decides what `Compose` returns."""
        return False


def _is_own(operation: Operation) -> bool:
    if isinstance(operation, _Combined) and not all(map(_is_own, operation.transforms)):
        return False
    return isinstance(operation, TensorOperation) and type(operation).__module__.startswith("autopar.")


def _listed(operations: Operation | Sequence[Operation]) -> list[Operation]:
    listed = list(operations) if isinstance(operations, list | tuple) else [operations]
    for each in listed:
        if not callable(each) or (isinstance(each, type) and issubclass(each, TensorOperation)):
            raise TypeError(f"an operation should be a function or a transform's instance, but got {each!r}")
    return listed  # type: ignore[return-value]


def steps_of(operations: Operation | Sequence[Operation]) -> list[Step]:
    """The operations, in runs of autopar's own and of the user's."""
    opened = (each.transforms if type(each) is Compose else [each] for each in _listed(operations))
    runs = itertools.groupby(itertools.chain.from_iterable(opened), _is_own)
    return [Step(list(run), is_own) for is_own, run in runs] or [Step([], True)]


@dataclass(eq=False)
class _Combined(TensorOperation):
    transforms: Sequence[Operation]

    def __post_init__(self) -> None:
        self.transforms = _listed(self.transforms)
        if not self.transforms:
            raise ValueError(f"For '{type(self).__name__}', 'transforms' should not be empty")

    def _chosen(self) -> Sequence[Operation]:
        return self.transforms

    def __call__(self, *values: Any) -> Any:
        results = chained(self._chosen(), values)
        return results[0] if len(results) == 1 else results


class Compose(_Combined):
    """The transforms, one after another. Called on its own, one that goes through PIL gives a tuple of arrays."""

    def __call__(self, *values: Any) -> Any:
        result = super().__call__(*values)
        if not any(isinstance(each, TensorOperation) and each._is_of_pillow() for each in self.transforms):
            return result
        return tuple(map(np.asarray, result if isinstance(result, tuple) else (result,)))


@dataclass(eq=False)
class RandomApply(_Combined):
    """All of the transforms, with probability `prob`, or else none."""

    prob: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        fraction("prob", self.prob)

    def _chosen(self) -> Sequence[Operation]:
        return self.transforms if generator().random() < self.prob else ()


class RandomChoice(_Combined):
    """One of the transforms."""

    def _chosen(self) -> Sequence[Operation]:
        return [self.transforms[int(generator().integers(len(self.transforms)))]]


class RandomOrder(_Combined):
    """All of the transforms, in a random order."""

    def _chosen(self) -> Sequence[Operation]:
        return [self.transforms[place] for place in generator().permutation(len(self.transforms))]


def numpy_dtype(dtype: Any) -> np.dtype:
    return dtype.dtype if isinstance(dtype, Type) else np.dtype(dtype)


@dataclass(eq=False)
class TypeCast(TensorOperation):
    """Converts to a dtype of autopar's or of NumPy's."""

    data_type: Any

    def __post_init__(self) -> None:
        self.data_type = numpy_dtype(self.data_type)

    def __call__(self, value: Any) -> np.ndarray:
        return np.asarray(value).astype(self.data_type)


class Duplicate(TensorOperation):
    """Makes two columns of one."""

    def __call__(self, value: Any) -> tuple[np.ndarray, np.ndarray]:
        return np.array(value), np.array(value)


@dataclass(eq=False)
class OneHot(TensorOperation):
    """One-hot labels, of the labels' dtype, or float64 with smoothing. A negative label has no class."""

    num_classes: int
    smoothing_rate: float = 0.0

    def __post_init__(self) -> None:
        at_least("num_classes", self.num_classes)
        fraction("smoothing_rate", self.smoothing_rate)

    def __call__(self, labels: Any) -> np.ndarray:
        labels = np.asarray(labels).squeeze()
        if labels.dtype.kind not in "iu":
            raise TypeError(f"For 'OneHot', labels should be integers, but got {labels.dtype}")
        if (labels >= self.num_classes).any():
            raise ValueError(
                f"For 'OneHot', labels should be below {self.num_classes}, but got {labels.max()}"
            )
        is_hot, rate = labels[..., None] == np.arange(self.num_classes), self.smoothing_rate
        return is_hot * (1 - rate) + rate / self.num_classes if rate else is_hot.astype(labels.dtype)


@dataclass(eq=False)
class PadEnd(TensorOperation):
    """Pads or cuts each dimension at its end, to `pad_shape`. None leaves one as it is."""

    pad_shape: Sequence[int | None]
    pad_value: Any = None

    def __call__(self, value: Any) -> np.ndarray:
        value = np.asarray(value)
        if len(self.pad_shape) != value.ndim:
            raise ValueError(f"For 'PadEnd', shape {value.shape} can't be padded to {self.pad_shape}")
        shape = [old if new is None else new for old, new in zip(value.shape, self.pad_shape, strict=True)]
        fill = np.zeros((), value.dtype) if self.pad_value is None else np.array(self.pad_value)
        padded = np.full(
            shape, fill, np.result_type(value, fill) if value.dtype.kind in "SU" else value.dtype
        )
        kept = tuple(map(slice, map(min, shape, value.shape)))
        padded[kept] = value[kept]
        return padded


@dataclass(eq=False)
class Concatenate(TensorOperation):
    """Joins columns of one dimension, between `prepend` and `append`."""

    axis: int = 0
    prepend: np.ndarray | None = None
    append: np.ndarray | None = None

    def __call__(self, *values: Any) -> np.ndarray:
        parts = (self.prepend, *values, self.append)
        return np.concatenate([part for part in parts if part is not None], self.axis)


@dataclass(eq=False)
class Fill(TensorOperation):
    """Replaces every element."""

    fill_value: Any

    def __call__(self, value: Any) -> np.ndarray:
        return np.full(
            np.shape(value), self.fill_value, None if isinstance(self.fill_value, str) else value.dtype
        )
