"""Saving and loading named values, in whichever format, alone or with the other ranks."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ... import context
from ...common.stored import lazy_tensor, map_safetensors
from ...common.tensor import Tensor
from ...engine.capture.state import peek
from ...engine.distributed.launch import LAUNCH
from ...engine.distributed.watchdog.hang_detection import by_rank
from ...engine.distributed.world import fingerprint_of
from ...engine.runtime.shards import split_shard
from . import ckpt, files, manifest, sharded
from .finiteness import not_finite
from .participants import Participants

Items = Mapping[str, Tensor | str]

SUFFIXES = {"sharded": "", "ckpt": ".ckpt", "safetensors": ".safetensors"}
"""By format."""

SAVING = "began to save a checkpoint"


def format_of(path: Path) -> str:
    return next((format for format, suffix in SUFFIXES.items() if suffix == path.suffix), "sharded")


def participants_for(activity: str, items: Items) -> Participants:
    """All ranks, unless this one has the whole model, and so may be the only one to save or load it."""
    is_joint = context._tensors_are_global() or any(
        isinstance(item, Tensor) and (split_shard(peek(item)) or sharded.is_per_rank(item))
        for item in items.values()
    )
    return Participants(activity, LAUNCH.ranks if is_joint else 1)


def save(path: Path, items: Items, weights: Items | None = None) -> None:
    """`weights` are those of the items that must be finite to replace a checkpoint in which they were."""
    participants, format = participants_for(SAVING, items), format_of(path)
    reports = participants.all_gather_object(
        [str(path.resolve()), fingerprint_of(format, list(map(_outline, items.items())))]
    )
    paths = [own for own, _ in reports]
    try:
        if len({outline for _, outline in reports}) > 1:
            raise ValueError(
                "the ranks gave different things to save. Each must give the same names and shapes"
            )
        if any(map(sharded.is_per_rank, items.values())):
            if len(set(paths)) == participants.size:
                participants = Participants(participants.activity)
                paths = [str(path.resolve())]
            elif format != "sharded":
                raise ValueError(
                    "each rank has its own layerwise_parallel Parameters. Give a folder, or a file each"
                )
        if weights and any(participants.each(path.exists)):
            _refuse_to_displace(path, weights, participants)
        if format != "sharded":
            is_writer = paths.index(paths[participants.rank]) == participants.rank
            participants.each(lambda: _write_whole(path.resolve() if is_writer else None, format, items))
        elif len(set(paths)) > 1:
            named = by_rank(f"gave {own}" for own in paths)
            raise ValueError(
                f"the ranks write their shards to one folder, so each must name the same:\n{named}"
            )
        else:
            sharded.write(path.resolve(), items, participants)
    except (OSError, ValueError) as error:
        where = path if len(set(paths)) == 1 else paths[0]
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"the checkpoint {where} was not saved, and no earlier one is harmed: {error}") from None


def _refuse_to_displace(path: Path, weights: Items, participants: Participants) -> None:
    if not (names := not_finite(weights, participants)):
        return

    def were_finite() -> list[str]:
        try:
            earlier = load(path, participants=Participants(participants.activity)) if path.exists() else None
        except ValueError:  # it is no good checkpoint
            earlier = None
        if earlier is None:
            return []
        own = {name: earlier.get(name, earlier.get(f"{name}@{LAUNCH.rank}", "")) for name in names}
        return sorted(names - not_finite(own, Participants(participants.activity)))

    if spoiled := [name for theirs in participants.each(were_finite) for name in theirs]:
        raise ValueError(f"'{spoiled[0]}' is no longer finite. To keep such values, give a new name")


def _outline(named: tuple[str, Tensor | str]) -> object:
    name, item = named
    if isinstance(item, str) or sharded.is_per_rank(item):
        return name
    shard = split_shard(peek(item))
    return name, str(peek(item).type), shard and shard.fingerprint


def _write_whole(path: Path | None, format: str, items: Items) -> None:
    """One file, gathered a tensor at a time. A rank without a path only hands over its blocks."""
    tensors = {name: peek(item) for name, item in items.items() if isinstance(item, Tensor)}
    if format == "safetensors" and len(tensors) < len(items):
        raise ValueError(
            f"'{min(items.keys() - tensors.keys())}' is text. Save it to a folder or a .ckpt file."
        )
    types = {name: value.type for name, value in tensors.items()}
    # The order in which every rank takes part in the gathers.
    unread = dict.fromkeys(files.aligned_order(types) if format == "safetensors" else tensors)

    def whole(name: str) -> np.ndarray:
        del unread[name]
        return tensors[name].read()

    try:
        if path and format == "safetensors":
            files.replace_safetensors(path, types, whole)
        elif path:
            values = ((name, item if isinstance(item, str) else whole(name)) for name, item in items.items())
            files.replace_file(path, ckpt.chunks(values))
    finally:  # also after a failure, since the other ranks are waiting
        for name in unread:
            if shard := split_shard(tensors[name]):
                shard.read((range(0),) * tensors[name].ndim)


def load(
    path: Path, needs_crc: bool = False, participants: Participants | None = None
) -> dict[str, Tensor | str]:
    path = path.parent if path.name == manifest.NAME else path
    if not path.exists():  # MindSpore adds ".ckpt" to a name that lacks it, and its scripts count on that
        other = path.with_suffix("") if path.suffix == ".ckpt" else Path(f"{path}.ckpt")
        path = other if other.exists() else path
    if path.is_file() and format_of(path) == "safetensors":
        if path.name in sharded.listed(path.parent):
            raise ValueError(f"{path} is only one shard of a checkpoint. Load its folder.")
        return {
            name: lazy_tensor(array) for name, array in map_safetensors(path, needs_crc=needs_crc).items()
        }
    if path.is_file():
        return ckpt.read(path, needs_crc)
    if not path.exists():
        raise ValueError(f"there is no checkpoint {path}")
    return sharded.read(path, participants or participants_for("began to load a checkpoint", {}))
