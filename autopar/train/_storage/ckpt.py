"""MindSpore's `.ckpt` files. One is a protobuf message, perhaps followed by its checksum:

    1: entry, repeated      1: name
                            2: tensor      1: size of a dimension, repeated
                                           2: type, such as "Float32"
                                           3: bytes
    15: autopar's heading

The heading comes first, and says that a checksum must follow: without it, a file that is cut between two entries
would be a valid one. MindSpore skips it, as protobuf does every field that it doesn't know.

A large tensor comes as several entries of one name. It is parsed here, since a protobuf library would copy
every tensor into memory, on every rank.
"""

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ...common.dtype import bool_, number_type, pytype_to_dtype
from ...common.stored import checksum, lazy_tensor, map_file, release_pages
from ...common.tensor import Tensor
from .files import bytes_of

_ENTRY_BYTES = 512 << 20
_MAX_DIMENSIONS = 64
_CRC_MARK, _CRC_BYTES = b"crc_num", 10
_HEADING_FIELD, _HEADING = 15, b"autopar ckpt 1"
_DTYPES = {str(type): type.dtype for type in (bool_, *number_type)}
_NUMBER, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
"""With the two above, protobuf's kinds of fields."""


def _varint(number: int) -> bytes:
    groups = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])


def _field(number: int, start: bytes, rest: int = 0) -> bytes:
    """A field of bytes, without the last `rest` of them."""
    return _varint(number << 3 | _BYTES) + _varint(len(start) + rest) + start


def _entries(name: str, value: np.ndarray | str) -> Iterator[bytes | memoryview]:
    if isinstance(value, str):
        shape, type, content = (0,), "str", memoryview((value or "\0").encode("utf-32-le"))
    else:
        shape, type, content = value.shape, str(pytype_to_dtype(value.dtype)), bytes_of(value)
    described = b"".join(_varint(1 << 3 | _NUMBER) + _varint(size) for size in shape) + _field(
        2, type.encode()
    )
    for start in range(0, max(len(content), 1), _ENTRY_BYTES):
        part = content[start : start + _ENTRY_BYTES]
        tensor = _field(2, described + _field(3, b"", len(part)), len(part))
        yield _field(1, _field(1, name.encode()) + tensor, len(part))
        yield part


def chunks(values: Iterable[tuple[str, np.ndarray | str]]) -> Iterator[bytes | memoryview]:
    yield (heading := _field(_HEADING_FIELD, _HEADING))
    crc = zlib.crc32(heading)
    for chunk in itertools.chain.from_iterable(itertools.starmap(_entries, values)):
        crc = zlib.crc32(chunk, crc)
        yield chunk
    yield _CRC_MARK + crc.to_bytes(_CRC_BYTES)


def _take_varint(data: memoryview) -> tuple[int, memoryview]:
    number = 0
    for place, byte in enumerate(data[:10]):
        number |= (byte & 127) << 7 * place
        if byte < 128:
            return number, data[place + 1 :]
    raise ValueError("a number in it has no end")


def _fields(data: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    while data:
        key, data = _take_varint(data)
        number, kind = divmod(key, 8)
        if kind in (_NUMBER, _BYTES) and number:
            size, data = _take_varint(data)
        elif not (size := _FIXED_SIZES.get(kind, 0)):
            raise ValueError("it isn't a protobuf message")
        if kind == _NUMBER:
            yield number, size
            continue
        if size > len(data):
            raise ValueError(f"a part of it should have {size:,} bytes, but only {len(data):,} are left")
        yield number, data[:size]
        data = data[size:]


def _required(message: memoryview, number: int, what: str) -> memoryview:
    for own, value in _fields(message):
        if own == number and isinstance(value, memoryview):
            return value
    raise ValueError(f"an entry has no {what}")


def _shape(tensor: memoryview) -> tuple[int, ...]:
    shape: list[int] = []
    for number, value in _fields(tensor):
        while number == 1 and isinstance(value, memoryview) and value and len(shape) <= _MAX_DIMENSIONS:
            size, value = _take_varint(value)  # packed
            shape.append(size)
        if number == 1 and isinstance(value, int):
            shape.append(value)
        if len(shape) > _MAX_DIMENSIONS:
            raise ValueError(f"a tensor has more than {_MAX_DIMENSIONS} dimensions")
    return tuple(shape)


def _value(name: str, tensors: list[memoryview]) -> Tensor | str:
    parts = [np.asarray(_required(tensor, 3, "values")) for tensor in tensors]
    content = parts[0] if len(parts) == 1 else np.concatenate(parts)
    shape, type = _shape(tensors[0]), str(_required(tensors[0], 2, "type"), "utf-8")
    if type == "str":
        return str(content.data, "utf-32-le").rstrip("\0")
    if type not in _DTYPES:
        raise ValueError(f"{name[:200]!r} is of type {type[:40]!r}, which a Tensor can't hold")
    if shape == (0,) and len(content):  # how MindSpore 1 writes a scalar
        shape = ()
    if math.prod(shape) * _DTYPES[type].itemsize != len(content):
        raise ValueError(f"{name[:200]!r} is {type} of shape {shape}, but has {len(content):,} bytes")
    return lazy_tensor(content.view(_DTYPES[type]).reshape(shape))


def _without_crc(content: np.ndarray, needs_crc: bool) -> np.ndarray:
    end = len(content) - len(_CRC_MARK) - _CRC_BYTES
    if end < 0 or content[end:-_CRC_BYTES].tobytes() != _CRC_MARK:
        if content[:1].tobytes() == _field(_HEADING_FIELD, b"")[:1]:
            raise ValueError("the checksum at its end is missing")
        if needs_crc:
            raise ValueError("it has no checksum, which crc_check=True asks for")
        return content
    if checksum(content[:end]) != int.from_bytes(content[-_CRC_BYTES:].tobytes()):
        raise ValueError("its checksum is wrong")
    return content[:end]


def read(path: Path, needs_crc: bool) -> dict[str, Tensor | str]:
    content = map_file(path)
    tensors: dict[str, list[memoryview]] = {}
    try:
        for number, entry in _fields(_without_crc(content, needs_crc).data):
            if number == _HEADING_FIELD and entry != _HEADING:
                raise ValueError("it is newer than this release reads. Upgrade autopar")
            if number == _HEADING_FIELD:
                continue
            if number != 1 or isinstance(entry, int):
                raise ValueError("it holds something other than tensors")
            name = str(_required(entry, 1, "name"), "utf-8")
            tensors.setdefault(name, []).append(_required(entry, 2, "dense tensor"))
        if not tensors:
            raise ValueError("it is empty")
        return {name: _value(name, parts) for name, parts in tensors.items()}
    except ValueError as error:
        raise ValueError(f"{path} is damaged, cut short, encrypted or not a .ckpt file: {error}") from None
    finally:
        release_pages(content)
