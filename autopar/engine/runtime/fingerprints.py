"""Fingerprints: short hashes of tensors and graphs, for ranks to compare."""

import re
import zlib

import numpy as np

from ..distributed.transfers import as_bytes
from ..distributed.world import fingerprint_of
from ..ir.graph import Graph, Source, Value
from ..ir.primitives.creation import Constant
from .shards import Shard, split_shard

_SAMPLE = 64


def of_value(value: Value) -> int:
    data = value.data
    if shard := split_shard(value):
        return shard.fingerprint
    if isinstance(data, Source) and not isinstance(data, Shard):
        # A lazy initializer is never materialized whole, and a different seed shows in any few of its numbers.
        corner = [span[:1] for span in value.type.region[:-1]] + [
            span[:_SAMPLE] for span in value.type.region[-1:]
        ]
        array = data.read(tuple(corner))
    else:
        array = np.asarray(value.read(), order="C")
    return fingerprint_of(str(value.type), zlib.crc32(as_bytes(array).data))


def of_nodes(graph: Graph) -> list[int]:
    """A fingerprint for each node, and a last one for the graph's signature. Source info doesn't count."""
    numbers = {value: number for number, value in enumerate((*graph.inputs, *graph.state))}
    found = []
    for node in graph.nodes:
        primitive = node.primitive
        attributes = re.sub(r" at 0x\w+", "", repr(primitive.attributes))
        data = of_value(primitive.value) if isinstance(primitive, Constant) else 0
        bodies = list(map(of_nodes, primitive.bodies.values()))
        operands = [(numbers[value], str(value.type)) for value in node.inputs]
        when = node.tags.backward, node.tags.phase, node.tags.stage, bool(node.tags.recompute)
        found.append(fingerprint_of(primitive.name, attributes, data, bodies, operands, when))
        numbers.update({value: number for number, value in enumerate(node.outputs, len(numbers))})
    ends = (graph.inputs, graph.state, graph.outputs, graph.updates)
    return [*found, fingerprint_of([[(numbers[value], str(value.type)) for value in end] for end in ends])]
