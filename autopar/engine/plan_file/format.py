"""Saving a plan to a file, and following one. It names Parameters and ops, so it outlasts changes to the graph."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from ..ir.graph import Graph, Value
from ..ir.origin import user_line
from ..ir.primitives.attention import Attention
from ..ir.primitives.fused_scores import FusedAttention
from ..ir.types import Shape
from ..passes.loop_phases import loop_of, phased
from ..passes.simplify import canonicalize
from ..planner.memory.fitted_plan import FittedPlan
from ..planner.nearest_layout import pins_of
from ..planner.pipeline.plan import Plan, StateConstraints
from ..planner.pipeline.stage_assignment import is_everywhere
from ..sharding.sharding import Sharding
from ..util.toml import SettingsError
from .contents import FORMAT, VERSION, Contents, SavedLayout, SavedOp, SavedParameter, read, write
from .op_calls import OpCall, Slices, can_be_constrained, numbered, op_calls, operand_slices, with_constraints


class PlanFile:
    """A plan file to load or to save. It is read once, and collects the plans of all the job's graphs."""

    def __init__(self, path: str | os.PathLike[str], *copies: str | os.PathLike[str]) -> None:
        self.path, *self._copies = (Path(each).expanduser() for each in (path, *copies))
        self._contents: Contents | None = None
        self._has_fitted = False

    def save(self, plan: Plan) -> None:
        """Add the plan to those of the job's other graphs, and write the file."""
        plans, graph, devices = list(map(plan.stage_plan, range(plan.stage_count))), plan.graph, plan.devices
        if self._contents is None or self._contents.devices != devices:
            self._contents = Contents(FORMAT, VERSION, devices, {}, {})
        if graph.has_backward_pass:
            count = loop.count if (loop := loop_of(graph)) else 1
            self._contents = msgspec.structs.replace(
                self._contents, schedule=plan.schedule.name, layout=_layout_of(plans), micro_batches=count
            )
        names = {graph.state[index]: name for name, index in _parameters(graph).items()}
        ops = {call.tags.call: call.name for call in op_calls(graph)}
        for stage, own in enumerate(plans):
            for value, sharding in zip(own.graph.state, own.state_shardings, strict=True):
                if value in names and not (len(plans) > 1 and is_everywhere(value)):
                    self._contents.parameters[names[value]] = SavedParameter.of(
                        value, sharding, stage, len(plans)
                    )
            calls = operand_slices(own)
            for (call, slices), is_plain in zip(
                calls.items(), can_be_constrained(own, list(calls)), strict=True
            ):
                self._contents.ops.pop(name := ops.get(call.tags.call, ""), None)
                if is_plain and name:
                    self._contents.ops[name] = SavedOp(
                        tuple(value.shape for value in call.operands), tuple(slices)
                    )
        for path in (self.path, *self._copies):
            write(path, self._contents)

    def micro_batches(self) -> int | None:
        self._contents = self._contents or read(self.path)
        return self._contents.micro_batches

    def apply(
        self, graph: Graph, captured: Graph, given: StateConstraints, devices: int
    ) -> tuple[Graph, StateConstraints]:
        """The graph with the file's sharding constraints, and `given` completed with its shardings and stages.

        `captured` is the graph before it was simplified.
        """
        contents = self._contents = self._contents or read(self.path)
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
            tuple(shardings),
            stages,
            tuple(owner_stages) * (stages > 1),
            contents.schedule,
            contents.layout.pins() if contents.layout else None,
        )


def saved_shardings(path: str | os.PathLike[str]) -> dict[str, tuple[Shape, Sharding]]:
    """The whole shape and the sharding of each Parameter in a plan file."""
    parameters = read(Path(path).expanduser()).parameters
    return {name: (saved.shape, saved.sharding()) for name, saved in parameters.items()}


def saved_devices(path: str | os.PathLike[str]) -> int:
    return read(Path(path).expanduser()).devices


def merge_plan_files(sources: Sequence[Path], target: Path) -> None:
    """Write one file with the entries of all the sources. Where two have an entry, the first counts."""
    merged, *others = map(read, sources)
    for path, other in zip(sources[1:], others, strict=True):
        if (other.devices, other.version) != (merged.devices, merged.version):
            raise SettingsError(f"{path} and {sources[0]} are plans of different jobs")
        merged.parameters, merged.ops = other.parameters | merged.parameters, other.ops | merged.ops
    write(target, merged)


def _layout_of(stages: Sequence[FittedPlan]) -> SavedLayout | None:
    """The layout that all the stages follow, if there is one."""
    first, *others = set(map(pins_of, stages))
    if others or stages[0].mesh.size == 1 or not all(stage.follows_layout for stage in stages):
        return None
    return SavedLayout(**{name: getattr(first, name) for name in SavedLayout.__struct_fields__})


def _without_classes(name: str) -> str:
    return re.sub(r"-\w+/", "/", name)


def _entry(name: str, ops: dict[str, SavedOp]) -> SavedOp | None:
    """An op's entry, though a Cell's class has been renamed, or the op has replaced attention written by hand."""
    names = name, _without_classes(name), _without_classes(name).replace("scaled_dot_product_", "")
    return next((ops[each] for each in names if each in ops), None)


def _saved_slices(call: OpCall, ops: dict[str, SavedOp]) -> tuple[OpCall, Sequence[Slices]] | None:
    """The call, with the operands that the file constrains, and their slices."""
    if not (saved := _entry(call.name, ops)):
        return None
    shapes = tuple(value.shape for value in call.operands)
    if any(isinstance(node.primitive, Attention) for node in call.nodes):
        # The keys say whether it is a ring. The rest follows from the queries.
        count = 2 if shapes == saved.shapes and _keys_suit_queries(saved) else 1
        call, shapes = replace(call, operands=dict(list(call.operands.items())[:count])), shapes[:count]
        if count == 2:
            return call, saved.slices[:2]
    elif shapes == saved.shapes:
        return call, saved.slices
    elif not len({*shapes}) == len(shapes) == len(saved.shapes):  # or else they may just be in another order
        return None
    if not {*shapes} <= {*saved.shapes}:
        return None
    return call, [saved.slices[saved.shapes.index(shape)] for shape in shapes]


def _keys_suit_queries(attention: SavedOp) -> bool:
    """Whether the two are sliced alike in their batch and heads. A user may have edited only the queries."""
    if len(attention.slices) < 2:
        return False
    leading = (reversed(each[:-2]) for each in (*attention.slices[:2], attention.shapes[1]))
    return all(
        of_keys == (of_queries if size > 1 else 1)
        for of_queries, of_keys, size in zip(*leading, strict=False)
    )


def _ops_from_version_1(ops: dict[str, SavedOp], graph: Graph, captured: Graph) -> dict[str, SavedOp]:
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


def _as_saved(indices: dict[str, int], contents: Contents) -> dict[str, int]:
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


def _misfit(contents: Contents, parameters: dict[str, Value], devices: int) -> str | None:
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
