"""A graph's forward pass as the user wrote it: calls of public ops, each with a name and operands."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..ir.graph import Graph, Node, Value
from ..ir.origin import Origin
from ..ir.primitives.creation import Constant
from ..ir.primitives.markers import ShardingConstraint
from ..ir.tags import NodeTags
from ..ir.uses import Pass, passes
from ..sharding.plan import ShardingPlan

Slices = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class OpCall:
    name: str
    """The op's path, such as "Net/head-Dense/MatMul", with "#2" for the second call of that op in that Cell."""
    nodes: Sequence[Node]
    operands: Mapping[Value, Sequence[tuple[Node, int]]]
    """The operands other than scalars, each with its consumers and its index among their inputs."""

    @property
    def origin(self) -> Origin:
        return self.nodes[0].origin

    @property
    def tags(self) -> NodeTags:
        return self.nodes[0].tags

    @property
    def is_constrained(self) -> bool:
        return any(isinstance(node.primitive, ShardingConstraint) for node in self.nodes)


def numbered(names: Sequence[str]) -> list[str]:
    """The names, made unique."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return unique


def op_calls(graph: Graph) -> list[OpCall]:
    by_call = defaultdict(list)
    for node, in_pass in passes(graph).items():
        if in_pass is Pass.FORWARD and node.origin.op and not isinstance(node.primitive, Constant):
            by_call[node.tags.call].append(node)
    names = numbered(["/".join([*first.origin.cells, first.origin.op]) for first, *_ in by_call.values()])
    calls = (
        OpCall(name, nodes, _operands(nodes)) for name, nodes in zip(names, by_call.values(), strict=True)
    )
    return [call for call in calls if call.operands]


def _operands(nodes: Sequence[Node]) -> dict[Value, list[tuple[Node, int]]]:
    """A call's operands in argument order: that of its constraints, or else that of a walk from its results."""
    inside = {value: node for node in nodes for value in node.outputs}
    found: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
    visited = set()

    def visit(node: Node) -> None:
        if node not in visited:
            visited.add(node)
            for index, value in enumerate(node.inputs):
                if value in inside:
                    visit(inside[value])
                elif value.ndim:
                    found[value].append((node, index))

    constraints = [
        node
        for node in nodes
        if isinstance(node.primitive, ShardingConstraint) and node.inputs[0] not in inside
    ]
    for node in (*constraints, *reversed(nodes)):
        visit(node)
    return dict(found)


def operand_slices(plan: ShardingPlan) -> dict[OpCall, list[Slices]]:
    """The slice counts of each call's operands, where it first reads them."""
    reads = {node: strategy.inputs for node, strategy in zip(plan.graph.nodes, plan.strategies, strict=True)}
    return {
        call: [reads[node][index].slices for (node, index), *_ in call.operands.values()]
        for call in op_calls(plan.graph)
    }


def can_be_constrained(plan: ShardingPlan, calls: Sequence[OpCall]) -> list[bool]:
    """Whether constraints can express how the plan runs each call: not with partial operands, or inner reshards."""
    reads = {node: strategy.inputs for node, strategy in zip(plan.graph.nodes, plan.strategies, strict=True)}

    def is_plain(consumers: Sequence[tuple[Node, int]]) -> bool:
        sharding, *others = {reads[node][index] for node, index in consumers}
        return not others and not sharding.partial

    return [all(map(is_plain, call.operands.values())) for call in calls]


def with_constraints(graph: Graph, constrained: Mapping[OpCall, Sequence[Slices]]) -> Graph:
    """The graph with a ShardingConstraint on each operand of these calls. The inverse of `operand_slices`."""
    constraints: dict[tuple[Node, int], Node] = {}
    for call, entries in constrained.items():
        for (value, consumers), slices in zip(call.operands.items(), entries, strict=True):
            marker = ShardingConstraint(slices, call.tags.call, binds_work=False)
            constraint = Node(marker, (value,), (Value(value.type),), call.origin, call.tags)
            constraints.update(dict.fromkeys(consumers, constraint))
    nodes: dict[Node, None] = {}
    for node in graph.nodes:
        own = {
            index: constraints[node, index]
            for index in range(len(node.inputs))
            if (node, index) in constraints
        }
        inputs = (own[index].outputs[0] if index in own else value for index, value in enumerate(node.inputs))
        nodes.update(dict.fromkeys([*own.values(), replace(node, inputs=tuple(inputs))]))
    return replace(graph, nodes=tuple(nodes))
