"""The stages from one rank's graph to its Program, in order."""

from collections import defaultdict
from types import MappingProxyType

from ....ir.graph import Graph
from ....ir.primitives.attention import Attention
from .arena import lay_out
from .attention import attention_kernel
from .fusion import Group, fuse
from .in_place import written_in_place
from .kernel import build_kernel
from .program import Call, KernelCall, Program
from .schedule import without_dead
from .statements import PrimitiveCall
from .translation import translate
from .views import Buffer


def lower(graph: Graph) -> Program:
    """It touches no tensor's data and makes no machine code, so the graph may be of any size."""
    actions, inputs, state, outputs = translate(graph)
    calls = calls_of(fuse(written_in_place(without_dead(actions))))
    offsets, arena_bytes = lay_out(calls)
    return Program(calls, inputs, state, outputs, MappingProxyType(offsets), arena_bytes)


def calls_of(groups: list[Group]) -> tuple[Call, ...]:
    readers: dict[Buffer, set[Group]] = defaultdict(set)
    for group in groups:
        for action in group.actions:
            for operand in action.operands:
                readers[operand.buffer].add(group)

    def call(group: Group) -> Call:
        if isinstance(first := group.actions[0], PrimitiveCall):
            is_attention = isinstance(first.primitive, Attention)
            return KernelCall(*attention_kernel(first), first.attributions) if is_attention else first
        kernel, arguments = build_kernel(group, lambda x: x.home != "arena" or readers[x] != {group})
        return KernelCall(
            kernel, arguments, tuple(dict.fromkeys(action.attribution for action in group.actions))
        )

    return tuple(map(call, groups))
