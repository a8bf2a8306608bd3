"""The host's time to queue a step's kernels, which is a floor under the time of the passes.

The host runs ahead of the device, so long kernels make up for short ones, and only the totals count. The floor is
the same for every sharding, so the search leaves it out, and its lower bound stays one.
"""

from ...ir.graph import Graph
from ...ir.tags import NodeTags, Phase
from ...ir.uses import Pass, passes
from ...passes.loop_phases import loop_of
from ...sharding.spmd_graph import Reshard
from .cost_model import CostModel
from .peak_memory import PeakMemory


def event_seconds(peak_memory: PeakMemory, model: CostModel) -> list[float]:
    """The time of each of a plan's events. Where the host is the slower, they are stretched to its pace."""
    seconds = list(map(model.event_seconds, peak_memory.events))
    if not (host := _host_seconds(model)):
        return seconds
    tags = (each.tags if isinstance(each, Reshard) else each.node.tags for each in peak_memory.events)
    paced = [_is_paced(model.graph, each) for each in tags]
    device = sum(each for each, is_paced in zip(seconds, paced, strict=True) if is_paced)
    if not 0 < device < host:
        return seconds
    return [each * host / device if is_paced else each for each, is_paced in zip(seconds, paced, strict=True)]


def idle_seconds(peak_memory: PeakMemory, model: CostModel, devices: int) -> float:
    """The time in a step for which a device waits for its host."""
    if not (host := _host_seconds(model)):
        return 0.0
    micro_batches = loop.count if (loop := loop_of(model.graph)) else 1
    if host <= micro_batches * sum(model.pass_seconds.values()) / devices:  # No plan is that fast.
        return 0.0
    return sum(event_seconds(peak_memory, model)) - sum(map(model.event_seconds, peak_memory.events))


def _host_seconds(model: CostModel) -> float:
    """The update's kernels don't count, since a framework queues many weights' at once."""
    if not (each := 1e-6 * model.cluster.device.dispatch_microseconds):
        return 0.0
    graph, kernels = model.graph, set(model.kernels.fusion.kernels.values())
    return each * sum(
        node.tags.trip_count
        for node in kernels
        if passes(graph)[node] is not Pass.UPDATE and _is_paced(graph, node.tags)
    )


def _is_paced(graph: Graph, tags: NodeTags) -> bool:
    """Whether the host can queue kernels meanwhile. What follows a loop must wait for its last one."""
    return tags.phase is Phase.LOOP or not loop_of(graph)
