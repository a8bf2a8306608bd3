"""The plan file's format. It names Parameters and ops, so a file outlasts changes to the graph and the engine."""

import json
import math
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from ..ir.graph import Graph, Value
from ..ir.origin import user_line
from ..ir.primitives.attention import Attention
from ..ir.primitives.fused_scores import FusedAttention
from ..ir.types import Shape
from ..passes.loop_phases import phased
from ..passes.simplify import canonicalize
from ..planner.pipeline.plan import Plan, StateConstraints
from ..planner.pipeline.stage_assignment import is_everywhere
from ..sharding.sharding import Mesh, Sharding
from ..util.atomic_write import write_atomically
from ..util.toml import SettingsError, convert
from .op_calls import OpCall, Slices, can_be_constrained, numbered, op_calls, operand_slices, with_constraints

FORMAT = "autopar plan"
VERSION = 3
"""Version 3 added `ranks`. Version 2 added stages, and names a fused attention as one op, not the ops inside it."""
SIZE_LIMIT = 32 << 20

Natural = Annotated[int, msgspec.Meta(ge=0)]
Count = Annotated[int, msgspec.Meta(ge=1)]


class _Parameter(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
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
    def of(value: Value, sharding: Sharding, stage: int, stages: int) -> "_Parameter":
        axes, granules = (
            tuple(dim.axes for dim in sharding.dims),
            tuple(dim.block_size for dim in sharding.dims),
        )
        mesh = sharding.mesh
        return _Parameter(value.shape, sharding.slices, mesh.shape, axes, granules, stage, stages, mesh.ranks)

    def sharding(self) -> Sharding:
        sharding = Sharding.replicated(Mesh(self.mesh, self.ranks), len(self.shape))
        for dimension, axes in enumerate(self.axes):
            for axis in axes:
                sharding = sharding.split(self.shape, dimension, axis, self.granules[dimension])
        return sharding


class _Op(msgspec.Struct, forbid_unknown_fields=True):
    shapes: tuple[tuple[Natural, ...], ...]
    slices: tuple[tuple[Count, ...], ...]

    def __post_init__(self) -> None:
        if list(map(len, self.shapes)) != list(map(len, self.slices)):
            raise ValueError("'slices' should have a count for each dimension of each of 'shapes'")


class _Contents(msgspec.Struct, omit_defaults=True):
    format: str
    version: int
    devices: Count
    parameters: dict[str, _Parameter]
    ops: dict[str, _Op]
    schedule: Literal["1f1b", "interleaved", "zero_bubble"] = "1f1b"
    """That of the training graph. Its chunks follow from the Parameters' stages."""


class PlanFile:
    """A plan file to load or to save. It is read once, and collects the plans of all the job's graphs."""

    def __init__(self, path: str | os.PathLike[str], *copies: str | os.PathLike[str]) -> None:
        self.path, *self._copies = (Path(each).expanduser() for each in (path, *copies))
        self._contents: _Contents | None = None
        self._has_fitted = False

    def save(self, plan: Plan) -> None:
        """Add the plan to those of the job's other graphs, and write the file."""
        plans, graph, devices = list(map(plan.stage_plan, range(plan.stage_count))), plan.graph, plan.devices
        if self._contents is None or self._contents.devices != devices:
            self._contents = _Contents(FORMAT, VERSION, devices, {}, {})
        if graph.has_backward_pass:
            self._contents = msgspec.structs.replace(self._contents, schedule=plan.schedule.name)
        names = {graph.state[index]: name for name, index in _parameters(graph).items()}
        ops = {call.tags.call: call.name for call in op_calls(graph)}
        for stage, own in enumerate(plans):
            for value, sharding in zip(own.graph.state, own.state_shardings, strict=True):
                if value in names and not (len(plans) > 1 and is_everywhere(value)):
                    self._contents.parameters[names[value]] = _Parameter.of(
                        value, sharding, stage, len(plans)
                    )
            calls = operand_slices(own)
            for (call, slices), is_plain in zip(
                calls.items(), can_be_constrained(own, list(calls)), strict=True
            ):
                self._contents.ops.pop(name := ops.get(call.tags.call, ""), None)
                if is_plain and name:
                    self._contents.ops[name] = _Op(
                        tuple(value.shape for value in call.operands), tuple(slices)
                    )
        for path in (self.path, *self._copies):
            _write(path, self._contents)

    def apply(
        self, graph: Graph, captured: Graph, given: StateConstraints, devices: int
    ) -> tuple[Graph, StateConstraints]:
        """The graph with the file's sharding constraints, and `given` completed with its shardings and stages.

        `captured` is the graph before it was simplified.
        """
        contents = self._contents = self._contents or _read(self.path)
        indices = _as_saved(_parameters(graph), contents)
        if misfit := _misfit(
            contents, {name: graph.state[index] for name, index in indices.items()}, devices
        ):
            message = f"{self.path}: this plan {misfit}"
            if not self._has_fitted:
                raise SettingsError(f"{message}. Save a plan for this job, or unset strategy_ckpt_load_file.")
            # The file fitted an earlier graph, so this is another network of the same job.
            warnings.warn_explicit(
                f"{message}, so this graph is planned without it", UserWarning, *user_line()
            )
            return graph, given
        self._has_fitted |= bool(indices)
        entries = {indices[name]: entry for name, entry in contents.parameters.items() if name in indices}
        stages = max((entry.stages for entry in entries.values()), default=given.stages)
        if stages != given.stages:
            if given.holds_weights(graph):  # The weights have since been trained in other stages.
                return graph, given
            given = StateConstraints((None,) * len(graph.state))
        shardings, owner_stages = list(given.shardings), list(given.owner_stages or [None] * len(graph.state))
        for index, entry in entries.items():
            if entry.stages == stages and not shardings[index]:
                shardings[index], owner_stages[index] = entry.sharding(), entry.stage
        ops = {_without_classes(name): entry for name, entry in contents.ops.items()} | contents.ops
        if contents.version == 1:
            ops = _ops_from_version_1(ops, graph, captured)
        constrained = dict(
            found
            for call in op_calls(graph)
            if not call.is_constrained and (found := _saved_slices(call, ops))
        )
        return phased(with_constraints(graph, constrained)), StateConstraints(
            tuple(shardings), stages, tuple(owner_stages) * (stages > 1), contents.schedule
        )


def saved_shardings(path: str | os.PathLike[str]) -> dict[str, tuple[Shape, Sharding]]:
    """The whole shape and the sharding of each Parameter in a plan file."""
    parameters = _read(Path(path).expanduser()).parameters
    return {name: (saved.shape, saved.sharding()) for name, saved in parameters.items()}


def saved_devices(path: str | os.PathLike[str]) -> int:
    return _read(Path(path).expanduser()).devices


def merge_plan_files(sources: Sequence[Path], target: Path) -> None:
    """Write one file with the entries of all the sources. Where two have an entry, the first counts."""
    merged, *others = map(_read, sources)
    for path, other in zip(sources[1:], others, strict=True):
        if (other.devices, other.version) != (merged.devices, merged.version):
            raise SettingsError(f"{path} and {sources[0]} are plans of different jobs")
        merged.parameters, merged.ops = other.parameters | merged.parameters, other.ops | merged.ops
    _write(target, merged)


def _write(path: Path, contents: _Contents) -> None:
    try:
        write_atomically(path.resolve(), [_text(contents).encode()])
    except OSError as error:
        raise SettingsError(f"{path}: the plan can't be saved: {error.strerror}") from None


def _without_classes(name: str) -> str:
    return re.sub(r"-\w+/", "/", name)


def _entry(name: str, ops: dict[str, _Op]) -> _Op | None:
    """An op's entry, though a Cell's class has been renamed, or the op has replaced attention written by hand."""
    names = name, _without_classes(name), _without_classes(name).replace("scaled_dot_product_", "")
    return next((ops[each] for each in names if each in ops), None)


def _saved_slices(call: OpCall, ops: dict[str, _Op]) -> tuple[OpCall, Sequence[Slices]] | None:
    """The call, with the operands that the file constrains, and their slices."""
    if not (saved := _entry(call.name, ops)):
        return None
    shapes = tuple(value.shape for value in call.operands)
    if shapes == saved.shapes:
        return call, saved.slices
    if any(isinstance(node.primitive, Attention) for node in call.nodes):
        # It was written by hand then, with other operands. The rest follows from the queries.
        call, shapes = replace(call, operands=dict([next(iter(call.operands.items()))])), shapes[:1]
    elif not len({*shapes}) == len(shapes) == len(saved.shapes):  # or else they may just be in another order
        return None
    if not {*shapes} <= {*saved.shapes}:
        return None
    return call, [saved.slices[saved.shapes.index(shape)] for shape in shapes]


def _ops_from_version_1(ops: dict[str, _Op], graph: Graph, captured: Graph) -> dict[str, _Op]:
    """A version-1 file's ops under their names in `graph`, without those that a fused attention has absorbed.

    Fusion renumbers the later calls in a Cell: after attention's two matmuls, "MatMul#6" becomes "MatMul#4".
    """
    fused = {node.tags.call for node in graph.nodes if isinstance(node.primitive, FusedAttention)}
    if not fused:
        return ops
    unfused = {call.tags.call: _entry(call.name, ops) for call in op_calls(canonicalize(captured))}
    return {
        call.name: saved
        for call in op_calls(graph)
        if call.tags.call not in fused and (saved := unfused.get(call.tags.call))
    }


def _parameters(graph: Graph) -> dict[str, int]:
    """The index in the state of each named Parameter."""
    indices = [index for index, value in enumerate(graph.state) if value.name]
    return dict(zip(numbered([graph.state[index].name for index in indices]), indices, strict=True))


def _as_saved(indices: dict[str, int], contents: _Contents) -> dict[str, int]:
    """The same by the file's names. Release 0.1 had no "bn2d" in them, and always had a CellList's attribute."""
    former: dict[str, list[str]] = {}
    for saved in contents.parameters.keys() - indices.keys():
        if (short := re.sub(r"[^.]+\.(?=\d+\.)", "", saved, count=1)) != saved:
            former.setdefault(short, []).append(saved)

    def saved_name(name: str) -> str:
        plain = name.replace("bn2d.", "")
        options = [name] if name in contents.parameters else former.get(plain, [plain])
        return options[0] if len(options) == 1 and options[0] not in indices else name

    return {saved_name(name): index for name, index in indices.items()}


def _misfit(contents: _Contents, parameters: dict[str, Value], devices: int) -> str | None:
    if contents.devices != devices:
        return f"is for {contents.devices} devices, but device_num is {devices}"
    for name, value in parameters.items():
        if (saved := contents.parameters.get(name)) and saved.shape != value.shape:
            return f"is for another model: its '{name}' has shape {saved.shape}, not {value.shape}"
    # Any two models may have a step count and a learning rate in common.
    weights = [name for name, value in parameters.items() if value.type.size > 1]
    if weights and contents.parameters.keys().isdisjoint(weights):
        return f"is for another model: it has none of this one's Parameters, such as '{weights[0]}'"
    return None


def _text(contents: _Contents) -> str:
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


def _read(path: Path) -> _Contents:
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
    for section, kind in (("parameters", _Parameter), ("ops", _Op)):
        for name, entry in table[section].items() if isinstance(table.get(section), dict) else ():
            try:
                table[section][name] = msgspec.convert(entry, kind)
            except msgspec.ValidationError as error:
                raise SettingsError(f"{path}: {section}: '{name}': {error}") from None
    contents = convert(table, _Contents, str(path))
    for name, parameter in contents.parameters.items():
        if math.prod(parameter.mesh) * parameter.stages != contents.devices:
            raise SettingsError(
                f"{path}: parameters: '{name}': 'mesh' should have {contents.devices // parameter.stages} devices"
            )
    return contents
