"""The IR printer: a graph as text, one line per node."""

import textwrap
from collections.abc import Iterable

from .graph import Graph, Value


def format_graph(graph: Graph) -> str:
    names: dict[Value, str] = {}

    def define(values: Iterable[Value]) -> str:
        fresh = {value: f"%{value.name or len(names) + index}" for index, value in enumerate(values)}
        names.update(fresh)
        return ", ".join(f"{name}: {value.type}" for value, name in fresh.items())

    def use(values: Iterable[Value]) -> str:
        return ", ".join(names[value] for value in values)

    lines = [f"graph({define(graph.inputs)})"]
    lines += [f"  state {define([value])}" for value in graph.state]
    for node in graph.nodes:
        primitive = node.primitive
        shown = [f"{key}={item}" for key, item in primitive.attributes.items() if key not in primitive.bodies]
        call = f"{primitive.name}({', '.join(filter(None, [use(node.inputs), *shown]))})"
        lines.append(f"  {define(node.outputs)} = {call}" if node.outputs else f"  {call}")
        for key, body in primitive.bodies.items():
            lines.append(textwrap.indent(f"{key}: {format_graph(body)}", "    "))
    for old, new in zip(graph.state, graph.updates, strict=True):
        if new is not old:
            lines.append(f"  {names[old]} <- {names[new]}")
    return "\n".join([*lines, f"  return {use(graph.outputs)}"])
