"""Interpolation between two plans: some layers are sharded as in one, and the rest as in the other.

At the multiplier where two plans cost the same, so does every such mixture. Mixtures narrow the duality gap: without
them all layers would change their sharding at once, and a limit that falls by a byte could cost what gigabytes do.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from networkx.utils import UnionFind

from ...ir.graph import Value
from ...sharding.plan import ShardingPlan
from ...sharding.sharding import Sharding

_LISTS = ("input_shardings", "state_shardings", "output_shardings", "strategies")

PlanEntry = tuple[str, Hashable]
"""A field of a ShardingPlan, and an index or key in it."""


class Interpolation:
    """The mixtures of two plans of one graph on one mesh. `savings` has the bytes saved by each part that differs."""

    def __init__(self, fast: ShardingPlan, small: ShardingPlan) -> None:
        self._fast, self._small = fast, small
        touching: dict[Value, list[PlanEntry]] = defaultdict(list)
        saving: Counter[PlanEntry] = Counter()
        for (entry, value, had), (_, _, has) in zip(_shardings(fast), _shardings(small), strict=True):
            if had != has:
                touching[value].append(entry)
                if entry[0] == "state_shardings" or entry == ("reshard_points", (value, None)):
                    saving[entry] = had.most_bytes(value.type) - has.most_bytes(value.type)
        joined = UnionFind()
        for entries in touching.values():
            joined.union(*entries)
        parts: dict[PlanEntry, list[PlanEntry]] = defaultdict(list)
        for entry in dict.fromkeys(entry for entries in touching.values() for entry in entries):
            parts[joined[entry]].append(entry)
        self._parts = [part for part in parts.values() if sum(saving[entry] for entry in part) > 0]
        self.savings = [sum(saving[entry] for entry in part) for part in self._parts]

    def plan(self, count: int) -> ShardingPlan:
        """The fast plan, with the first `count` parts of the small one."""
        fast, small = self._fast, self._small
        fields: dict[str, Any] = {name: list(getattr(fast, name)) for name in _LISTS}
        fields["reshard_points"] = dict(fast.reshard_points)
        for part in self._parts[:count]:
            for name, index in part:
                fields[name][index] = getattr(small, name)[index]
        fields.update({name: tuple(fields[name]) for name in _LISTS})
        share = sum(self.savings[:count]) / (sum(self.savings) or 1)
        return replace(
            fast,
            seconds=fast.seconds + share * (small.seconds - fast.seconds),
            held_bytes=round(fast.held_bytes + share * (small.held_bytes - fast.held_bytes)),
            follows_layout=False,
            **fields,
        )


def _shardings(plan: ShardingPlan) -> Iterator[tuple[PlanEntry, Value, Sharding]]:
    """Every sharding that the plan gives a value, with the entry of the plan that gives it."""
    graph = plan.graph
    for index, (node, (reads, writes)) in enumerate(zip(graph.nodes, plan.strategies, strict=True)):
        for value, sharding in zip(node.inputs + node.outputs, (*reads, *writes), strict=True):
            yield ("strategies", index), value, sharding
    for name, values in (
        ("input_shardings", graph.inputs),
        ("output_shardings", graph.outputs),
        ("state_shardings", graph.updates),
        ("state_shardings", graph.state),
    ):
        for index, (value, sharding) in enumerate(zip(values, getattr(plan, name), strict=True)):
            yield (name, index), value, sharding
    for point, sharding in plan.reshard_points.items():
        yield ("reshard_points", point), point[0], sharding
