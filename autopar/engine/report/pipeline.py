"""The report of a plan with several pipeline stages."""

import functools
from dataclasses import replace
from typing import Any

from ..ir.primitives.pipeline import Receive, Send
from ..planner.cost.micro_batches import traffic_seconds
from ..planner.memory.fitted_plan import FittedPlan
from ..planner.pipeline.plan import Plan
from ..planner.pipeline.simulate import Span
from ..planner.pipeline.timing import timeline
from ..sharding.layout import Framework
from ..util.formatting import size_text, table, time_text
from .inventory import State, placed_state
from .overview import DEFAULT_TOKENS, Overview
from .text import Report


def report_of(plan: Plan, total_tokens: int = DEFAULT_TOKENS, framework: Framework | None = None) -> Report:
    if plan.stage_count > 1:
        report: Report = PipelineReport(plan)
    else:
        report = Report(plan.stage_plan(0).annotated(search_seconds=plan.search_seconds))
    report.overview = replace(report.overview, total_tokens=total_tokens, framework=framework)
    return report


class PipelineReport(Report):
    """A pipeline's Report. Its `plan`, and so its collectives and its memory over time, are the fullest stage's."""

    def __init__(self, pipeline: Plan) -> None:
        super().__init__(pipeline.fullest)
        self.pipeline, self.graph, self.devices = pipeline, pipeline.split.graph, pipeline.devices
        self.shape = (len(pipeline.representatives), *self.shape)
        self.schedule: list[list[Span]] = timeline(pipeline)
        self.step_seconds = max(spans[-1].end for spans in self.schedule)
        self.peak_bytes, self.search_seconds = pipeline.peak_bytes, pipeline.search_seconds
        self.lower_bound = pipeline.lower_bound
        self.preset_fallback = max(plan.preset_fallback for plan in pipeline.found.values())
        self.recomputed = max(stage["recomputed_operations"] for stage in self.stages())
        self.comm_seconds, self.comm_bytes = max(map(_communication, pipeline.found.values()))

    @functools.cached_property
    def overview(self) -> Overview:
        return Overview(self.pipeline, self.step_seconds)

    @functools.cached_property
    def state(self) -> State:
        """The state of all stages. A scalar, which every stage holds, counts with the first."""
        shardings = self.pipeline.shardings("state")
        owner_stages = [next(stage for stage, sharding in enumerate(each) if sharding) for each in shardings]
        stages = {
            value.name: owner_stage for value, owner_stage in zip(self.graph.state, owner_stages, strict=True)
        }
        placed = placed_state(self.graph, [next(filter(None, each)) for each in shardings])
        return State(*([each._replace(stage=stages[each.name]) for each in group] for group in placed))

    def stages(self) -> list[dict[str, Any]]:
        pipeline = self.pipeline
        rows = zip(pipeline.representatives, self.schedule, pipeline.split.in_flight, strict=True)
        return [
            self._stage(
                pipeline.found[representative],
                index,
                sum(span.end - span.start for span in spans),
                in_flight_count,
            )
            for index, (representative, spans, in_flight_count) in enumerate(rows)
        ]

    def stage_parameters(self) -> list[list[str]]:
        names: list[list[str]] = [[] for _ in self.schedule]
        for each in self.state.parameters:
            names[each.stage].append(each.name)
        return names

    def mesh_text(self, times: str = "x") -> str:
        shapes = dict.fromkeys(plan.mesh.shape for plan in self.pipeline.found.values())
        meshes = " or ".join(f" {times} ".join(map(str, shape)) for shape in shapes)
        return f"{len(self.pipeline.representatives)} stages of {meshes}"

    def schedule_text(self) -> str:
        busy = sum(span.end - span.start for spans in self.schedule for span in spans)
        idle = 1 - busy / (len(self.schedule) * self.step_seconds or 1)
        count = self.micro_batches
        batches = f"{count} micro-batch{'es' * (count > 1)}"
        return f"{self.pipeline.schedule}, {batches}; the stages wait for {idle:.1%} of the step"

    def stage_table(self) -> str:
        rows = [
            (
                str(index),
                " x ".join(map(str, stage["mesh"])),
                time_text(stage["busy_seconds"]),
                str(stage["in_flight"]),
                size_text(stage["peak_bytes"]),
                _span_of(names, self.pipeline.schedule.chunks),
            )
            for index, (stage, names) in enumerate(zip(self.stages(), self.stage_parameters(), strict=True))
        ]
        return table(("stage", "mesh", "busy", "in flight", "peak memory", "parameters"), rows)


def _span_of(names: list[str], chunks: int) -> str:
    span = " to ".join(dict.fromkeys(names[:1] + names[-1:]))
    return f"{chunks} chunks within {span}" if span and chunks > 1 else span


def _communication(plan: FittedPlan) -> tuple[float, int]:
    """A stage's seconds and bytes of communication, with its sends and receives."""
    report = Report(plan)
    seconds, nbytes = report.comm_seconds, report.comm_bytes
    for node, strategy in zip(plan.graph.nodes, plan.strategies, strict=True):
        if isinstance(node.primitive, Receive):
            seconds += node.tags.trip_count * traffic_seconds(node, strategy, plan.cluster)
        elif isinstance(node.primitive, Send):
            nbytes += node.tags.trip_count * strategy.inputs[0].most_bytes(node.inputs[0].type)
    return seconds, nbytes
