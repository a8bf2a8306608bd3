"""The part in which each node of a stage runs, and the send buffers that a schedule needs between two parts."""

import bisect
import functools
from collections import defaultdict

from ...ir.graph import Node
from ...ir.primitives.pipeline import Accumulate
from ...ir.tags import Part, PartKind, Phase
from ...ir.uses import uses
from ...passes.loop_phases import LIGHT
from ...spmd.schedule import Schedule
from ..cost.fusion_model import FUSIBLE
from .simulate import StageTimes, simulate
from .stage_assignment import StageAssignment

End = tuple[int, Part]
"""One end of a channel: a stage and a part of it."""


def weight_gradients(assignment: StageAssignment) -> set[Node]:
    """The nodes that a zero-bubble schedule defers: the matmuls that only accumulators need, and what follows them.

    The gradients of biases and norms aren't among them, since they take little time and would hold more tensors.
    Nor are those of the first virtual stage, for whose backward pass none waits.
    """
    flow, stages = assignment.flow, assignment.stages
    consumers, matmuls = uses(flow.graph), set[Node]()
    tails = {node for node in stages if isinstance(node.primitive, Accumulate)}
    for node in reversed(stages):
        if node in flow.backward_nodes and node.tags.phase is Phase.LOOP and not node.primitive.has_effects:
            readers = [use.node for value in node.outputs for use in consumers[value]]
            if stages[node] and all(
                each and each in tails and stages[each] == stages[node] for each in readers
            ):
                (tails if isinstance(node.primitive, (*LIGHT, *FUSIBLE)) else matmuls).add(node)
    deferred, producers = matmuls, flow.graph.producers
    for node in stages:
        if node in tails and not deferred.isdisjoint(map(producers.get, node.inputs)):
            deferred.add(node)
    return deferred


@functools.lru_cache(maxsize=4096)
def send_buffers(schedule: Schedule, stages: int, count: int, sender: End, receiver: End) -> int:
    """How many of a channel's messages may be under way at once.

    It is the most in a simulated run, in which no sender has to wait for a buffer. So waiting can't deadlock.
    """
    starts, ends = _even_run(schedule, stages, count)
    return max(
        index + 1 - bisect.bisect_right(ends[receiver], start) for index, start in enumerate(starts[sender])
    )


@functools.lru_cache(maxsize=4)
def _even_run(
    schedule: Schedule, stages: int, count: int
) -> tuple[dict[End, list[float]], dict[End, list[float]]]:
    """When each part starts and ends for each micro-batch, if all virtual stages are alike."""
    table = schedule.table(stages, count)
    backward = 1.0 if schedule.splits_backward else 2.0
    parts = {part: backward if part.kind is PartKind.BACKWARD else 1.0 for part, _ in table[0]}
    times = StageTimes(parts, dict.fromkeys(parts, schedule.warmup_depth - 1.0))
    starts, ends = defaultdict[End, list[float]](list), defaultdict[End, list[float]](list)
    for stage, spans in enumerate(simulate([times] * stages, table)):
        for (part, _), start, end in spans:
            starts[stage, part].append(start)
            ends[stage, part].append(end)
    return starts, ends
