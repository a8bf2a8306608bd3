"""Model FLOPs, the numerator of MFU (Chowdhery et al., "PaLM", 2022, appendix B).

They are those of the matmuls of the forward and backward passes, without rematerialization. Attention's gradient
counts twice its forward pass, and a causal mask takes nothing off.
"""

import functools
from collections import Counter

import numpy as np

from ...ir.graph import Graph
from ...ir.primitive import Primitive
from ...ir.primitives.attention import Attention, AttentionGrad, score_shape
from ...ir.primitives.attention_body import CAUSAL
from ...ir.primitives.composite import Composite, body_graph
from ...ir.primitives.experts import Experts, ExpertsGrad
from ...ir.types import TensorType
from ...ir.uses import Pass, cached_per_graph, passes
from ...sharding.cluster import Device
from .fusion_model import MATMULS


def model_flops(graph: Graph) -> float:
    """Those of one step, over all micro-batches and devices."""
    return sum(_by_dtype(graph).values())


def peak_flops(graph: Graph, device: Device) -> float | None:
    """A device's peak FLOP/s in the dtype of most of the graph's matmuls. None if the cluster file states none."""
    if not (device.peak_gflops and model_flops(graph)):
        return None
    ((dtype, _),) = _by_dtype(graph).most_common(1)
    stated = getattr(device.peak_gflops, dtype.name, None)
    return stated and 1e9 * stated


@cached_per_graph
def _by_dtype(graph: Graph) -> Counter[np.dtype]:
    found: Counter[np.dtype] = Counter()
    for node, in_pass in passes(graph).items():
        if node.inputs and not node.tags.is_remat and in_pass is not Pass.UPDATE:
            found[node.inputs[0].dtype] += node.tags.trip_count * _flops(node.primitive, node.input_types)
    return found


@functools.lru_cache(maxsize=4096)
def _flops(primitive: Primitive, operands: tuple[TensorType, ...]) -> int:
    if isinstance(primitive, ExpertsGrad):  # Two of its matmuls compute the hidden layer again.
        return primitive.flops(*operands) * (primitive.matmuls - 2) // primitive.matmuls
    if isinstance(primitive, (*MATMULS, Experts)):
        return primitive.flops(*operands)
    if isinstance(primitive, AttentionGrad):
        return 2 * _flops(primitive.attention, operands[: primitive.forward_operands])
    if not isinstance(primitive, Composite):
        return 0
    whole = sum(_flops(node.primitive, node.input_types) for node in body_graph(primitive, operands).nodes)
    if isinstance(primitive, Attention):  # A window counts by how much of the causal scores it leaves.
        queries, keys = score_shape(*operands[:2])[-2:]
        own, causal = (band.busiest_share(queries, keys, 1) for band in (primitive.band, CAUSAL))
        return round(whole * min(1, own / causal))
    return whole
