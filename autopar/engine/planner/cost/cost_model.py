"""The cost model: the seconds of each node and reshard on the busiest rank."""

import functools
from collections import Counter
from collections.abc import Hashable

from ...ir.graph import Graph, Node, Value
from ...ir.tags import Phase
from ...ir.uses import Pass, passes
from ...passes.loop_phases import loop_of
from ...sharding.cluster import Cluster, Overlap
from ...sharding.sharding import Mesh
from ...sharding.spmd_graph import Compute, Reshard
from ...sharding.strategies import Strategy, replicated_strategy
from .collectives import step_seconds
from .exchanges import exchange_seconds
from .kernel_model import kernel_model
from .micro_batches import TRAFFIC, traffic_seconds
from .overlap import NO_WINDOW, Window, Windows


class CostModel:
    """The times of one graph on one cluster, over all micro-batches. `kernels` gives those of one run."""

    def __init__(self, graph: Graph, cluster: Cluster) -> None:
        self.graph, self.cluster, self.kernels = graph, cluster, kernel_model(graph, cluster.device)
        self._known: dict[tuple[Hashable, Strategy], float] = {}
        self._control_flow: dict[Hashable, float | None] = {}

    def seconds(self, node: Node, strategy: Strategy) -> float:
        if (key := self.kernels.cost_key(node)) is None:
            return 0.0
        if isinstance(node.primitive, TRAFFIC):
            return node.tags.trip_count * traffic_seconds(node, strategy, self.cluster)
        if (found := self._known.get((key, strategy))) is None:
            if key not in self._control_flow:
                self._control_flow[key] = self._body_seconds(node)
            if (found := self._control_flow[key]) is None:
                found = self.kernels.seconds(node, strategy)
                if node.primitive.exchange:
                    found += exchange_seconds(node, strategy, found, self.cluster).total
            self._known[key, strategy] = found
        return node.tags.trip_count * found

    def event_seconds(self, event: Compute | Reshard) -> float:
        if isinstance(event, Reshard):
            return self.reshard_seconds(event)
        return self.seconds(event.node, event.strategy)

    def reshard_seconds(self, reshard: Reshard) -> float:
        """The time for which the reshard holds up the compute."""
        step, value = reshard.step, reshard.source.value
        if not (seconds := step_seconds(step, value.type, self.cluster)):
            return 0.0
        window = self.window(value, reshard.target.in_pass, reshard.tags.trip_count)
        seconds -= window.hidden_seconds(step, seconds, self.cluster.overlap)
        before, after = self.kernels.reshard_overhead(value)
        seconds += before * step.source.most_bytes(value.type) + after * step.target.most_bytes(value.type)
        return reshard.tags.trip_count * seconds

    def window(self, value: Value, in_pass: Pass | None, trip_count: int) -> Window:
        """The window of a reshard for the consumers of one pass or, with None, into the held sharding."""
        if self.cluster.overlap == Overlap():
            return NO_WINDOW
        return self._windows.of(value, in_pass, trip_count > 1)

    @functools.cached_property
    def pass_seconds(self) -> dict[Pass, float]:
        """The time of one micro-batch's forward and backward pass on one device, without rematerialization."""
        loop, alone = loop_of(self.graph), Mesh((1,))
        counts: Counter[tuple[Pass, Hashable]] = Counter()
        examples: dict[Hashable, Node] = {}
        for node, in_pass in passes(self.graph).items():
            if not node.tags.is_remat and (not loop or node.tags.phase is Phase.LOOP):
                counts[in_pass, key := self.kernels.cost_key(node)] += 1
                examples[key] = node
        found = dict.fromkeys(Pass, 0.0)
        for (in_pass, key), count in counts.items():
            node = examples[key]
            found[in_pass] += (
                count * self.seconds(node, replicated_strategy(node, alone)) / node.tags.trip_count
            )
        return found

    @functools.cached_property
    def _windows(self) -> Windows:
        return Windows(self.graph, self.pass_seconds, self.cluster.overlap)

    def _body_seconds(self, node: Node) -> float | None:
        """The time of a branch or a loop, as if each body ran once, replicated. None for any other node."""
        times, alone = [], Mesh((1,))
        for body in node.primitive.bodies.values():
            model = CostModel(body, self.cluster)
            times.append(sum(model.seconds(each, replicated_strategy(each, alone)) for each in body.nodes))
        return sum(times) if times else None
