"""Views: tensors that show elements of another tensor, so that a write to either is seen in both.

Values are immutable, so views are functionalized: a view is computed again whenever its base holds another
Value, and a write to it is turned into a write of the whole base.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..engine.capture.state import Scope, current_scope, peek, read, write
from ..engine.ir.builder import current_builder, is_tracing
from ..engine.ir.graph import Source, Value
from ..engine.ir.primitives.elementwise import bitwise_and, select
from ..engine.ir.primitives.shape import broadcast, full, pad, reshape, slice_axis, transpose
from ..engine.ir.types import BOOL, Shape, TensorType
from ..engine.runtime.fingerprints import note_shared
from .dtype import Type, pytype_to_dtype
from .tensor import Tensor, is_updated_in_place, read_only, wrap

Strides = tuple[int, ...]


class Step(NamedTuple):
    """One rearrangement on the way from a base to its view, and its inverse."""

    take: Callable[..., Value]
    put: Callable[..., Value]
    """`(whole, part)`: the whole, with `part` in place of what `take` gives."""
    indices: tuple[Tensor, ...] = ()
    """The last arguments of both."""
    shift: int = 0
    """How many elements later in memory the result starts."""


class View(Tensor):
    """A tensor whose Value is derived from that of its base. The state of a graph is only ever a base."""

    _base: Tensor
    _steps: tuple[Step, ...]
    _strides: Strides
    _source: Value | None
    """The base's Value from which `_derived` comes."""
    _derived: Value

    def __init__(self, of: Tensor, step: Step, strides: Strides) -> None:
        whole = read(of)
        if isinstance(of, View):
            self._base, self._steps, self._source = of._base, (*of._steps, step), of._source
        else:
            self._base, self._steps, self._source = of, (step,), whole
        self._strides, self._derived = strides, step.take(whole, *step.indices)

    def _traits(self) -> dict[str, Any]:
        traits = {name: item for name, item in vars(self).items() if name[0] != "_"}
        return traits if is_contiguous(self) else traits | {"_strides": self._strides}

    def _overlaps(self, other: "View") -> bool:
        if any(step.indices for step in (*self._steps, *other._steps)):
            return True
        origin = np.empty(1, bool)

        def addresses(view: View) -> np.ndarray:  # never read, so they needn't exist
            start = as_strided(origin, (2,), (sum(step.shift for step in view._steps),))[1:]
            return as_strided(start, view.shape, view._strides)

        try:
            return np.shares_memory(addresses(self), addresses(other), max_work=1000)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _viewer(self) -> tuple[Callable[..., Tensor], list[Tensor]]:
        indices = [index for step in self._steps for index in step.indices]
        return functools.partial(_view_again, self._steps, self._strides), indices

    @property
    def _value(self) -> Value:
        if self._source is self._base._value and _is_fixed_on_device(self._source) and not is_tracing():
            return self._derived
        indices = (peek(index) for step in self._steps for index in step.indices)
        if any(_has_ended(value) and value.data is None for value in (peek(self._base), *indices)):
            return self._derived  # only its type is of use
        source = read(self._base)
        if source is not self._source or _has_ended(self._derived):
            value = source
            for step in self._steps:
                value = step.take(value, *step.indices)
            self._source, self._derived = source, value
        return self._derived

    @_value.setter
    def _value(self, value: Value) -> None:
        wholes = [read(self._base)]
        for step in self._steps[:-1]:
            wholes.append(step.take(wholes[-1], *step.indices))
        for step, whole in zip(reversed(self._steps), reversed(wholes), strict=True):
            value = step.put(whole, value, *step.indices)
        write(self._base, value)

    @property
    def _home(self) -> Scope | None:  # type: ignore[override]
        """Every scope, so that none records a write to it: they record the write to its base."""
        return current_scope() if is_tracing() else None

    # These four don't read the base, which may be sharded.

    @property
    def shape(self) -> Shape:
        return self._derived.shape

    @property
    def dtype(self) -> Type:
        return pytype_to_dtype(self._derived.dtype)

    @property
    def ndim(self) -> int:
        return self._derived.ndim

    @property
    def size(self) -> int:
        return self._derived.type.size

    def _array(self, value: Value) -> np.ndarray:
        whole = peek(self._base)
        if isinstance(whole.data, np.ndarray) and current_builder() is None:
            if not whole.data.flags.writeable or (is_contiguous(self) and not whole.data.flags.c_contiguous):
                self._base._array(whole)
            self._source = None  # the base may have been given other memory
            value = read(self)
        array = np.require(value.read(), requirements=("C", "W"))
        note_shared(array)
        is_copy = isinstance(whole.data, np.ndarray) and not np.may_share_memory(array, whole.data)
        return read_only(array) if (is_copy and array.size) or is_updated_in_place(whole) else array

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.copy()


def _view_again(
    steps: tuple[Step, ...], strides: Strides, of: Tensor, shown: Tensor, *indices: Tensor
) -> View:
    """The view that `steps` take of a tensor, which isn't read yet. `shown` has the view's present elements."""
    view, remaining = object.__new__(View), iter(indices)
    steps = tuple(step._replace(indices=tuple(next(remaining) for _ in step.indices)) for step in steps)
    view._base, view._steps = (of._base, (*of._steps, *steps)) if isinstance(of, View) else (of, steps)
    whole = peek(view._base)
    view._source = whole if _is_fixed_on_device(whole) else None
    view._strides, view._derived = strides, peek(shown)
    return view


def _is_fixed_on_device(value: Value) -> bool:
    return isinstance(value.data, Source) and value.data.is_on_device and not value.data.mutable


def _has_ended(value: Value) -> bool:
    """Whether it belongs to a graph, such as that of a branch, that is no longer being recorded."""
    return value.builder is not None and not value.builder.is_open


def detached(result: Any) -> Any:
    """A tensor of a view's present elements. Anything else is returned as it is."""
    return wrap(read(result)) if type(result) is View else result


def strides_of(x: Tensor) -> Strides:
    return _row_major(x.shape) if x._strides is None else x._strides


def is_contiguous(x: Tensor) -> bool:
    axes = zip(x.shape, strides_of(x), _row_major(x.shape), strict=True)
    return all(size == 1 or stride == expected for size, stride, expected in axes)


def _row_major(shape: Shape) -> Strides:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _reshaped_strides(old: Shape, strides: Strides, new: Shape) -> Strides | None:
    """The strides of the same elements in another shape, or None if no strides describe them."""
    if math.prod(old) != math.prod(new) or min((*old, *new), default=1) < 1:
        return _row_major(new)
    runs: list[tuple[int, int]] = []  # the length and stride of each run of evenly spaced elements
    for size, stride in zip(old, strides, strict=True):
        if size > 1:
            runs.append((size * runs.pop()[0] if runs and runs[-1][1] == size * stride else size, stride))
    found, (left, stride) = [], (1, 1)
    for size in reversed(new):
        if size > 1 and left == 1:
            left, stride = runs.pop()
        if left % size:
            return None
        found.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(found))


def reshaped(x: Tensor, shape: Sequence[int], may_copy: bool = True) -> Tensor:
    """A view in another shape. With `may_copy`, it is a copy where PyTorch's and MindSpore's would be."""
    shape = tuple(shape)
    strides = _row_major(shape) if x._strides is None else _reshaped_strides(x.shape, x._strides, shape)
    if strides is None and may_copy:
        return wrap(reshape(read(x), shape))
    step = Step(lambda whole: reshape(whole, shape), lambda whole, part: reshape(part, whole.shape))
    return View(x, step, strides or _row_major(shape))


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    strides = strides_of(x)
    step = Step(
        lambda whole: transpose(whole, order), lambda _, part: transpose(part, np.argsort(order).tolist())
    )
    return View(x, step, tuple(strides[axis] for axis in order))


def broadcasted(x: Tensor, shape: Sequence[int]) -> Tensor:
    def put(whole: Value, part: Value) -> Value:
        if whole.type.size != part.type.size:
            raise ValueError("several elements of a broadcast tensor are one: write to its copy() instead")
        return reshape(part, whole.shape)

    own = (stride if size > 1 else 0 for size, stride in zip(x.shape, strides_of(x), strict=True))
    step = Step(lambda whole: broadcast(whole, shape), put)
    return View(x, step, (*(0,) * (len(shape) - x.ndim), *own))


def boxed(x: Tensor, box: Sequence[range], shape: Sequence[int] | None = None) -> Tensor:
    """A view of a span of each axis. Its `shape` may add and drop axes of size 1."""
    sizes = tuple(map(len, box))
    shape = sizes if shape is None else tuple(shape)

    def take(whole: Value) -> Value:
        for axis, span in enumerate(box):
            whole = slice_axis(whole, axis, span)
        return reshape(whole, shape)

    strides = tuple(span.step * stride for span, stride in zip(box, strides_of(x), strict=True))
    shift = sum(span.start * stride for span, stride in zip(box, strides_of(x), strict=True))
    step = Step(take, lambda whole, part: pasted(whole, box, part), shift=shift)
    return View(x, step, _reshaped_strides(sizes, strides, shape) or ())


def pasted(whole: Value, box: Sequence[range], contents: Value) -> Value:
    """`whole` with other contents in the box."""
    contents, inside = reshape(contents, list(map(len, box))), None
    first, *others = [axis for axis, span in enumerate(box) if len(span) < whole.shape[axis]] or [0]
    if (
        others and len(box[first]) == 1
    ):  # a part of one row: paste it there, so that a loop's writes are to rows
        row = pasted(
            slice_axis(whole, first, box[first]), [*box[:first], range(1), *box[first + 1 :]], contents
        )
        return pasted(
            whole,
            [box[first] if axis == first else range(size) for axis, size in enumerate(whole.shape)],
            row,
        )
    for axis, (span, size) in enumerate(zip(box, whole.shape, strict=True)):
        contents = pad(contents, axis, span, size)
        if len(span) < size:
            line = pad(
                full(TensorType((len(span),) + (1,) * (whole.ndim - axis - 1), BOOL), 1), 0, span, size
            )
            inside = line if inside is None else bitwise_and(inside, line)
    return contents if inside is None else select(inside, contents, whole)
