"""The sharding plan of one graph on one mesh."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from ..ir.graph import Graph, Value
from ..ir.uses import Pass
from .cluster import Cluster
from .layout import Axis
from .sharding import Mesh, Sharding
from .strategies import Strategy

ReshardPoint = tuple[Value, Pass | None]
"""Where a value is resharded once for the consumers of one pass or, with None, held for all of them."""

_FINDINGS = (
    "is_exact",
    "search_seconds",
    "memory_price",
    "seconds",
    "held_bytes",
    "lower_bound",
    "axes",
    "zero",
    "follows_layout",
)


@dataclass(frozen=True, eq=False, repr=False)
class ShardingPlan:
    """A sharding for every value of `graph`, where it is produced and wherever it is consumed."""

    graph: Graph
    mesh: Mesh
    cluster: Cluster
    input_shardings: tuple[Sharding, ...]
    state_shardings: tuple[Sharding, ...]
    """The shardings of the state, and of its updates."""
    output_shardings: tuple[Sharding, ...]
    strategies: tuple[Strategy, ...]
    """Each node's strategy. A Constant's is ignored: it is created in each sharding in which it is read."""
    reshard_points: Mapping[ReshardPoint, Sharding]
    is_exact: bool = True
    """Whether the search could prove that no plan on this mesh costs less."""
    search_seconds: float = 0.0
    memory_price: float = 0.0
    """The Lagrange multiplier, in seconds per byte. The search minimized `seconds + memory_price * held_bytes`."""
    seconds: float = 0.0
    """The predicted time of a step."""
    held_bytes: int = 0
    """The bytes that the busiest rank holds at the step's peak: state, saved activations and gradients."""
    lower_bound: float = 0.0
    """A lower bound on the `priced_seconds` of all plans on the meshes searched."""
    axes: tuple[Axis, ...] = ()
    """The role of each mesh axis: what it mostly shards."""
    zero: int | None = None
    """The stage of ZeRO that the plan is nearest to."""
    follows_layout: bool = False
    """Whether every sharding is one that those roles and that stage allow."""

    @property
    def priced_seconds(self) -> float:
        return self.seconds + self.memory_price * self.held_bytes

    def to_choices(self) -> dict[str, Any]:
        """All but the graph, as plain data for JSON."""
        shardings: dict[Sharding, int] = {}

        def numbered(group: Iterable[Sharding]) -> list[int]:
            return [shardings.setdefault(sharding, len(shardings)) for sharding in group]

        indices = {value: index for index, value in enumerate(_values(self.graph))}
        choices = _Choices(
            ends=[
                numbered(group)
                for group in (self.input_shardings, self.state_shardings, self.output_shardings)
            ],
            strategies=[(numbered(inputs), numbered(outputs)) for inputs, outputs in self.strategies],
            reshard_points=[
                (indices[value], in_pass, number)
                for (value, in_pass), number in zip(
                    self.reshard_points, numbered(self.reshard_points.values()), strict=True
                )
            ],
            shardings=list(shardings),
            mesh=self.mesh,
            cluster=self.cluster,
            **{name: getattr(self, name) for name in _FINDINGS},
        )
        return msgspec.to_builtins(choices)

    @classmethod
    def from_choices(cls, graph: Graph, data: Mapping[str, Any]) -> ShardingPlan:
        """The plan whose `to_choices` gave `data`, for an equal graph."""
        choices = msgspec.convert(data, _Choices)

        def shardings(numbers: Iterable[int]) -> tuple[Sharding, ...]:
            return tuple(choices.shardings[number] for number in numbers)

        inputs, state, outputs = map(shardings, choices.ends)
        strategies = tuple(Strategy(*map(shardings, sides)) for sides in choices.strategies)
        planned = [inputs, state, outputs, *(side for strategy in strategies for side in strategy)]
        actual = [graph.inputs, graph.state, graph.outputs]
        actual += [side for node in graph.nodes for side in (node.inputs, node.outputs)]
        if [[len(sharding.dims) for sharding in side] for side in planned] != [
            [value.ndim for value in side] for side in actual
        ]:
            raise ValueError("this plan was made for another graph")
        values = _values(graph)
        reshard_points = {
            (values[index], in_pass): choices.shardings[number]
            for index, in_pass, number in choices.reshard_points
        }
        return cls(
            graph,
            choices.mesh,
            choices.cluster,
            inputs,
            state,
            outputs,
            strategies,
            reshard_points,
            **{name: getattr(choices, name) for name in _FINDINGS},
        )


class _Choices(msgspec.Struct):
    """A plan as plain data. Shardings are given by their index in `shardings`, and values by theirs in the graph."""

    mesh: Mesh
    cluster: Cluster
    shardings: list[Sharding]
    ends: list[list[int]]
    strategies: list[tuple[list[int], list[int]]]
    reshard_points: list[tuple[int, Pass | None, int]]
    is_exact: bool
    search_seconds: float
    memory_price: float
    seconds: float
    held_bytes: int
    lower_bound: float
    axes: tuple[Axis, ...]
    zero: int | None
    follows_layout: bool


def _values(graph: Graph) -> list[Value]:
    return [*graph.inputs, *graph.state, *graph.producers]
