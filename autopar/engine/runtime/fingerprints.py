"""Fingerprints: short hashes of tensors and graphs, for ranks to compare."""

import re
import sys
import weakref
import zlib

import numpy as np

from ..distributed.transfers import as_bytes
from ..distributed.world import fingerprint_of
from ..ir.graph import Graph, Source, Value
from ..ir.primitives.creation import Constant
from .shards import Shard, split_shard

_SAMPLE = 64
_LINE_WORDS = 512
_WEIGHTS = np.random.default_rng(0).integers(2**64, size=_LINE_WORDS, dtype=np.uint64) | np.uint64(1)
_SMALL_BYTES = 16 << 10

_unshared: dict[int, tuple[int, weakref.ref[np.ndarray]]] = {}
"""The checksums of the input arrays that nothing can write to, by their ids."""


def checksum(array: np.ndarray) -> int:
    """A hash of the array's bytes, at the speed of memory: the CRC of a weighted sum of each 4 KiB line."""
    data = as_bytes(np.asarray(array, order="C"))
    # In a sum modulo 2**64, two flipped top bits cancel, and those are the signs of float64.
    if len(data) <= _SMALL_BYTES or array.dtype in (np.float64, np.complex128):
        return zlib.crc32(data.data)
    lines = data[: len(data) - len(data) % _WEIGHTS.nbytes].view(np.uint64).reshape(-1, _LINE_WORDS)
    return zlib.crc32(data[lines.nbytes :].data, zlib.crc32(np.einsum("ij,j->i", lines, _WEIGHTS).data))


def of_input(value: Value) -> int:
    """A hash of an input that all ranks must have alike. A graph's result on a device is known by its call, unread."""
    if isinstance(value.data, np.ndarray):
        return _of_array(value)
    data = value.data
    if isinstance(data, Shard) and value.is_global and data.is_on_device and not data.mutable:
        return data.fingerprint
    return of_value(value)


def _of_array(value: Value) -> int:
    """The checksum of a value's array. It is kept if nothing else refers to the array's memory, until `note_shared`."""
    if known := _unshared.get(key := id(value.data)):
        return known[0]
    is_sole_reference = sys.getrefcount(value.data) == 2  # the value's, and the argument
    found = checksum(array := value.read())
    if is_sole_reference and array.flags.owndata and array.nbytes > _SMALL_BYTES:
        _unshared[key] = found, weakref.ref(array, lambda _: _unshared.pop(key, None))
    return found


def note_shared(array: np.ndarray) -> None:
    """Declare that the user's code gets this array, and may write to it."""
    _unshared.pop(id(array if array.base is None else array.base), None)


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
        array = value.read()
    return fingerprint_of(str(value.type), checksum(array))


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
