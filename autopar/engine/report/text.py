"""The report of a plan as text and data: its predicted cost, and its shardings under the user's names."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..passes.loop_phases import loop_of
from ..planner.cost.cost_model import CostModel
from ..planner.cost.dispatch import event_seconds, idle_seconds
from ..planner.memory.fitted_plan import FittedPlan
from ..planner.pipeline.plan import Plan
from ..sharding.plan import ShardingPlan
from ..util.formatting import counted, size_text, table, time_text
from .inventory import (
    Collectives,
    Placed,
    State,
    Tensors,
    axes_text,
    bytes_sent,
    folded_collectives,
    folded_tensors,
    folded_transfers,
    most_held,
    placed_state,
)
from .overview import Overview

_COLLECTIVES_SHOWN = 12


class Report:
    """A plan's figures and tables. Times and sizes are those of the busiest rank."""

    schedule: Sequence[Sequence[Any]] = ()
    """For a pipeline, what each stage does when."""

    def __init__(self, plan: ShardingPlan) -> None:
        self.plan = plan = plan if isinstance(plan, FittedPlan) else FittedPlan.of(plan)
        self.peak_memory, self.peak_bytes, self.memory_limit = (
            plan.peak_memory,
            plan.peak_bytes,
            plan.memory_limit,
        )
        self.graph, self.devices, self.shape = plan.original, plan.mesh.size, plan.mesh.shape
        self.search_seconds, self.recomputed = plan.search_seconds, len(plan.recomputed)
        self.preset_fallback = plan.preset_fallback
        self.micro_batches = loop.count if (loop := loop_of(plan.graph)) else 1
        self.collectives = [
            reshard for reshard in self.peak_memory.spmd_graph.reshards if reshard.step.is_collective
        ]
        self.transfers = folded_transfers(plan, self._model)
        self.comm_bytes = sum(map(bytes_sent, self.collectives)) + sum(x.bytes_sent for x in self.transfers)
        self.comm_seconds = sum(map(self._model.event_seconds, self.collectives), 0.0)
        self.comm_seconds += sum(each.seconds for each in self.transfers)
        if plan.mesh.size > 1:
            self.step_seconds = plan.seconds + idle_seconds(self.peak_memory, self._model, plan.mesh.size)
        else:  # One device needs no search, so nothing has costed its plan yet.
            self.step_seconds = sum(self.event_seconds, 0.0)
        self.lower_bound = plan.lower_bound if plan.mesh.size > 1 or plan.recomputed else self.step_seconds

    @functools.cached_property
    def overview(self) -> Overview:
        return Overview(Plan.unstaged(self.plan), self.step_seconds)

    @functools.cached_property
    def memory_split(self) -> dict[str, int]:
        """The peak's bytes of weights, gradients, optimizer state and activations."""
        return self.peak_memory.split(self.peak_bytes)._asdict()

    @functools.cached_property
    def event_seconds(self) -> list[float]:
        """The time of each of `peak_memory.events`."""
        return event_seconds(self.peak_memory, self._model)

    @functools.cached_property
    def _model(self) -> CostModel:
        return CostModel(self.plan.graph, self.plan.cluster)

    @functools.cached_property
    def state(self) -> State:
        return placed_state(self.plan.graph, self.plan.state_shardings)

    @property
    def fits(self) -> bool:
        return self.memory_limit is None or self.peak_bytes <= self.memory_limit

    @functools.cached_property
    def folded_parameters(self) -> list[Tensors]:
        return folded_tensors(self.state.parameters, self.state.parameters)

    @functools.cached_property
    def folded_optimizer_state(self) -> list[Tensors]:
        return folded_tensors(self.state.optimizer, self.state.parameters)

    @functools.cached_property
    def folded_collectives(self) -> list[Collectives]:
        """The costliest first."""
        found = folded_collectives(self.plan, self.collectives, self._model.event_seconds)
        return sorted([*found, *self.transfers], key=lambda group: -group.seconds)

    def figures(self) -> dict[str, Any]:
        """The figures by which plans are compared."""
        return {
            "mesh": list(self.shape),
            "step_seconds": self.step_seconds,
            "comm_seconds": self.comm_seconds,
            "comm_bytes": self.comm_bytes,
            "peak_bytes": self.peak_bytes,
            "fits": self.fits,
            "recomputed_operations": self.recomputed,
            "stages": self.stages(),
            "schedule": self.overview.plan.schedule.name,
            "chunks": self.overview.plan.schedule.chunks,
        }

    def stages(self) -> list[dict[str, Any]]:
        return [self._stage(self.plan, 0, self.step_seconds, 1)]

    def stage_parameters(self) -> list[list[str]]:
        return [[each.name for each in self.state.parameters]]

    @staticmethod
    def _stage(plan: FittedPlan, index: int, busy_seconds: float, in_flight: int) -> dict[str, Any]:
        return {
            "first_rank": index * plan.mesh.size,
            "devices": plan.mesh.size,
            "mesh": list(plan.mesh.shape),
            "busy_seconds": busy_seconds,
            "in_flight": in_flight,
            "peak_bytes": plan.peak_bytes,
            "recomputed_operations": sum(node.tags.is_remat for node in plan.graph.nodes),
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "devices": self.devices,
            **self.figures(),
            **self.overview.to_dict(),
            "memory_bytes": self.memory_split,
            "micro_batches": self.micro_batches,
            "stages": [
                {**stage, "parameters": names}
                for stage, names in zip(self.stages(), self.stage_parameters(), strict=True)
            ],
            "lower_bound_seconds": self.lower_bound,
            "memory_limit_bytes": self.memory_limit,
            "search_seconds": self.search_seconds,
            "parameters": {each.name: list(each.sharding.slices) for each in self.state.parameters},
            "optimizer_state": {each.name: list(each.sharding.slices) for each in self.state.optimizer},
            "collectives": [{**each._asdict(), "axes": list(each.axes)} for each in self.folded_collectives],
        }

    def mesh_text(self, times: str = "x") -> str:
        return f" {times} ".join(map(str, self.shape))

    def schedule_text(self) -> str:
        return f"{self.micro_batches} micro-batches, one after another" if self.micro_batches > 1 else ""

    def strategy_text(self) -> str:
        return self.preset_fallback and f"auto, since {self.preset_fallback}"

    def stage_table(self) -> str:
        return ""

    def bound_text(self) -> str:
        if not self.lower_bound:
            return "no lower bound is known"
        gap = max(0.0, self.step_seconds / self.lower_bound - 1)
        return f"{gap:.1%} above the cost model's lower bound, {time_text(self.lower_bound)}"

    def limit_text(self) -> str:
        if self.memory_limit is None:
            return "no limit"
        return f"{'within' if self.fits else 'over'} the limit of {size_text(self.memory_limit)}"

    def recomputation_text(self) -> str:
        count = self.recomputed
        return f"{counted(count, 'operation')} recomputed for the backward pass" if count else ""

    def among(self, group: Collectives) -> str:
        mesh = self.plan.mesh
        axes = f" ({axes_text(group.axes)})"
        return f"{mesh.extent(group.axes)}{axes if len(mesh.shape) > 1 else ''}"

    def costliest(self) -> tuple[list[Collectives], str]:
        """Some of the collectives, and a sentence on the rest."""
        shown, rest = (
            self.folded_collectives[:_COLLECTIVES_SHOWN],
            self.folded_collectives[_COLLECTIVES_SHOWN:],
        )
        calls, seconds = sum(each.calls for each in rest), sum(each.seconds for each in rest)
        return (
            shown,
            f"Not shown: {counted(calls, 'more call')}, {time_text(seconds)} in all." if rest else "",
        )

    def summary(self) -> str:
        plan = self.plan
        caveat = "" if plan.is_exact or self.lower_bound else " (the graph is too wide to search exactly)"
        kinds = Counter[str]()
        for reshard in self.collectives:
            kinds[reshard.step.kind.value] += reshard.tags.trip_count
        for each in self.transfers:
            kinds[each.kind] += each.calls
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        memory = f"{size_text(self.peak_bytes)} at the peak, {self.limit_text()}"
        overview = self.overview
        is_named = self.devices > 1 and overview.nearest.is_exact and plan.axes
        rates = ", ".join(filter(None, [overview.rate_text(), overview.mfu_text()]))
        lines = {
            "batch": overview.batch_text(),
            "layout": overview.layout_text() if self.devices > 1 else "",
            "throughput": "; ".join(filter(None, [rates, overview.cost_text()])),
            "predicted": f"{time_text(self.step_seconds)} a step, {time_text(self.comm_seconds)} of it "
            f"communicating; {self.bound_text()}",
            "memory": "; ".join(filter(None, [memory, self.recomputation_text()])),
            "at the peak": ", ".join(f"{part} {size_text(size)}" for part, size in self.memory_split.items()),
            "mesh": self.mesh_text() + (f" ({', '.join(plan.axes)})" if is_named else ""),
            "strategy": self.strategy_text(),
            "schedule": self.schedule_text(),
            "parameters": _holdings(self.state.parameters),
            "optimizer": _holdings(self.state.optimizer),
            "collectives": f"{counts or 'none'}; a device sends {size_text(self.comm_bytes)}",
        }
        heading = f"Plan for {overview.hardware_text()}, found in {time_text(self.search_seconds)}{caveat}"
        return "\n".join([heading, *(f"  {label:13}{text}" for label, text in lines.items() if text)])

    def __str__(self) -> str:
        plan, graph = self.plan, self.plan.graph
        ends = [
            Placed(f"{role} {index}", value.type, sharding)
            for role, values, shardings in (
                ("input", graph.inputs, plan.input_shardings),
                ("output", graph.outputs, plan.output_shardings),
            )
            for index, (value, sharding) in enumerate(zip(values, shardings, strict=True))
        ]
        shown, rest = self.costliest()
        collectives = [
            (
                *(each.kind, self.among(each), each.name or each.type),
                *(str(each.calls), size_text(each.bytes_sent), time_text(each.seconds), each.place),
            )
            for each in shown
        ]
        header = ("collective", "among", "of", "calls", "sends", "time", "for")
        parts = [
            self.summary(),
            self.overview.settings and f"Settings for {self.overview.framework}:\n{self.overview.settings}",
            self.stage_table(),
            _shardings("tensor", [*folded_tensors(ends, ()), *self.folded_parameters]),
            _shardings("optimizer state", self.folded_optimizer_state),
            f"{table(header, collectives)}\n{rest}".strip(),
        ]
        return "\n\n".join(filter(None, parts))


def _holdings(tensors: Sequence[Placed]) -> str:
    if not tensors:
        return ""
    sharded = sum(not each.sharding.is_replicated for each in tensors)
    held, whole = most_held(tensors), sum(each.type.nbytes for each in tensors)
    count = counted(len(tensors), "tensor")
    return f"{sharded} of {count} sharded; a device holds {size_text(held)} of {size_text(whole)}"


def _shardings(heading: str, groups: Sequence[Tensors]) -> str:
    rows = [
        (group.name, str(group.members[0].type), group.members[0].sharding_text, size_text(group.held_bytes))
        for group in groups
    ]
    return table((heading, "type", "layout", "a device holds"), rows)
