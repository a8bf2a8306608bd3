"""The element types of tensors."""

from typing import Any

import numpy as np

from ..engine.ir.types import BFLOAT16

__all__ = [
    "Type",
    "bfloat16",
    "bool_",
    "byte",
    "complex64",
    "complex128",
    "double",
    "dtype_to_nptype",
    "float16",
    "float32",
    "float64",
    "float_",
    "float_type",
    "half",
    "int8",
    "int16",
    "int32",
    "int64",
    "int_",
    "int_type",
    "intc",
    "intp",
    "long",
    "number",
    "number_type",
    "pytype_to_dtype",
    "short",
    "single",
    "tensor_type",
    "ubyte",
    "uint",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "uint_type",
    "uintc",
    "uintp",
    "ushort",
]

_BY_NUMPY: dict[np.dtype, "Type"] = {}


class Type:
    """An element type. There is one object for each."""

    def __init__(self, name: str, dtype: Any) -> None:
        self._name = name
        self.dtype = np.dtype(dtype)
        """NumPy's equivalent. NumPy looks for this attribute, so it takes a Type wherever it takes a dtype."""
        _BY_NUMPY[self.dtype] = self

    def __repr__(self) -> str:
        return self._name

    def __deepcopy__(self, memo: Any) -> "Type":
        return self


bool_ = Type("Bool", np.bool_)
int8 = byte = Type("Int8", np.int8)
int16 = short = Type("Int16", np.int16)
int32 = intc = Type("Int32", np.int32)
int64 = intp = int_ = long = Type("Int64", np.int64)
uint8 = ubyte = Type("UInt8", np.uint8)
uint16 = ushort = Type("UInt16", np.uint16)
uint32 = uintc = Type("UInt32", np.uint32)
uint64 = uintp = uint = Type("UInt64", np.uint64)
bfloat16 = Type("BFloat16", BFLOAT16)
float16 = half = Type("Float16", np.float16)
float32 = single = float_ = Type("Float32", np.float32)
float64 = double = Type("Float64", np.float64)
complex64 = Type("Complex64", np.complex64)
complex128 = Type("Complex128", np.complex128)
bool, int, float = bool_, int32, float32  # not in `__all__`: a star import would hide Python's

int_type = (int8, int16, int32, int64)
uint_type = (uint8, uint16, uint32, uint64)
float_type = (bfloat16, float16, float32, float64)
number_type = (*int_type, *uint_type, *float_type, complex64, complex128)

number, tensor = "Number", "Tensor"
"""Kinds of types, for `MultitypeFuncGraph.register`. `common.tensor` stays the module."""


def dtype_to_nptype(type_: Type) -> type:
    return type_.dtype.type


def pytype_to_dtype(obj: Any) -> Type:
    """The Type for a Type, a NumPy dtype, its name, or `bool`, `int` or `float`."""
    if isinstance(obj, Type):
        return obj
    if obj is None or np.dtype(obj) not in _BY_NUMPY:
        raise TypeError(f"a tensor can't hold {obj}: give a type such as autopar.float32 or autopar.int32")
    return _BY_NUMPY[np.dtype(obj)]


def tensor_type(dtype: Type) -> Type:
    """The type of a tensor of these elements, which here is the element type itself."""
    return pytype_to_dtype(dtype)


def as_numpy(dtype: Any) -> np.dtype:
    return pytype_to_dtype(dtype).dtype
