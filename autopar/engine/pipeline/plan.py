"""A pipeline: a graph cut into stages, and a plan for each on its own ranks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..ir.graph import Graph
from ..planner import FittedPlan, Layout
from .splitting import Split
from .staging import is_everywhere

ENDS = ("inputs", "state", "outputs")


class Binding(NamedTuple):
    """How a graph must take its Parameters, since other graphs have chosen that."""

    layouts: tuple[Layout | None, ...]
    stages: int = 1
    homes: tuple[int | None, ...] = ()
    """With several stages, that of each Parameter. Its layout is then among that stage's ranks."""

    def holds_weights(self, graph: Graph) -> bool:
        """Whether it binds more than scalars, such as the key of random numbers, which all models share."""
        return not all(map(is_everywhere, itertools.compress(graph.state, self.layouts)))


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Stage `s` has the ranks from `s * width` on."""

    split: Split
    wishes: Sequence[int]
    """From which the split can be made again."""
    leaders: Sequence[int]
    """For each stage, the first that is like it."""
    found: Mapping[int, FittedPlan]
    """The plans of those."""
    search_seconds: float = 0.0
    lower_bound: float = 0.0
    """The time of its passes, if all devices shared them perfectly."""
    lowered_bytes: int | None = None
    """What a program needs on the fullest device, if all have been lowered."""

    @property
    def width(self) -> int:
        return self.found[0].mesh.size

    @property
    def devices(self) -> int:
        return self.width * len(self.leaders)

    @functools.cached_property
    def plan(self) -> Callable[[int], FittedPlan]:
        """That of a stage, on its own graph."""
        choices = functools.cache(lambda leader: self.found[leader].to_choices())
        return functools.cache(
            lambda stage: (
                self.found.get(stage)
                or FittedPlan.from_choices(self.split.stages[stage].graph, choices(self.leaders[stage]))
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

    def layouts(self, end: str) -> list[list[Layout | None]]:
        """For each tensor at one of the ENDS, its layout on each stage that has it."""
        layouts: list[list[Layout | None]] = [
            [None] * len(self.leaders) for _ in getattr(self.split.graph, end)
        ]
        for index, (stage, leader) in enumerate(zip(self.split.stages, self.leaders, strict=True)):
            plan = self.found[leader].as_fed
            own = plan.input_layouts, plan.state_layouts, plan.output_layouts
            for place, layout in zip(getattr(stage, end), own[ENDS.index(end)], strict=True):
                layouts[place][index] = layout
        return layouts

    def to_choices(self) -> dict[str, Any]:
        """All but the graph, as plain data for JSON."""
        return {
            "wishes": list(self.wishes),
            "lead": self.split.lead,
            "leaders": list(self.leaders),
            "stages": [
                self.found[leader].to_choices() | {"search_seconds": 0} for leader in sorted(self.found)
            ],
            "search_seconds": self.search_seconds,
            "lower_bound": self.lower_bound,
        }


AnyPlan = FittedPlan | Pipeline
