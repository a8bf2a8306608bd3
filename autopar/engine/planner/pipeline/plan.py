"""The planner's result: one or more pipeline stages, a sharding plan for each, and a schedule."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...ir.graph import Graph
from ...passes.remat import layer_of
from ...sharding.layout import ParallelLayout
from ...sharding.sharding import Sharding
from ...spmd.schedule import Schedule, Table
from ..cost.fusion_model import MATMULS
from ..memory.fitted_plan import FittedPlan
from .split import Split, Stage
from .stage_assignment import is_everywhere

ENDS = ("inputs", "state", "outputs")


class StateConstraints(NamedTuple):
    """The shardings and stages that a graph's Parameters already have, and that its plan must keep."""

    shardings: tuple[Sharding | None, ...]
    stages: int = 1
    owner_stages: tuple[int | None, ...] = ()
    """The stage of each Parameter, in a pipeline. Its sharding is then over that stage's ranks."""
    schedule: str | None = None
    """The name of the schedule that a plan file gives."""
    layout: ParallelLayout | None = None
    """And the layout of its stages."""

    def holds_weights(self, graph: Graph) -> bool:
        """Whether more than scalars are constrained. All models share some scalars, such as the random key."""
        return not all(map(is_everywhere, itertools.compress(graph.state, self.shardings)))


@dataclass(frozen=True, eq=False)
class Plan:
    """A plan for all devices. The stages have equally many ranks, in order; without a pipeline there is one stage."""

    split: Split
    preferred_stages: Sequence[int]
    """The preferred virtual stage of each forward node, from which the split can be rebuilt."""
    representatives: Sequence[int]
    """For each stage, the first stage with an equal graph."""
    found: Mapping[int, FittedPlan]
    """The sharding plan of each representative stage."""
    search_seconds: float = 0.0
    lower_bound: float = 0.0
    """The time of the forward and backward passes under perfect scaling."""

    @staticmethod
    def unstaged(plan: FittedPlan) -> Plan:
        split = Split(plan.original, [Stage.whole(plan.original)])
        return Plan(split, (), [0], {0: plan}, plan.search_seconds, plan.lower_bound)

    @property
    def graph(self) -> Graph:
        return self.split.graph

    @property
    def stage_count(self) -> int:
        return len(self.representatives)

    @property
    def ranks_per_stage(self) -> int:
        return self.found[0].mesh.size

    @property
    def devices(self) -> int:
        return self.ranks_per_stage * self.stage_count

    def stage_of(self, rank: int) -> int:
        return rank // self.ranks_per_stage

    def ranks(self, stage: int) -> range:
        return range(stage * self.ranks_per_stage, (stage + 1) * self.ranks_per_stage)

    @property
    def schedule(self) -> Schedule:
        return self.split.schedule

    @property
    def actions(self) -> Table:
        return self.split.actions

    def layers_per_chunk(self) -> list[int]:
        """The number of layers in each virtual stage. A layer that is cut counts where it begins."""
        first: dict[tuple[str, ...], int] = {}
        for stage, own in enumerate(self.split.stages):
            for node in own.graph.nodes:
                if (
                    not node.tags.backward
                    and isinstance(node.primitive, MATMULS)
                    and (layer := layer_of(node))
                ):
                    virtual = node.tags.part.chunk * self.stage_count + stage
                    first[layer] = min(first.get(layer, virtual), virtual)
        counts = Counter(first.values())
        return [counts[virtual] for virtual in range(self.stage_count * self.schedule.chunks)]

    @functools.cached_property
    def stage_plan(self) -> Callable[[int], FittedPlan]:
        """The sharding plan of a stage, on its own graph."""
        choices = functools.cache(lambda representative: self.found[representative].to_choices())
        return functools.cache(
            lambda stage: (
                self.found.get(stage)
                or FittedPlan.from_choices(
                    self.split.stages[stage].graph, choices(self.representatives[stage])
                )
            )
        )

    @property
    def fullest(self) -> FittedPlan:
        return max(self.found.values(), key=lambda plan: plan.peak_bytes)

    @property
    def peak_bytes(self) -> int:
        return self.fullest.peak_bytes

    def with_memory(self, needs: Sequence[int]) -> Plan:
        """The plan with the bytes that each rank's program needs, in place of the predictions."""
        most = dict.fromkeys(self.found, 0)
        for rank, nbytes in enumerate(needs):
            representative = self.representatives[self.stage_of(rank)]
            most[representative] = max(most[representative], nbytes)
        return replace(
            self,
            found={stage: plan.annotated(lowered_bytes=most[stage]) for stage, plan in self.found.items()},
        )

    def shardings(self, end: str) -> list[list[Sharding | None]]:
        """For each of the graph's inputs, state or outputs, as `end` says, its sharding on each stage that has it."""
        shardings: list[list[Sharding | None]] = [
            [None] * len(self.representatives) for _ in getattr(self.split.graph, end)
        ]
        for index, (stage, representative) in enumerate(
            zip(self.split.stages, self.representatives, strict=True)
        ):
            plan = self.found[representative].as_fed
            own = plan.input_shardings, plan.state_shardings, plan.output_shardings
            for position, sharding in zip(getattr(stage, end), own[ENDS.index(end)], strict=True):
                shardings[position][index] = sharding
        return shardings

    def to_choices(self) -> dict[str, Any]:
        """All but the graph, as plain data for JSON."""
        return {
            "preferred_stages": list(self.preferred_stages),
            "schedule": list(self.schedule),
            "representatives": list(self.representatives),
            "stages": [
                self.found[representative].to_choices() | {"search_seconds": 0}
                for representative in sorted(self.found)
            ],
            "search_seconds": self.search_seconds,
            "lower_bound": self.lower_bound,
        }
