"""A pipeline: a graph cut into stages, and a plan for each on its own ranks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...ir.graph import Graph
from ...sharding.sharding import Sharding
from ..memory.fitted_plan import FittedPlan
from .split import Split
from .stage_assignment import is_everywhere

ENDS = ("inputs", "state", "outputs")


class StateConstraints(NamedTuple):
    """How a graph must take its Parameters, since other graphs have chosen that."""

    shardings: tuple[Sharding | None, ...]
    stages: int = 1
    owner_stages: tuple[int | None, ...] = ()
    """With several stages, that of each Parameter. Its sharding is then among that stage's ranks."""

    def holds_weights(self, graph: Graph) -> bool:
        """Whether it binds more than scalars, such as the key of random numbers, which all models share."""
        return not all(map(is_everywhere, itertools.compress(graph.state, self.shardings)))


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Stage `s` has the ranks from `s * ranks_per_stage` on."""

    split: Split
    preferred_stages: Sequence[int]
    """From which the split can be made again."""
    representatives: Sequence[int]
    """For each stage, the first that is like it."""
    found: Mapping[int, FittedPlan]
    """The plans of those."""
    search_seconds: float = 0.0
    lower_bound: float = 0.0
    """The time of its passes, if all devices shared them perfectly."""
    lowered_bytes: int | None = None
    """What a program needs on the fullest device, if all have been lowered."""

    @property
    def ranks_per_stage(self) -> int:
        return self.found[0].mesh.size

    @property
    def devices(self) -> int:
        return self.ranks_per_stage * len(self.representatives)

    @functools.cached_property
    def plan(self) -> Callable[[int], FittedPlan]:
        """That of a stage, on its own graph."""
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
        return self.lowered_bytes or self.fullest.peak_bytes

    def but(self, **findings: Any) -> Pipeline:
        changed = replace(self, **findings)
        vars(changed).update({} if "found" in findings else {"plan": self.plan})
        return changed

    def shardings(self, end: str) -> list[list[Sharding | None]]:
        """For each tensor at one of the ENDS, its sharding on each stage that has it."""
        shardings: list[list[Sharding | None]] = [
            [None] * len(self.representatives) for _ in getattr(self.split.graph, end)
        ]
        for index, (stage, representative) in enumerate(
            zip(self.split.stages, self.representatives, strict=True)
        ):
            plan = self.found[representative].as_fed
            own = plan.input_shardings, plan.state_shardings, plan.output_shardings
            for place, sharding in zip(getattr(stage, end), own[ENDS.index(end)], strict=True):
                shardings[place][index] = sharding
        return shardings

    def to_choices(self) -> dict[str, Any]:
        """All but the graph, as plain data for JSON."""
        return {
            "preferred_stages": list(self.preferred_stages),
            "warmup_depth": self.split.warmup_depth,
            "representatives": list(self.representatives),
            "stages": [
                self.found[representative].to_choices() | {"search_seconds": 0}
                for representative in sorted(self.found)
            ],
            "search_seconds": self.search_seconds,
            "lower_bound": self.lower_bound,
        }


AnyPlan = FittedPlan | Pipeline
