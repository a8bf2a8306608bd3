"""The Tensor: how it is made and read. What it computes is in `tensor_methods`."""

from __future__ import annotations

import copy
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import context
from ..engine.capture.errors import number_as_key, refusal
from ..engine.capture.signatures import PLAIN_CLASSES
from ..engine.capture.source import is_users_code, is_users_file
from ..engine.capture.state import Variable, peek, read, write
from ..engine.capture.trees import leaves, map_leaves
from ..engine.ir.builder import current_builder, is_tracing
from ..engine.ir.graph import Source, Value, constant
from ..engine.ir.origin import user_line
from ..engine.ir.primitives.elementwise import cast
from ..engine.ir.primitives.shape import concat, reshape
from ..engine.ir.provenance import marked_shape
from ..engine.ir.types import FLOAT32, FLOAT64, Region, TensorType, is_float
from ..engine.runtime import dlpack, fingerprints
from .dtype import Type, as_numpy, float32, pytype_to_dtype
from .symbol import least_size
from .tensor_methods import TensorMethods

if TYPE_CHECKING:
    from .initializer import Initializer

__all__ = ["Tensor", "from_dlpack", "mutable"]


class Tensor(TensorMethods, Variable):
    """An n-dimensional array. In the automatic modes it is the whole tensor, however ranks share it.

    With `shape` and `dtype` instead of data, it is an input for compiling only; with `init` as well, its
    values are drawn when they are first needed.
    """

    __array_priority__ = 100  # so that `array * tensor` comes here
    _strides: tuple[int, ...] | None = None
    """Of a view, and of its stand-in: its strides in its base's memory, which decide whether a reshape copies."""

    def __init__(
        self,
        input_data: Any = None,
        dtype: Type | None = None,
        shape: Sequence[int] | None = None,
        init: Initializer | None = None,
    ) -> None:
        if input_data is not None:
            if init is not None:
                raise TypeError("For 'Tensor', give either 'input_data' or 'init', not both")
            super().__init__(_from_data(input_data, None if dtype is None else as_numpy(dtype)))
            return
        if shape is None:
            raise TypeError("For 'Tensor', give either 'input_data', or 'shape' and 'dtype'")
        shape = [least_size(size) for size in shape] if init is None else shape
        if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
            raise ValueError(f"For 'Tensor', 'shape' should hold sizes that are known, but got {shape}")
        type = TensorType(tuple(map(int, shape)), as_numpy(dtype or float32))
        super().__init__(Value(type, None if init is None else init._source(type)))

    @staticmethod
    def from_numpy(array: np.ndarray) -> Tensor:
        """A tensor that shares the array's memory."""
        pytype_to_dtype(array.dtype)
        return wrap(constant(array))

    def _like(self, value: Value) -> Tensor:
        return wrap(value)

    def _traits(self) -> dict[str, Any]:
        traits = {name: item for name, item in vars(self).items() if name[0] != "_" or name == "_strides"}
        return traits if type(self) is Tensor else traits | {"__class__": type(self)}

    @property
    def shape(self) -> tuple[int, ...]:
        value = peek(self)
        return value.shape if value.rows is None else marked_shape(value)

    @property
    def dtype(self) -> Type:
        return pytype_to_dtype(peek(self).dtype)

    @property
    def ndim(self) -> int:
        return peek(self).ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return peek(self).type.size

    @property
    def itemsize(self) -> int:
        return peek(self).dtype.itemsize

    @property
    def nbytes(self) -> int:
        return peek(self).type.nbytes

    def asnumpy(self) -> np.ndarray:
        """The whole tensor, in its own memory. If it is sharded, every rank must call this.

        Of a Parameter that a compiled call has used, it is a read-only copy: write with `set_data`. So is that of a
        view that isn't contiguous: write with a subscript.
        """
        value = read(self)
        if value.data is None and is_tracing():
            raise refusal(
                f"the graph is still being built, so this {value.type} tensor has no value yet. "
                "Compute with tensor operations, show it with ops.Print, or return it and read it outside."
            )
        return self._array(value)

    numpy = asnumpy

    def _array(self, value: Value) -> np.ndarray:
        """An array of the value that was just read, through which a write either lands or is refused."""
        array = np.require(value.read(), requirements=("C", "W"))
        if self._is_read_only or is_updated_in_place(peek(self)):
            return read_only(array)
        if isinstance(value.data, np.ndarray):
            value.data = array  # the same elements, which may have been a broadcast
        fingerprints.note_shared(array)
        return array

    def copy(self) -> Tensor:
        """A tensor of the same elements that shares nothing with this one. Gradients flow through it."""
        return wrap(copied(self))

    clone = copy

    def item(self, *index: Any) -> Any:
        data = None if is_tracing() else peek(self).data
        return (data if isinstance(data, np.ndarray) else self.asnumpy()).item(*index)

    def tolist(self) -> Any:
        return self.asnumpy().tolist()

    def init_data(self) -> Tensor:
        """Itself: values are drawn when they are needed."""
        return self

    def assign_value(self, value: Tensor) -> Tensor:
        write(self, read(value))
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.asnumpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        """Its memory, for `torch.from_dlpack` and the like.

        A Parameter has lasting memory once a compiled call has used it, and compiled calls update that in place.
        Until then it is refused, as a view of a Parameter always is, unless the consumer asks for a copy.
        """
        value, owner = peek(self), self if self._base is None else self._base
        if owner._persistent and not (is_updated_in_place(value) or options.get("copy")):
            callers = (
                (frame.f_code.co_filename, line)
                for frame, line in traceback.walk_stack(sys._getframe())
                if is_users_code(frame.f_code.co_filename, frame.f_globals)  # and not the consumer's
            )
            file, line = next(callers, user_line())
            raise BufferError(
                f"{file}:{line}: a Parameter's memory can be shared only whole, and once a compiled call has used it. "
                "Export a copy, as in `weight.value()` or `weight[0].copy()`, and write with `set_data`."
            )
        return dlpack.exported(constant(self.asnumpy()) if is_tracing() else value).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.HOST if is_tracing() else dlpack.dlpack_device(peek(self))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's functions see an array. Left alone, they would call methods that take other arguments."""
        if function in (np.shape, np.ndim, np.size):  # these need no data
            return function.__wrapped__(*args, **kwargs)
        args, kwargs = map_leaves(Tensor.asnumpy, (args, kwargs))
        return getattr(function, "__wrapped__", function)(*args, **kwargs)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"The truth value of a tensor of shape {self.shape} is ambiguous: use any or all"
            )
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if peek(self).dtype.kind not in "iub" or self.size != 1:
            raise TypeError(f"a {peek(self).type} tensor can't be used as an integer")
        return int(self)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor with no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter([self[row] for row in range(len(self))])

    def __hash__(self) -> int:
        if self._is_number and is_users_file(sys._getframe(1).f_code.co_filename):
            raise number_as_key()
        return id(self)

    def __deepcopy__(self, memo: Any) -> Tensor:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        for name in ("_is_read_only", "_strides"):
            vars(twin).pop(name, None)
        Variable.__init__(twin, copied(self))
        return twin

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else self._text(sys._getframe(1))

    def __str__(self) -> str:
        return self._text(sys._getframe(1))

    def _text(self, caller: FrameType) -> str:
        if is_tracing() and is_users_file(caller.f_code.co_filename):
            if read(self).data is None:
                raise refusal(
                    "a computed tensor has no text while the graph is built. Pass it to print or logging as an "
                    "argument of its own.",
                    runs_op_by_op=True,
                )
            return str(self.asnumpy())
        return str(self.asnumpy()) if self._has_data() else repr(self)

    def __repr__(self) -> str:
        described = f"Tensor(shape={list(self.shape)}, dtype={self.dtype}"
        if not self._has_data():
            return f"{described})"
        separator = "\n" if self.ndim > 1 else " "
        return f"{described}, value={separator}{np.array2string(self.asnumpy(), separator=', ')})"

    def _printed(self) -> str:
        separator = "\n" if self.ndim > 1 else " " if self.ndim else ""
        return f"Tensor(shape={list(self.shape)}, dtype={self.dtype}, value={separator}{self.asnumpy()})"

    def _has_data(self) -> bool:
        return peek(self).data is not None and not is_tracing()


PLAIN_CLASSES.add(Tensor)


def tensor(input_data: Any = None, dtype: Type | None = None, shape: Any = None, init: Any = None) -> Tensor:
    return Tensor(input_data, dtype, shape, init)


def mutable(input_data: Any, dynamic_len: bool = False) -> Any:
    """Its argument. Tensors are inputs of a graph already, and a new number or length compiles again."""
    return input_data


def from_dlpack(array: Any) -> Tensor:
    """A tensor that shares the memory of another library's array, such as PyTorch's, on the host or a GPU."""
    if not hasattr(array, "__dlpack__"):
        raise TypeError(
            f"For 'from_dlpack', give an array that has __dlpack__, but got {type(array).__name__}"
        )
    value = dlpack.imported(array, context._gpu())
    pytype_to_dtype(value.dtype)
    return wrap(value)


def wrap(value: Value) -> Tensor:
    tensor = object.__new__(Tensor)
    Variable.__init__(tensor, value)
    return tensor


def handed_on(tensor: Tensor) -> Value:
    """The tensor's present value, for another to hold. Data that is lazy, and won't change, stays unread."""
    value = peek(tensor)
    is_lazy = isinstance(value.data, Source) and not value.data.mutable
    if is_lazy and not is_tracing():
        return value.as_global() if tensor._persistent else value
    return read(tensor)


def copied(tensor: Tensor) -> Value:
    """The tensor's present value, in memory that no write through the tensor's `asnumpy()` reaches."""
    if current_builder() is not None:
        return read(tensor)
    value = handed_on(tensor)
    if isinstance(array := value.data, np.ndarray) and not is_updated_in_place(peek(tensor)):
        value = copy.copy(value)
        value.data = array.copy() if array.flags.writeable else array
    return value


def is_updated_in_place(value: Value) -> bool:
    return isinstance(value.data, Source) and value.data.mutable


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True)
class _Converted(Source):
    source: Source
    dtype: np.dtype

    def read(self, region: Region) -> np.ndarray:
        return self.source.read(region).astype(self.dtype)


def _from_data(data: Any, dtype: np.dtype | None) -> Value:
    if isinstance(data, Tensor):
        value = handed_on(data)
        if dtype is None or dtype == value.dtype:
            return value
        if not isinstance(value.data, Source) or is_tracing():
            return cast(value, dtype)
        if is_float(dtype) and not value.is_global:
            return Value(TensorType(value.shape, dtype), _Converted(value.data, dtype))
        return cast(read(data), dtype)
    if leaves(data):
        rows = [_from_data(row, dtype) for row in data]
        return concat([reshape(cast(row, rows[0].dtype), (1, *row.shape)) for row in rows], 0)
    array = np.array(data, order="C")
    if array.dtype.kind in "OSU":
        raise TypeError(f"For 'Tensor', 'input_data' should hold numbers, but got {type(data).__name__}")
    if dtype is None and array.dtype == FLOAT64 and not isinstance(data, np.ndarray | np.generic):
        dtype = FLOAT32
    return constant(array, dtype)
