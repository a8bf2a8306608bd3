"""The lowering passes from one rank's graph to its Program, in order."""

import itertools
from collections import defaultdict
from types import MappingProxyType

from ....ir.graph import Graph
from ....ir.primitives.fused_scores import FusedScores
from ....ir.primitives.reduction import ALONG_AXIS
from ....spmd.outline import outline
from .along_axis import along_axis_kernel
from .attention import attention_kernel
from .fusion import Group, fuse
from .in_place import written_in_place
from .kernel import build_kernel
from .micro_batches import lay_out_parts, split_at_boundaries, translate_parts
from .program import Call, CpuProgram, KernelCall
from .schedule import without_dead
from .statements import PrimitiveCall, is_native
from .upcasts import with_repeated_upcasts
from .views import Buffer


def lower(graph: Graph) -> CpuProgram:
    """Lower a graph. This reads no tensor's data and generates no machine code, so the graph may be of any size."""
    parts = outline(graph)
    (operations, inputs, state, outputs), accumulators = translate_parts(parts)
    operations_by_part = split_at_boundaries(written_in_place(without_dead(operations)))
    groups = with_repeated_upcasts(list(map(fuse, operations_by_part)))
    remaining = iter(calls_of([group for part in groups for group in part]))
    calls = {
        part: list(itertools.islice(remaining, len(own)))
        for part, own in zip(parts.parts, groups, strict=True)
    }
    slots, offsets, arena_bytes = lay_out_parts(calls, accumulators, parts.occupancy)
    return CpuProgram(
        slots, inputs, state, outputs, MappingProxyType(offsets), arena_bytes, parts.message_bytes
    )


def calls_of(groups: list[Group]) -> tuple[Call, ...]:
    consumers: dict[Buffer, set[Group]] = defaultdict(set)
    for group in groups:
        for operation in group.operations:
            for operand in operation.operands:
                consumers[operand.buffer].add(group)

    def call(group: Group) -> Call:
        if isinstance(first := group.operations[0], PrimitiveCall):
            if isinstance(first.primitive, FusedScores):
                return KernelCall(*attention_kernel(first), first.attributions)
            if isinstance(first.primitive, ALONG_AXIS) and is_native(first.operands[0].dtype):
                return KernelCall(*along_axis_kernel(first), first.attributions)
            return first
        kernel, arguments = build_kernel(group, lambda x: x.home != "arena" or consumers[x] != {group})
        return KernelCall(
            kernel, arguments, tuple(dict.fromkeys(operation.attribution for operation in group.operations))
        )

    return tuple(map(call, groups))
