"""What a checkpoint's folder holds: its files, and which block of which tensor is in each."""

import itertools
import math
import zlib
from pathlib import Path
from typing import Annotated

import msgspec

from ...engine.ir.types import Region

NAME = "checkpoint.manifest.json"
FORMAT, VERSION = "autopar checkpoint", 2
SIZE_LIMIT = 64 << 20
TEXT = "text"
"""The dtype of a string, which is stored as its bytes in UTF-8."""

Index = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class File(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_-]{1,200}\.safetensors\Z")]
    """It has no folder in it, so it can't lead elsewhere."""
    bytes: Index
    crc32: Index


class Entry(msgspec.Struct, omit_defaults=True):
    """A tensor, cut into a grid of blocks. A file has at most one of them, under the tensor's name."""

    dtype: str
    edges: list[Annotated[list[Index], msgspec.Meta(min_length=2)]]
    """For each dimension: 0, the places where it is cut, and its size."""
    files: list[Index]
    """For each block, with the last dimension varying fastest, its file's place in the list."""
    is_per_rank: bool = False
    """Whether it is one rank's own, and named NAME@RANK."""

    def __post_init__(self) -> None:
        if any(edges[0] or edges != sorted(edges) for edges in self.edges):
            raise ValueError("'edges' should rise from 0")
        if len(self.edges) > 64 or math.prod(len(edges) - 1 for edges in self.edges) != len(self.files):
            raise ValueError("'files' should have an item for each block that 'edges' makes")
        if len(set(self.files)) < len(self.files):
            raise ValueError("'files' should all differ")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(edges[-1] for edges in self.edges)

    def blocks(self) -> list[tuple[Region, int]]:
        spans = [list(itertools.starmap(range, itertools.pairwise(edges))) for edges in self.edges]
        return list(zip(itertools.product(*spans), self.files, strict=True))


class _Heading(msgspec.Struct):
    format: str
    version: int


class Manifest(_Heading):
    ranks: Index
    files: list[File]
    tensors: dict[str, Entry]
    crc32: Index | None = None
    """That of the manifest itself, encoded with null here. Version 1 has none."""

    def __post_init__(self) -> None:
        if len({file.name for file in self.files}) < len(self.files):
            raise ValueError("a file is listed twice")
        if any(max(entry.files) >= len(self.files) for entry in self.tensors.values()):
            raise ValueError("a tensor is in a file that isn't listed")

    def checksum(self) -> int:
        return zlib.crc32(msgspec.json.encode(msgspec.structs.replace(self, crc32=None)))

    def encode(self) -> bytes:
        text = msgspec.json.encode(msgspec.structs.replace(self, crc32=self.checksum())) + b"\n"
        if len(text) > SIZE_LIMIT:
            raise ValueError(
                f"its manifest would have more than {SIZE_LIMIT:,} bytes. Save it in several parts."
            )
        return text


def read(folder: Path) -> Manifest:
    path = folder / NAME
    if not path.is_file():
        raise ValueError(f"{folder} is not a checkpoint: it has no {NAME}")
    if path.stat().st_size > SIZE_LIMIT:
        raise ValueError(f"{path}: a manifest may have at most {SIZE_LIMIT:,} bytes")
    text = path.read_bytes()
    try:
        heading = msgspec.json.decode(text, type=_Heading)
        if heading.format == FORMAT and 1 <= heading.version <= VERSION:
            contents = msgspec.json.decode(text, type=Manifest)
            if contents.crc32 != (contents.checksum() if contents.version > 1 else None):
                raise ValueError("its checksum is wrong")
            return contents
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if heading.format == FORMAT and heading.version > VERSION:
        raise ValueError(
            f"{path}: version {heading.version} is newer than this release reads. Upgrade autopar."
        )
    raise ValueError(f"{path} is damaged: 'format' and 'version' should be '{FORMAT}' and {VERSION}")
