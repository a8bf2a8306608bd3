"""Tensors whose values stay in a file until a rank needs them, so that each rank reads only its shard."""

import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import safetensors

from ..engine.ir.graph import Source, Value
from ..engine.ir.types import BFLOAT16, Region, TensorType, index_within, overlap, region_shape
from .dtype import Type, as_numpy
from .tensor import Tensor, wrap

SAFETENSORS_DTYPES = {
    "BOOL": np.dtype(np.bool_),
    "BF16": BFLOAT16,
    "C64": np.dtype(np.complex64),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}

Block = tuple[Region, np.ndarray]
"""A part of a tensor, and its values."""


_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t


class _Mapping:
    """Like `mmap.mmap`, which keeps its file open: a checkpoint may have more shards than `ulimit -n` allows."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        length, offset = ctypes.c_size_t(size), ctypes.c_long(0)
        address = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), offset)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
        self.span = ctypes.c_void_p(address), length
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}
        weakref.finalize(self, _libc.munmap, *self.span).atexit = False


def map_file(path: str | os.PathLike[str]) -> np.ndarray:
    """The file's bytes, read when they are touched. They outlast the file's removal or replacement."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        return np.asarray(_Mapping(file, size)) if size else np.empty(0, np.uint8)


def map_safetensors(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The file's tensors as read-only arrays. Nothing is read yet, nor by taking a view such as `.T`."""
    content = map_file(path)
    arrays, end = {}, len(content)
    try:
        with safetensors.safe_open(path, "np") as file:
            # It has checked that the tensors fill the file to its end, without gaps.
            for name in reversed(file.offset_keys()):
                stored = file.get_slice(name)
                if (dtype := SAFETENSORS_DTYPES.get(stored.get_dtype())) is None:
                    raise ValueError(f"'{name}' is of type {stored.get_dtype()}, which a Tensor can't hold")
                start = end - math.prod(stored.get_shape()) * dtype.itemsize
                arrays[name], end = content[start:end].view(dtype).reshape(stored.get_shape()), start
    except (safetensors.SafetensorError, ValueError) as error:
        raise ValueError(f"{path} can't be read as a safetensors file: {error}") from None
    return dict(reversed(arrays.items()))


def release_pages(array: np.ndarray) -> None:
    """If the array is a view of a mapped file, stop what was read of it counting as this process's memory."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, _Mapping):
        _libc.madvise(*owner.span, mmap.MADV_DONTNEED)


@dataclass(frozen=True, eq=False)
class _Blocks(Source):
    dtype: np.dtype
    blocks: Sequence[Block]

    def read(self, region: Region) -> np.ndarray:
        array = np.empty(region_shape(region), self.dtype)
        for own, values in self.blocks:
            common = tuple(map(overlap, region, own))
            if all(common):
                array[index_within(common, region)] = values[index_within(common, own)]
                release_pages(values)
        return array


def from_blocks(type: TensorType, blocks: Sequence[Block]) -> Tensor:
    """The tensor that these blocks make up. They are read, and converted, only as far as a rank needs them."""
    return wrap(Value(type, _Blocks(type.dtype, blocks)))


def lazy_tensor(array: np.ndarray, dtype: Type | None = None) -> Tensor:
    """`Tensor(array, dtype)`, but unread. `Parameter(...)` and `set_data` leave it so."""
    type = TensorType(array.shape, as_numpy(dtype or array.dtype))
    return from_blocks(type, [(type.region, array)])
