"""The SPMD program of a plan: its nodes and the reshards between them, in order, the same on every rank."""

import functools
import itertools
import operator
from collections import defaultdict
from typing import NamedTuple

from ..ir.attribution import Attribution
from ..ir.graph import Node, Value
from ..ir.primitives.creation import Constant
from ..ir.tags import NodeTags
from ..ir.uses import Pass, uses
from ..passes.loop_phases import reshard_attribution
from .plan import ShardingPlan
from .reshard import ReshardStep, reshard_steps
from .sharding import Sharding
from .strategies import Strategy


class ShardedValue(NamedTuple):
    """A value in one sharding."""

    value: Value
    sharding: Sharding
    in_pass: Pass | None = None
    """The one pass that reads this copy, if it isn't kept for all."""


class Compute(NamedTuple):
    node: Node
    operands: tuple[ShardedValue, ...]
    results: tuple[ShardedValue, ...]

    @property
    def strategy(self) -> Strategy:
        return Strategy(*(tuple(each.sharding for each in side) for side in (self.operands, self.results)))


class Reshard(NamedTuple):
    step: ReshardStep
    source: ShardedValue
    target: ShardedValue
    attribution: Attribution

    @property
    def tags(self) -> NodeTags:
        return self.attribution.tags


class SpmdGraph:
    """A plan's events. A value is resharded when first needed, and once for the consumers of one reshard point.

    Three reshards come right after the producer instead, so that its buffer dies early: into the held sharding, the
    reduction of a partial result, and that of an output or update. Most values need none, and take no work here.
    """

    def __init__(self, plan: ShardingPlan) -> None:
        graph, chain = plan.graph, itertools.chain.from_iterable
        self._plan = plan
        self.inputs = tuple(map(ShardedValue, graph.inputs, plan.input_shardings))
        self.state = tuple(map(ShardedValue, graph.state, plan.state_shardings))
        self.before: dict[Node | None, list[Reshard]] = defaultdict(list)
        """The reshards just before each node. None stands for the end of the step."""
        self.after: dict[Node, list[Reshard]] = defaultdict(list)
        self.rerouted: dict[Node | None, dict[int, ShardedValue]] = defaultdict(dict)
        """The resharded copies that each node reads in place of its operands, by the operand's index."""
        self.reshards: list[Reshard] = []
        self._copies: set[ShardedValue] = set()

        self.produced = {value: sharding for value, sharding, _ in (*self.inputs, *self.state)}
        """The sharding in which each value is produced."""
        self.produced.update(
            zip(graph.producers, chain([each.outputs for each in plan.strategies]), strict=True)
        )
        ends = plan.output_shardings + plan.state_shardings
        self._reads: dict[Node | None, tuple[Sharding, ...]] = {None: ends}
        self._reads.update(zip(graph.nodes, [each.inputs for each in plan.strategies], strict=True))
        wanted = [*graph.outputs, *graph.updates, *chain([node.inputs for node in graph.nodes])]
        wanted += [value for value, _ in plan.reshard_points]
        shardings = [*chain(self._reads.values()), *plan.reshard_points.values()]
        resharded = set(
            itertools.compress(wanted, map(operator.ne, map(self.produced.get, wanted), shardings))
        )
        for value in filter(resharded.__contains__, self.produced):
            self._deliver(value)
        results = self._operands(None, (*graph.outputs, *graph.updates))
        self.outputs, self.updates = results[: len(graph.outputs)], results[len(graph.outputs) :]

    @functools.cached_property
    def events(self) -> list[Compute | Reshard]:
        graph = self._plan.graph
        events: list[Compute | Reshard] = []
        known: set[ShardedValue] = set()

        def begin(node: Node | None, operands: tuple[ShardedValue, ...]) -> None:
            """Emit what precedes a node: its reshards, and each constant on first use in each sharding."""
            reshards = self.before.get(node, [])
            known.update(reshard.target for reshard in reshards)
            for copy in (*(reshard.source for reshard in reshards), *operands):
                if self._is_constant(copy.value) and copy not in known:
                    known.add(copy)
                    events.append(Compute(graph.producers[copy.value], (), (copy,)))
            events.extend(reshards)

        for node, strategy in zip(graph.nodes, self._plan.strategies, strict=True):
            if not isinstance(node.primitive, Constant):
                begin(node, operands := self._operands(node, node.inputs))
                events.append(
                    Compute(node, operands, tuple(map(ShardedValue, node.outputs, strategy.outputs)))
                )
                events += self.after.get(node, ())
        begin(None, self.outputs + self.updates)
        return events

    def _operands(self, node: Node | None, values: tuple[Value, ...]) -> tuple[ShardedValue, ...]:
        copies = list(map(ShardedValue, values, self._reads[node]))
        for index, copy in self.rerouted.get(node, {}).items():
            copies[index] = copy
        return tuple(copies)

    def _is_constant(self, value: Value) -> bool:
        producer = self._plan.graph.producers.get(value)
        return producer is not None and isinstance(producer.primitive, Constant)

    def _deliver(self, value: Value) -> None:
        graph, reshard_points, is_constant = (
            self._plan.graph,
            self._plan.reshard_points,
            self._is_constant(value),
        )
        first, held = ShardedValue(value, self.produced[value]), reshard_points.get((value, None))
        producer = None if is_constant else graph.producers.get(value)
        if producer and held:
            self._reshard(first, held, None, self.after[producer], producer.attribution)
        consumers = uses(graph)[value]
        if producer:  # Outputs and updates come first, so that later consumers may share their reshards.
            consumers = sorted(consumers, key=lambda use: use.node is not None)
        for consumer, index, in_pass in consumers:
            sharding = self._reads[consumer][index]
            if is_constant and not sharding.partial:
                continue
            if producer and (consumer is None or (first.sharding.partial and not held)):
                when = self.after[producer], producer.attribution
            else:
                when = self.before[consumer], consumer.attribution if consumer else Attribution()
            copy = self._reshard(first, held, None, *when)
            copy = self._reshard(copy, reshard_points.get((value, in_pass)), in_pass, *when)
            if (copy := self._reshard(copy, sharding, in_pass, *when)) is not first:
                self.rerouted[consumer][index] = copy

    def _reshard(
        self,
        copy: ShardedValue,
        sharding: Sharding | None,
        scope: Pass | None,
        reshards: list[Reshard],
        attribution: Attribution,
    ) -> ShardedValue:
        for step in reshard_steps(copy.sharding, sharding) if sharding and sharding != copy.sharding else ():
            source, copy = copy, ShardedValue(copy.value, step.target, scope)
            if copy not in self._copies:
                self._copies.add(copy)
                cause = reshard_attribution(self._plan.graph, copy.value, attribution, scope is not None)
                reshards.append(Reshard(step, source, copy, cause))
                self.reshards.append(reshards[-1])
        return copy
