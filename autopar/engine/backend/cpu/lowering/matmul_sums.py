"""A sum of matmuls with short K loops as one matmul, as in the gradient of a weight that every time step uses.

Each term's result is larger than its operands, so joining those moves less memory than adding up the results.
"""

import string
from dataclasses import replace

from ....ir.builder import trace
from ....ir.graph import Graph, Node, Value
from ....ir.primitives.contraction import Contract
from ....ir.primitives.elementwise import add
from ....ir.primitives.shape import concat, reshape
from ....ir.uses import uses

_FEWEST_TERMS = 3
"""Of two matmuls, the second adds the first's result in its epilogue."""


def joined_matmuls(graph: Graph) -> dict[Node, tuple[Graph, list[Value]]]:
    """For the last addition of each such sum, a graph that computes the sum, and its operands."""
    terms: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        if _is_worth_joining(node, graph):
            terms[node.outputs[0]] = [node]
        elif node.primitive == add and all(x in terms and len(uses(graph)[x]) == 1 for x in node.inputs):
            first, second = (terms[x][0] for x in node.inputs)
            if (first.primitive, first.input_types) == (second.primitive, second.input_types):
                terms[node.outputs[0]] = terms.pop(node.inputs[0]) + terms.pop(node.inputs[1])
    return {
        graph.producers[total]: _joined(each) for total, each in terms.items() if len(each) >= _FEWEST_TERMS
    }


def _is_worth_joining(node: Node, graph: Graph) -> bool:
    """Not if an operand is rematerialized, which is done so that it needn't be kept."""
    if not isinstance(node.primitive, Contract) or not node.primitive.has_sums:
        return False
    is_remat = any(graph.producers[x].tags.is_remat for x in node.inputs if x in graph.producers)
    return not is_remat and sum(x.type.size for x in node.inputs) < node.outputs[0].type.size


def _joined(terms: list[Node]) -> tuple[Graph, list[Value]]:
    each = terms[0].primitive
    assert isinstance(each, Contract)
    term = min(set(string.ascii_letters) - set(each.left + each.right))
    whole = replace(each, left=term + each.left, right=term + each.right)

    def product(*operands: Value) -> list[Value]:
        return [
            whole(*(concat([reshape(x, (1, *x.shape)) for x in operands[side::2]], 0) for side in (0, 1)))
        ]

    operands = [x for node in terms for x in node.inputs]
    return trace(product, [x.type for x in operands]), operands
