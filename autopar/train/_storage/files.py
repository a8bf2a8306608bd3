"""Files and folders that appear whole or not at all, whenever the process is killed or the disk fills."""

import contextlib
import glob
import json
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from ...common.stored import SAFETENSORS_DTYPES, UNSEALED, seal
from ...engine.distributed.launch import LAUNCH
from ...engine.distributed.transfers import as_bytes
from ...engine.ir.types import TensorType
from ...engine.util.atomic_write import write_atomically

Chunks = Iterable[bytes | memoryview]

_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}

OWN_TAG = f"r{LAUNCH.rank}-"
"""How this rank's tags begin. Replicas may save to one path at once, so each clears only its own leftovers."""


def new_tag() -> str:
    """What tells the files of one save from those of any other."""
    return OWN_TAG + secrets.token_hex(4)


def new_draft(path: Path, tag: str) -> Path:
    """A hidden name beside `path`. Drafts that a killed save left there are removed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.{OWN_TAG}*.part"):
        discard(leftover)
    return path.with_name(f".{path.name}.{tag}.part")


def write_file(path: Path, chunks: Chunks) -> tuple[int, int]:
    """Make a new file, and wait until the disk has it. Gives its size and its checksum."""
    crc = 0
    with path.open("xb") as file:
        for chunk in chunks:
            file.write(chunk)
            crc = zlib.crc32(chunk, crc)
        file.flush()
        os.fsync(file.fileno())
        return file.tell(), crc


def replace_file(path: Path, chunks: Chunks) -> None:
    write_atomically(path, chunks, draft=new_draft(path, new_tag()), fsync=True)
    sync_folder(path.parent)


def replace_safetensors(
    path: Path, types: Mapping[str, TensorType], read: Callable[[str], np.ndarray]
) -> None:
    """`replace_file` for a safetensors file that holds its own checksum."""
    draft = new_draft(path, new_tag())
    try:
        with draft.open("xb") as file:
            file.writelines(safetensors_chunks(types, read, UNSEALED))
        seal(draft)
        move(draft, path)
    finally:
        discard(draft)


def move(draft: Path, path: Path) -> None:
    draft.replace(path)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Have its list of files outlast a power cut, on the file systems that offer that."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def remove(path: Path) -> None:
    """Remove a file or folder, so that no part of it is ever seen under its name."""
    with contextlib.suppress(FileNotFoundError):
        discard(path.rename(new_draft(path, new_tag())))


def bytes_of(array: np.ndarray) -> memoryview:
    return as_bytes(np.asarray(array, order="C")).data


def aligned_order(types: Mapping[str, TensorType]) -> list[str]:
    """An order in which each tensor starts at a multiple of its element's size."""
    return sorted(types, key=lambda name: -types[name].dtype.itemsize)


def safetensors_chunks(
    types: Mapping[str, TensorType],
    read: Callable[[str], np.ndarray],
    metadata: Mapping[str, str] | None = None,
) -> Iterator[bytes | memoryview]:
    """A safetensors file, a tensor at a time: the library's writer needs them all in memory at once."""
    header, end = {}, 0
    for name in aligned_order(types):
        type = types[name]
        if type.dtype not in _CODES or name == "__metadata__":
            raise ValueError(f"safetensors can't hold '{name}', a {type}. Save it to a .ckpt file.")
        header[name] = {
            "dtype": _CODES[type.dtype],
            "shape": type.shape,
            "data_offsets": [end, end + type.nbytes],
        }
        end += type.nbytes
    text = json.dumps(
        ({"__metadata__": metadata} if metadata else {}) | header, separators=(",", ":")
    ).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in header:
        yield bytes_of(read(name))
