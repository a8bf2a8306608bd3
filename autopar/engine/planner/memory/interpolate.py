"""Plans between two others: some layers as in the one, and the rest as in the other.

At the price where two plans cost the same, so does every such mixture. Without them, all the layers would
change their sharding at once, and a limit that falls by a byte could cost what gigabytes do.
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

Choice = tuple[str, Hashable]
"""A field of a ShardingPlan, and a place in it."""


class Interpolation:
    """For two plans of one graph on one mesh. `savings` has the bytes of each part in which they differ."""

    def __init__(self, fast: ShardingPlan, lean: ShardingPlan) -> None:
        self._fast, self._lean = fast, lean
        touching: dict[Value, list[Choice]] = defaultdict(list)
        saving: Counter[Choice] = Counter()
        for (choice, value, had), (_, _, has) in zip(_shardings(fast), _shardings(lean), strict=True):
            if had != has:
                touching[value].append(choice)
                if choice[0] == "state_shardings" or choice == ("reshard_points", (value, None)):
                    saving[choice] = had.most_bytes(value.type) - has.most_bytes(value.type)
        joined = UnionFind()
        for choices in touching.values():
            joined.union(*choices)
        parts: dict[Choice, list[Choice]] = defaultdict(list)
        for choice in dict.fromkeys(choice for choices in touching.values() for choice in choices):
            parts[joined[choice]].append(choice)
        self._parts = [part for part in parts.values() if sum(saving[choice] for choice in part) > 0]
        self.savings = [sum(saving[choice] for choice in part) for part in self._parts]

    def plan(self, count: int) -> ShardingPlan:
        """The fast plan, with the first `count` parts of the lean one."""
        fast, lean = self._fast, self._lean
        fields: dict[str, Any] = {name: list(getattr(fast, name)) for name in _LISTS}
        fields["reshard_points"] = dict(fast.reshard_points)
        for part in self._parts[:count]:
            for name, place in part:
                fields[name][place] = getattr(lean, name)[place]
        fields.update({name: tuple(fields[name]) for name in _LISTS})
        share = sum(self.savings[:count]) / (sum(self.savings) or 1)
        return replace(
            fast,
            seconds=fast.seconds + share * (lean.seconds - fast.seconds),
            held_bytes=round(fast.held_bytes + share * (lean.held_bytes - fast.held_bytes)),
            **fields,
        )


def _shardings(plan: ShardingPlan) -> Iterator[tuple[Choice, Value, Sharding]]:
    """Every sharding that the plan gives a value, with the choice that does."""
    graph = plan.graph
    for place, (node, (reads, leaves)) in enumerate(zip(graph.nodes, plan.strategies, strict=True)):
        for value, sharding in zip(node.inputs + node.outputs, (*reads, *leaves), strict=True):
            yield ("strategies", place), value, sharding
    for name, values in (
        ("input_shardings", graph.inputs),
        ("output_shardings", graph.outputs),
        ("state_shardings", graph.updates),
        ("state_shardings", graph.state),
    ):
        for place, (value, sharding) in enumerate(zip(values, getattr(plan, name), strict=True)):
            yield (name, place), value, sharding
    for stop, sharding in plan.reshard_points.items():
        yield ("reshard_points", stop), stop[0], sharding
