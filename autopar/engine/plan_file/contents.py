"""The plan file's JSON: what it holds, and how it is read, checked and written."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from ..ir.graph import Value
from ..sharding.layout import ParallelLayout, Recompute
from ..sharding.sharding import Mesh, Sharding
from ..util.atomic_write import write_atomically
from ..util.toml import SettingsError, convert

FORMAT = "autopar plan"
VERSION = 4
"""Version 4 added `schedule`, `layout` and `micro_batches`, and version 3 `ranks`. Version 2 added stages, and names a
fused attention as one op, not the ops inside it.
"""
SIZE_LIMIT = 32 << 20

Natural = Annotated[int, msgspec.Meta(ge=0)]
Count = Annotated[int, msgspec.Meta(ge=1)]


class SavedParameter(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    shape: tuple[Natural, ...]
    slices: tuple[Count, ...]
    mesh: tuple[Count, ...]
    axes: tuple[tuple[Natural, ...], ...]
    """For each dimension, the mesh axes that shard it."""
    granules: tuple[Count, ...]
    stage: Natural = 0
    stages: Count = 1
    """The number of stages, written only for a pipeline. `mesh` is then the stage's."""
    ranks: tuple[Natural, ...] = ()
    """The mesh's ranks, written only if they are out of order."""

    def __post_init__(self) -> None:
        if self.stage >= self.stages:
            raise ValueError("'stage' should be less than 'stages'")
        if self.ranks and (
            len(self.ranks) != math.prod(self.mesh) or sorted(self.ranks) != list(range(len(self.ranks)))
        ):
            raise ValueError("'ranks' should list each rank of 'mesh' once")
        used = [axis for axes in self.axes for axis in axes]
        if not len(self.shape) == len(self.slices) == len(self.axes) == len(self.granules):
            raise ValueError("'shape', 'slices', 'axes' and 'granules' should each have an item a dimension")
        if len(set(used)) < len(used) or any(axis >= len(self.mesh) for axis in used):
            raise ValueError("'axes' should name axes of 'mesh', each at most once")
        if self.slices != tuple(math.prod(self.mesh[axis] for axis in axes) for axes in self.axes):
            raise ValueError("'slices' should be the products of the sizes of 'mesh' along 'axes'")
        if any(size % granule for size, granule in zip(self.shape, self.granules, strict=True)):
            raise ValueError("'granules' should divide 'shape'")

    @staticmethod
    def of(value: Value, sharding: Sharding, stage: int, stages: int) -> "SavedParameter":
        axes, granules = (
            tuple(dim.axes for dim in sharding.dims),
            tuple(dim.block_size for dim in sharding.dims),
        )
        mesh = sharding.mesh
        return SavedParameter(
            value.shape, sharding.slices, mesh.shape, axes, granules, stage, stages, mesh.ranks
        )

    def sharding(self) -> Sharding:
        sharding = Sharding.replicated(Mesh(self.mesh, self.ranks), len(self.shape))
        for dimension, axes in enumerate(self.axes):
            for axis in axes:
                sharding = sharding.split(self.shape, dimension, axis, self.granules[dimension])
        return sharding


class SavedOp(msgspec.Struct, forbid_unknown_fields=True):
    shapes: tuple[tuple[Natural, ...], ...]
    slices: tuple[tuple[Count, ...], ...]

    def __post_init__(self) -> None:
        if list(map(len, self.shapes)) != list(map(len, self.slices)):
            raise ValueError("'slices' should have a count for each dimension of each of 'shapes'")


class SavedLayout(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Data parallelism has the rest of a stage's devices."""

    tensor: Count
    context: Count
    expert: Count
    zero: Annotated[int, msgspec.Meta(ge=0, le=3)]
    recompute: Recompute | None = None
    """Written only if a mode was asked for. Otherwise the memory limit decides anew."""

    def pins(self) -> ParallelLayout:
        return ParallelLayout(**msgspec.structs.asdict(self))


class Contents(msgspec.Struct, omit_defaults=True):
    format: str
    version: int
    devices: Count
    parameters: dict[str, SavedParameter]
    ops: dict[str, SavedOp]
    schedule: Literal["1f1b", "interleaved", "zero_bubble"] = "1f1b"
    """That of the training graph. Its chunks follow from the Parameters' stages."""
    layout: SavedLayout | None = None
    """That of the training graph's stages, if they follow one."""
    micro_batches: Count | None = None


def write(path: Path, contents: Contents) -> None:
    try:
        write_atomically(path.resolve(), [_text(contents).encode()])
    except OSError as error:
        raise SettingsError(f"{path}: the plan can't be saved: {error.strerror}") from None


def _text(contents: Contents) -> str:
    """JSON with a line for each Parameter and op."""

    def written(item: Any) -> str:
        if not isinstance(item, dict):
            return json.dumps(item)
        lines = (f"\n    {json.dumps(name)}: {json.dumps(entry)}" for name, entry in item.items())
        return f"{{{','.join(lines)}\n  }}"

    parts = (f'\n  "{key}": {written(item)}' for key, item in msgspec.to_builtins(contents).items())
    return f"{{{','.join(parts)}\n}}\n"


def _without_repeats(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, item in pairs:
        if key in table and table[key] != item:
            raise ValueError(f"the key '{key}' comes twice, with different values")
        table[key] = item
    return table


def read(path: Path) -> Contents:
    try:
        with path.open("rb") as file:
            data = file.read(SIZE_LIMIT + 1)
        if len(data) > SIZE_LIMIT:
            raise ValueError(f"it has more than {SIZE_LIMIT:,} bytes")
        table = json.loads(data, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise SettingsError(f"{path}: the plan can't be loaded: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path}: not a plan in autopar's JSON format, or damaged: {error}") from None
    if not isinstance(table, dict) or table.get("format") != FORMAT:
        raise SettingsError(f"{path}: not a plan: one has the key 'format', with the value '{FORMAT}'")
    if table.get("version") not in range(1, VERSION + 1):
        raise SettingsError(
            f"{path}: version is {table.get('version')!r}, but this release of autopar reads versions 1 to {VERSION}"
        )
    # Entry by entry, so that an error names the one that is wrong.
    for section, kind in (("parameters", SavedParameter), ("ops", SavedOp)):
        for name, entry in table[section].items() if isinstance(table.get(section), dict) else ():
            try:
                table[section][name] = msgspec.convert(entry, kind)
            except msgspec.ValidationError as error:
                raise SettingsError(f"{path}: {section}: '{name}': {error}") from None
    contents = convert(table, Contents, str(path))
    if contents.layout and (why := contents.layout.pins().misfit(contents.devices)):
        raise SettingsError(f"{path}: layout: {why}")
    for name, parameter in contents.parameters.items():
        if math.prod(parameter.mesh) * parameter.stages != contents.devices:
            raise SettingsError(
                f"{path}: parameters: '{name}': 'mesh' should have {contents.devices // parameter.stages} devices"
            )
    return contents
