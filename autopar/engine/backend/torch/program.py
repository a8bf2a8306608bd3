"""A rank's step for the PyTorch back end, and the memory that it is predicted to need."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from msgspec import structs

from ...ir.graph import Graph, Node
from ...ir.primitives.attention import Attention
from ...ir.primitives.composite import body_graph
from ...ir.primitives.contraction import Contract
from ...planner.cost.peak_memory import PeakMemory
from ...sharding.cluster import Cluster
from ...sharding.plan import ShardingPlan
from ...spmd.outline import Outline, outline
from ...spmd.partition import partition
from ...spmd.schedule import Part


@dataclass(frozen=True, eq=False)
class TorchProgram:
    outline: Outline
    memory_bytes: int

    @property
    def parts(self) -> Collection[Part]:
        return self.outline.parts.keys()


def lower(plan: ShardingPlan, rank: int, first_rank: int) -> TorchProgram:
    """Inductor assigns buffers only as it compiles, which is too slow for a search. So memory is predicted."""
    graph = partition(plan, rank, first_rank)
    predicted = PeakMemory(replace(plan, cluster=with_inductor_kernels(plan.cluster))).peak_bytes
    return TorchProgram(outline(graph), predicted + _most_scores_bytes(graph))


def with_inductor_kernels(cluster: Cluster) -> Cluster:
    """The cluster with the kernel model that describes Inductor's fusion, whatever the device."""
    return structs.replace(cluster, device=structs.replace(cluster.device, kernels="gpu"))


def _most_scores_bytes(graph: Graph) -> int:
    """Attention runs as its matmuls and softmax, and so stores scores, which the kernel model doesn't expect."""

    def scores_bytes(node: Node, attention: Attention) -> int:
        body = body_graph(attention, node.input_types)
        matmuls = [each for each in body.nodes if isinstance(each.primitive, Contract)]
        stored = {value for each in matmuls for value in (*each.inputs, *each.outputs)}
        return sum(value.type.nbytes for value in stored - {*body.inputs, *body.outputs})

    return max(
        (scores_bytes(x, x.primitive) for x in graph.nodes if isinstance(x.primitive, Attention)), default=0
    )
