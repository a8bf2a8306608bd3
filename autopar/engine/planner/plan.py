"""The planner's result."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from ..ir.graph import Graph, Value
from .cluster import Cluster
from .layout import Layout, Mesh
from .strategies import Strategy
from .uses import Pass

Stop = tuple[Value, Pass | None]
"""Where a value is resharded once for several readers, those of a pass or all, and where it waits for them."""

_FINDINGS = ("is_exact", "search_seconds", "memory_price", "seconds", "held_bytes", "lower_bound")


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """A layout for every value of `graph`, wherever it is made and wherever it is read."""

    graph: Graph
    mesh: Mesh
    cluster: Cluster
    input_layouts: tuple[Layout, ...]
    state_layouts: tuple[Layout, ...]
    """Those of the updates too."""
    output_layouts: tuple[Layout, ...]
    strategies: tuple[Strategy, ...]
    """One a node. A Constant's says nothing: it is made in each layout in which it is read."""
    stops: Mapping[Stop, Layout]
    is_exact: bool = True
    """Whether the search could prove that no plan on this mesh costs less."""
    search_seconds: float = 0.0
    memory_price: float = 0.0
    """Seconds a byte. The search minimized `seconds + memory_price * held_bytes`."""
    seconds: float = 0.0
    """Of a step, in the search's model."""
    held_bytes: int = 0
    """What the busiest rank holds at the step's peak: state, what the backward pass needs, and gradients."""
    lower_bound: float = 0.0
    """No plan on the meshes searched has a smaller `priced_seconds`."""

    @property
    def priced_seconds(self) -> float:
        return self.seconds + self.memory_price * self.held_bytes

    def to_choices(self) -> dict[str, Any]:
        """All but the graph, as plain data for JSON."""
        layouts: dict[Layout, int] = {}

        def numbered(group: Iterable[Layout]) -> list[int]:
            return [layouts.setdefault(layout, len(layouts)) for layout in group]

        places = {value: place for place, value in enumerate(_values(self.graph))}
        choices = _Choices(
            ends=[numbered(group) for group in (self.input_layouts, self.state_layouts, self.output_layouts)],
            strategies=[(numbered(inputs), numbered(outputs)) for inputs, outputs in self.strategies],
            stops=[
                (places[value], during, number)
                for (value, during), number in zip(self.stops, numbered(self.stops.values()), strict=True)
            ],
            layouts=list(layouts),
            mesh=self.mesh,
            cluster=self.cluster,
            **{name: getattr(self, name) for name in _FINDINGS},
        )
        return msgspec.to_builtins(choices)

    @classmethod
    def from_choices(cls, graph: Graph, data: Mapping[str, Any]) -> Plan:
        """The plan whose `to_choices` gave `data`, for an equal graph."""
        choices = msgspec.convert(data, _Choices)

        def layouts(numbers: Iterable[int]) -> tuple[Layout, ...]:
            return tuple(choices.layouts[number] for number in numbers)

        inputs, state, outputs = map(layouts, choices.ends)
        strategies = tuple(Strategy(*map(layouts, sides)) for sides in choices.strategies)
        planned = [inputs, state, outputs, *(side for strategy in strategies for side in strategy)]
        actual = [graph.inputs, graph.state, graph.outputs]
        actual += [side for node in graph.nodes for side in (node.inputs, node.outputs)]
        if [[len(layout.cuts) for layout in side] for side in planned] != [
            [value.ndim for value in side] for side in actual
        ]:
            raise ValueError("this plan was made for another graph")
        values = _values(graph)
        stops = {(values[place], during): choices.layouts[number] for place, during, number in choices.stops}
        return cls(
            graph,
            choices.mesh,
            choices.cluster,
            inputs,
            state,
            outputs,
            strategies,
            stops,
            **{name: getattr(choices, name) for name in _FINDINGS},
        )

    def __str__(self) -> str:
        from .report import Report

        return str(Report(self))


class _Choices(msgspec.Struct):
    """Layouts are given by their place in `layouts`, and values by theirs in the graph."""

    mesh: Mesh
    cluster: Cluster
    layouts: list[Layout]
    ends: list[list[int]]
    strategies: list[tuple[list[int], list[int]]]
    stops: list[tuple[int, Pass | None, int]]
    is_exact: bool
    search_seconds: float
    memory_price: float
    seconds: float
    held_bytes: int
    lower_bound: float


def _values(graph: Graph) -> list[Value]:
    return [*graph.inputs, *graph.state, *graph.producers]
