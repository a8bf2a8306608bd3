"""Tensors whose values stay on the disk until a rank needs them, so that each rank reads only its shard."""

import ctypes
import math
import mmap
import os
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors

from ..engine.capture.state import peek
from ..engine.ir.graph import Source, Value
from ..engine.ir.types import BFLOAT16, Region, TensorType, index_within, overlap, region_shape
from ._private_copy import private_copy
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

_VERSION_KEY, _CRC_KEY, _VERSION, _NO_CRC = "autopar.version", "autopar.crc32", "1", "0" * 8
UNSEALED = {"format": "pt", _VERSION_KEY: _VERSION, _CRC_KEY: _NO_CRC}
"""The metadata to write a safetensors file with. `seal` then replaces the zeros by the CRC-32 of that file."""

_CHECKED_BYTES = 4 << 20

Block = tuple[Region, np.ndarray]
"""A part of a tensor, and its values."""


_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t


class _Mapping:
    """Like `mmap.mmap`, which keeps its file open: a checkpoint may have more shards than `ulimit -n` allows."""

    def __init__(self, file: BinaryIO, size: int, name: Path | None) -> None:
        length, offset = ctypes.c_size_t(size), ctypes.c_long(0)
        address = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), offset)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
        self.span = ctypes.c_void_p(address), length
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}
        weakref.finalize(self, _libc.munmap, *self.span).atexit = False
        if name:
            weakref.finalize(self, name.unlink, missing_ok=True)


def _mapped(file: BinaryIO, name: Path | None = None) -> np.ndarray:
    size = os.fstat(file.fileno()).st_size
    return np.asarray(_Mapping(file, size, name)) if size else np.empty(0, np.uint8)


def map_file(path: str | os.PathLike[str]) -> np.ndarray:
    """The bytes that the file has now. They are read from a private copy when they are touched."""
    with private_copy(path) as (copy, name):
        return _mapped(copy, name)


def map_safetensors(
    path: str | os.PathLike[str], check: Callable[[np.ndarray], None] | None = None, needs_crc: bool = False
) -> dict[str, np.ndarray]:
    """The tensors that the file has now, as read-only arrays. They take no memory, nor does a view such as `.T`.

    A checksum in the file is tested. `check` is first given the file's bytes.
    """
    with private_copy(path) as (copy, copy_name):
        content = _mapped(copy, copy_name)
        if check:
            check(content)
        arrays, end = {}, len(content)
        try:
            with safetensors.safe_open(f"/proc/self/fd/{copy.fileno()}", "np") as file:
                # It has checked that the tensors fill the file to its end, without gaps.
                for name in reversed(file.offset_keys()):
                    stored = file.get_slice(name)
                    if (dtype := SAFETENSORS_DTYPES.get(stored.get_dtype())) is None:
                        raise ValueError(
                            f"'{name}' is of type {stored.get_dtype()}, which a Tensor can't hold"
                        )
                    start = end - math.prod(stored.get_shape()) * dtype.itemsize
                    arrays[name], end = content[start:end].view(dtype).reshape(stored.get_shape()), start
                _test_checksum(content, arrays, file.metadata() or {}, needs_crc)
        except (safetensors.SafetensorError, ValueError) as error:
            raise ValueError(f"{path} can't be read as a safetensors file: {error}") from None
    return dict(reversed(arrays.items()))


def _test_checksum(
    content: np.ndarray, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str], needs_crc: bool
) -> None:
    if _VERSION_KEY in metadata or _CRC_KEY in metadata:  # by either, since the damage may be in the other
        if metadata.get(_VERSION_KEY) != _VERSION:
            raise ValueError("it is damaged, or newer than this release reads")
        start = _place_of_crc(content)
        crc = zlib.crc32(_NO_CRC.encode(), checksum(content[:start]))
        is_right = metadata.get(_CRC_KEY) == f"{checksum(content[start + len(_NO_CRC) :], crc):08x}"
    elif "crc_num" in metadata:
        is_right = metadata["crc_num"] == str(_mindspore_checksum(arrays))
    elif needs_crc:
        raise ValueError("it has no checksum, which crc_check=True asks for")
    else:
        return
    if not is_right:
        raise ValueError("its checksum is wrong, so it is damaged. Copy it again, or load an earlier one")


def _mindspore_checksum(arrays: Mapping[str, np.ndarray]) -> int:
    crc = 0
    for name, array in sorted(arrays.items()):
        if not array.ndim and array.dtype.kind in "iu":  # MindSpore takes `bytes(n)`, which is n zeros
            array = np.broadcast_to(np.uint8(0), min(int(array), 1 << 32))
        crc = checksum(array.reshape(-1).view(np.uint8), zlib.crc32(name.encode(), crc))
    return crc


def _place_of_crc(content: np.ndarray) -> int:
    header, key = content[: 8 + int.from_bytes(content[:8].tobytes(), "little")], f'"{_CRC_KEY}":"'.encode()
    return header.tobytes().find(key) + len(key)


def seal(path: Path) -> None:
    """Put the checksum into a new safetensors file whose metadata is `UNSEALED`, and wait until the disk has it."""
    with path.open("r+b") as file:
        content = _mapped(file)
        file.seek(_place_of_crc(content))
        file.write(f"{checksum(content):08x}".encode())
        file.flush()
        os.fsync(file.fileno())


def checksum(content: np.ndarray, crc: int = 0) -> int:
    """The CRC-32 of a mapped file's bytes, which don't stay in memory. `crc` is that of the bytes before them."""
    for start in range(0, len(content), _CHECKED_BYTES):
        crc = zlib.crc32(np.ascontiguousarray(content[start : start + _CHECKED_BYTES]).data, crc)
        release_pages(content)
    return crc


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


def is_stored(tensor: Tensor) -> bool:
    """Whether the tensor's values are still on the disk."""
    return isinstance(peek(tensor).data, _Blocks)


def read_as(tensor: Tensor, dtype: Type) -> Tensor:
    """The tensor in another dtype. Values that are still on the disk stay there, and are converted from the file's."""
    if isinstance(data := peek(tensor).data, _Blocks):
        return from_blocks(TensorType(tensor.shape, as_numpy(dtype)), data.blocks)
    return Tensor(tensor, dtype)


def lazy_tensor(array: np.ndarray, dtype: Type | None = None) -> Tensor:
    """`Tensor(array, dtype)`, but unread. `Parameter(...)` and `set_data` leave it so."""
    type = TensorType(array.shape, as_numpy(dtype or array.dtype))
    return from_blocks(type, [(type.region, array)])


def lazy_stack(arrays: Sequence[np.ndarray], dtype: Type) -> Tensor:
    """`lazy_tensor(np.stack(arrays), dtype)`, without reading them."""
    type = TensorType((len(arrays), *arrays[0].shape), as_numpy(dtype))
    return from_blocks(
        type, [((range(at, at + 1), *type.region[1:]), x[None]) for at, x in enumerate(arrays)]
    )
