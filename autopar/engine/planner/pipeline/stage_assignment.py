"""The stage of every node and Parameter, given a preferred stage for each node of the forward pass.

Stages here are virtual: in an interleaved pipeline of `S` stages, `n` stands for chunk `n // S` of stage `n % S`.
A preferred stage is a lower bound: the node runs there unless it reads a result of a later stage.

Activations only go to later stages, and gradients only to earlier ones, which is all that the schedule needs. What
depends on inputs, constants and scalars alone has no stage: each stage that needs it computes it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...ir.graph import Graph, Node, Value
from ...ir.primitives.elementwise import add
from ...ir.primitives.pipeline import Accumulate, Carried, Carry, MicroBatchIndex
from ...ir.tags import Phase
from ...ir.uses import Pass, passes
from ...passes.loop_phases import LIGHT
from ...passes.simplify import prune


class StageError(ValueError):
    """The graph can't be split into these stages."""


def is_everywhere(value: Value) -> bool:
    """Whether the value, as state or as an output, is replicated on every stage."""
    return value.type.size <= 1


class Dataflow:
    """The facts about a graph that stage assignment needs, wherever the boundaries are."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.weights: dict[Value, tuple[Value, ...]] = {
            value: (value,) for value in graph.state if not is_everywhere(value)
        }
        """For a value without a stage, the weights from which it derives."""
        self.staged_nodes: dict[Node, None] = {}
        """The nodes that have a stage."""
        self.of_weights_alone: set[Node] = set()
        self.backward_nodes: set[Node] = set()
        """The nodes of the backward pass, and whatever else in the loop depends on them."""
        data, staged, returned = set(graph.inputs), set[Value](), set[Value]()
        for node in graph.nodes:
            primitive, inputs = node.primitive, node.inputs
            weights = tuple(
                dict.fromkeys(weight for value in inputs for weight in self.weights.get(value, ()))
            )
            is_of_loop = isinstance(primitive, Carried | Carry | MicroBatchIndex | Accumulate)
            has_data = isinstance(primitive, Carry | MicroBatchIndex) or not data.isdisjoint(inputs)
            is_work = primitive.has_effects or (weights and (has_data or not isinstance(primitive, LIGHT)))
            if not staged.isdisjoint(inputs) or (is_work and not is_of_loop):
                self.staged_nodes[node] = None
                staged.update(node.outputs)
                self.of_weights_alone.update([node] if weights and not has_data else ())
            elif weights:
                self.weights.update(dict.fromkeys(node.outputs, weights))
            data.update(node.outputs if has_data else ())
            if node.tags.backward or (node.tags.phase is Phase.LOOP and not returned.isdisjoint(inputs)):
                self.backward_nodes.add(node)
                returned.update(node.outputs)
        in_pass = passes(graph)
        self.forward_nodes = [
            node
            for node in self.staged_nodes
            if in_pass[node] is Pass.FORWARD
            and node.tags.phase is not Phase.AFTER
            and not isinstance(node.primitive, Carried)
        ]
        """The forward pass, along which the stage boundaries lie."""

    def weights_of(self, node: Node) -> list[Value]:
        return [weight for value in node.inputs for weight in self.weights.get(value, ())]


class StageAssignment:
    def __init__(
        self, flow: Dataflow, preferred_stages: Mapping[Node, int], owner_stages: Mapping[Value, int]
    ) -> None:
        """`owner_stages` has the stages that some of the state already has."""
        self.flow, self._preferred_stages = flow, preferred_stages
        self.owner_stages = dict(owner_stages)
        """Each weight's stage: the first that reads it. Any other that does is sent a copy, once a step."""
        self.stages: dict[Node, int] = {}
        self._calls: dict[int, int] = {}
        for node in flow.staged_nodes:
            stage = self.stages[node] = self._stage(node)
            for weight in flow.weights_of(node):
                self.owner_stages.setdefault(weight, stage)
            if node in preferred_stages and node.tags.call:
                self._calls[node.tags.call] = stage
        for old, new in zip(flow.graph.state, flow.graph.updates, strict=True):
            if not is_everywhere(old):
                self.owner_stages.setdefault(old, self.stage_of(new))

    def stage_of(self, value: Value) -> int:
        """The stage that has the value, or is best placed to compute it."""
        if (producer := self.flow.graph.producers.get(value)) in self.stages:
            return self.stages[producer]
        return next(
            (
                self.owner_stages[each]
                for each in self.flow.weights.get(value, ())
                if each in self.owner_stages
            ),
            0,
        )

    def _stage(self, node: Node) -> int:
        flow, stages = self.flow, self.stages
        producers = {
            value: producer
            for value in node.inputs
            if (producer := flow.graph.producers.get(value)) in stages
        }
        latest = max((stages[producer] for producer in producers.values()), default=0)
        owned = [
            (weight, self.owner_stages[weight])
            for weight in flow.weights_of(node)
            if weight in self.owner_stages
        ]
        if node in flow.backward_nodes:
            limits = [stages[producer] for producer in producers.values() if producer in flow.backward_nodes]
            return min([self._calls.get(node.tags.call, latest), *limits])
        if node in self._preferred_stages and not (owned and node in flow.of_weights_alone):
            return max(self._preferred_stages[node], latest)
        if node in self._preferred_stages or node.tags.phase is Phase.LOOP:
            return max([latest, *(owner_stage for _, owner_stage in owned)])
        # An update follows its largest operand, or its last scalar, so that a norm's sum moves forward.
        found = [*owned, *((value, stages[producer]) for value, producer in producers.items())]
        large = [(-value.type.size, stage) for value, stage in found if not is_everywhere(value)]
        return min(large)[1] if large else found[-1][1] if found else 0


def staged(
    flow: Dataflow, preferred_stages: Sequence[int], owner_stages: Mapping[Value, int]
) -> StageAssignment:
    """The assignment for a preferred stage of each of `flow.forward_nodes`."""
    by_node = dict(zip(flow.forward_nodes, preferred_stages, strict=True))
    assignment = StageAssignment(flow, by_node, owner_stages)
    graph = _with_accumulators_by_stage(assignment)
    return assignment if graph is flow.graph else StageAssignment(Dataflow(graph), by_node, owner_stages)


def _with_accumulators_by_stage(assignment: StageAssignment) -> Graph:
    """The graph in which each stage accumulates its own part of a tied weight's gradient, and sends it once."""
    graph = assignment.flow.graph
    spread: set[Value] = set()
    for node in graph.nodes:
        if node.primitive == add and node.tags.phase is Phase.LOOP and node.tags.backward:
            stages = {assignment.stages.get(graph.producers.get(value, node)) for value in node.inputs} - {
                None
            }
            is_alike = all(value.type == node.outputs[0].type for value in node.inputs)
            if is_alike and (len(stages) > 1 or not spread.isdisjoint(node.inputs)):
                spread.update(node.outputs)

    def totals(node: Node) -> list[Node]:
        if node.primitive != Accumulate() or node.inputs[0] not in spread:
            return [node]
        terms = [
            replace(node, inputs=(term,), outputs=(Value(node.outputs[0].type),))
            for term in graph.producers[node.inputs[0]].inputs
        ]
        both = Node(
            add,
            tuple(term.outputs[0] for term in terms),
            node.outputs,
            node.origin,
            replace(node.tags, trip_count=1),
        )
        return [*(each for term in terms for each in totals(term)), both]

    nodes = tuple(each for node in graph.nodes for each in totals(node))
    return graph if len(nodes) == len(graph.nodes) else prune(replace(graph, nodes=nodes))
