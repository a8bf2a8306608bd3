"""Whether a graph is well formed: for the tests of every stage that makes one."""

from .graph import Graph


def check(graph: Graph) -> None:
    """Raise ValueError unless each value is defined once, before its uses, and with the right type."""
    defined = {*graph.inputs, *graph.state}
    for node in graph.nodes:
        what = f"{node.primitive.name} at {node.origin}"
        if not defined.issuperset(node.inputs):
            raise ValueError(f"{what} uses a value before its definition")
        if not defined.isdisjoint(node.outputs):
            raise ValueError(f"{what} defines a value again")
        if node.primitive.result_types(*node.input_types) != tuple(value.type for value in node.outputs):
            raise ValueError(f"the results of {what} don't have the types of its shape rule")
        for body in node.primitive.bodies.values():
            check(body)
        defined.update(node.outputs)
    if not defined.issuperset((*graph.outputs, *graph.updates)):
        raise ValueError("the graph returns a value that it doesn't define")
    if [value.type for value in graph.state] != [value.type for value in graph.updates]:
        raise ValueError("an update doesn't have the type of its state")
