"""Checkpoints as folders: a safetensors file from each rank, and a manifest.

Each save's files have names of their own, and count only once a manifest lists them. So renaming the manifest
into place is the one moment at which the old checkpoint becomes the new one.
"""

import errno
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from ... import context
from ...common.stored import checksum, from_blocks, map_safetensors
from ...common.tensor import Tensor
from ...engine.capture.state import peek
from ...engine.distributed.launch import LAUNCH
from ...engine.ir.graph import Value, constant
from ...engine.ir.types import Region, TensorType, region_shape
from ...engine.runtime.shards import Shard, split_shard
from . import files, manifest
from .manifest import Entry, File, Manifest
from .participants import Participants

_SMALL_BYTES = 1024
"""Rank 0 writes what is no larger, so that counters and notes are its own."""


def _entry(value: Value, loads: list[int]) -> Entry:
    """Each block goes to the rank that has the least to write, among those that hold it."""
    shard = split_shard(value) if value.type.size else None
    holders: dict[Region, list[int]] = {}
    for rank, region in enumerate(shard.placement.regions if shard else [value.type.region] * len(loads)):
        if not shard or all(region):
            holders.setdefault(region, []).append(rank)
    spans = [sorted(set(column), key=lambda span: span.start) for column in zip(*holders, strict=True)]
    writers = []
    for region in itertools.product(*spans):
        size = value.type.with_shape(region_shape(region)).nbytes
        writers.append(min(holders[region], key=lambda rank: loads[rank] * (size > _SMALL_BYTES)))
        loads[writers[-1]] += size
    return Entry(value.dtype.name, [[0, *(span.stop for span in column)] for column in spans], writers)


def _dealt(
    items: Mapping[str, Tensor | str], participants: Participants
) -> tuple[dict[str, Entry], dict[str, Value]]:
    """Where everything goes, and the tensors of which this rank writes a block."""
    entries, values, loads, own = {}, {}, [0] * participants.size, {}
    for name, item in items.items():
        value = constant(np.frombuffer(item.encode(), np.uint8)) if isinstance(item, str) else peek(item)
        if participants.size > 1 and is_per_rank(item):
            name = f"{name}@{participants.rank}"
            own[name] = value.dtype.name, [[0, size] for size in value.shape], [participants.rank], True
        elif isinstance(item, str):
            entries[name] = Entry(manifest.TEXT, [[0, value.type.size]], [0])
        else:
            entries[name] = _entry(value, loads)
        values[name] = value
    for theirs in participants.all_gather_object(own):
        entries |= {name: Entry(*fields) for name, fields in theirs.items()}
    return entries, {
        name: value for name, value in values.items() if participants.rank in entries[name].files
    }


def is_per_rank(item: Tensor | str) -> bool:
    """Whether each of the job's ranks has its own."""
    return getattr(item, "layerwise_parallel", False) and context._ranks_are_replicas()


def _shard_chunks(values: Mapping[str, Value]) -> Iterator[bytes | memoryview]:
    held = {name: value.data for name, value in values.items() if isinstance(value.data, Shard)}
    types = {name: value.type for name, value in values.items()}
    types |= {name: shard.placement.local_type for name, shard in held.items() if types[name].size}

    def block(name: str) -> np.ndarray:
        return held[name].to_host() if name in held else values[name].read()

    return files.safetensors_chunks(types, block)


def write(folder: Path, items: Mapping[str, Tensor | str], participants: Participants) -> None:
    entries, mine = _dealt(items, participants)

    def prepare() -> tuple[str, str]:
        tag = files.new_tag()
        if folder.exists():  # asked just once, since a replica may make it at any moment
            if not folder.is_dir():
                raise OSError("it is a file, and a sharded checkpoint is a folder")
            return tag, str(folder)
        (draft := files.new_draft(folder, tag)).mkdir()
        return tag, str(draft)

    tag, where = participants.first(prepare)
    place, names = Path(where), [f"shard-{tag}-{rank}.safetensors" for rank in range(participants.size)]

    def write_own() -> tuple[int, int]:
        if not place.is_dir():
            raise OSError("not every rank sees its folder. Save to a file system that all hosts share")
        return files.write_file(place / names[participants.rank], _shard_chunks(mine))

    try:
        written = [
            File(name, *facts) for name, facts in zip(names, participants.each(write_own), strict=True)
        ]
        contents = Manifest(manifest.FORMAT, manifest.VERSION, participants.size, written, entries)
        participants.first(lambda: _commit(place, folder, contents))
    except Exception:  # not an interruption, after which rank 0 might yet list this rank's file
        if names[participants.rank] not in listed(folder):
            files.discard(place / names[participants.rank])
        if place != folder:
            files.discard(place)
        raise


def listed(folder: Path) -> set[str]:
    """The names of its shards, if it is a checkpoint."""
    try:
        return {file.name for file in manifest.read(folder).files}
    except (OSError, ValueError):
        return set()


def _commit(place: Path, folder: Path, contents: Manifest) -> None:
    names = {file.name for file in contents.files}
    if not all((place / name).is_file() for name in names):
        raise OSError("some ranks' files aren't in its folder. Save to a file system that all hosts share")
    files.sync_folder(place)
    if place != folder:
        files.write_file(place / manifest.NAME, [contents.encode()])
        files.sync_folder(place)
        try:
            return files.move(place, folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        for name in names:  # a replica has made the folder meanwhile
            (place / name).rename(folder / name)
        files.discard(place)
    outdated = listed(folder) | {path.name for path in folder.glob(f"shard-{files.OWN_TAG}*.safetensors")}
    files.replace_file(folder / manifest.NAME, [contents.encode()])
    for name in outdated - names:
        files.discard(folder / name)


def _open_shard(folder: Path, file: File, is_checked: bool) -> dict[str, np.ndarray]:
    path = folder / file.name
    if not path.is_file():
        raise ValueError(f"the shard {path} is missing")
    if path.resolve().parent != folder.resolve():
        raise ValueError(
            f"the shard {path} is a link out of its folder. Put a copy of the file in its place."
        )
    if (size := path.stat().st_size) != file.bytes:
        fault = "cut short" if size < file.bytes else "damaged"
        raise ValueError(
            f"the shard {path} is {fault}: it has {size:,} bytes, and should have {file.bytes:,}"
        )

    def check(content: np.ndarray) -> None:
        if checksum(content) != file.crc32:
            raise ValueError(f"the shard {path} is damaged: its checksum isn't the one in the manifest")

    return map_safetensors(path, check if is_checked else None)


def _assembled(folder: Path, contents: Manifest, participants: Participants) -> dict[str, Tensor | str]:
    shards = [
        _open_shard(folder, file, place % participants.size == participants.rank)
        for place, file in enumerate(contents.files)
    ]
    if unlisted := {name for shard in shards for name in shard} - contents.tensors.keys():
        raise ValueError(f"{folder / manifest.NAME} is damaged: it lacks {min(unlisted)!r}")
    items: dict[str, Tensor | str] = {}
    for name, entry in contents.tensors.items():
        blocks, is_text = [], entry.dtype == manifest.TEXT
        expected = "uint8" if is_text else entry.dtype
        for region, place in entry.blocks():
            array = shards[place].get(name)
            if array is None or (array.shape, array.dtype.name) != (region_shape(region), expected):
                file = contents.files[place].name
                raise ValueError(f"{folder / manifest.NAME} is damaged: {name!r} isn't in {file} as it says")
            blocks.append((region, array))
        tensor = from_blocks(TensorType(entry.shape, blocks[0][1].dtype), blocks)
        if entry.is_per_rank and contents.ranks == LAUNCH.ranks:
            name, _, rank = name.rpartition("@")
            if rank != str(LAUNCH.rank):
                continue
        items[name] = tensor.asnumpy().tobytes().decode(errors="replace") if is_text else tensor
    return items


def read(folder: Path, participants: Participants) -> dict[str, Tensor | str]:
    """Every file's checksum is tested, each by one rank of the participants. The tensors stay on the disk."""
    items: dict[str, Tensor | str] = {}

    def load() -> list[int]:
        while True:
            contents = manifest.read(folder)
            try:
                items.update(_assembled(folder, contents, participants))
                return [file.crc32 for file in contents.files]
            except (OSError, ValueError):
                if manifest.read(folder) == contents:  # if not, a save has just replaced it
                    raise

    if len(set(map(tuple, participants.each(load)))) > 1:
        raise ValueError("the ranks found different checkpoints. Each must load the same folder.")
    return items
