"""How much of a collective hides behind compute, as `spmd.overlap` schedules it.

Weights are gathered ahead of the layers that read them, and gradients are reduced behind them. A pass can hide no
more than its own time, but a limit on a sum is no pairwise cost. So each tensor gets a window of its own: a share
of the pass, in proportion to its size. The pass is taken as evenly sharded, so windows don't depend on the plan.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ...ir.graph import Graph, Value
from ...ir.primitives.pipeline import Accumulate
from ...ir.uses import Pass, uses
from ...passes.loop_phases import loop_of
from ...sharding.cluster import Overlap
from ...sharding.reshard import ReshardKind, ReshardStep
from .weights import gradients, is_copy, weights


class Window(NamedTuple):
    """The compute behind which one run of a reshard may hide, in seconds of a single device."""

    gathering: float = 0.0
    scattering: float = 0.0
    reducing: float = 0.0

    def hidden_seconds(self, step: ReshardStep, seconds: float, overlap: Overlap) -> float:
        match step.kind:
            case ReshardKind.ALL_GATHER:
                share, room = overlap.all_gather, self.gathering
            case ReshardKind.REDUCE_SCATTER:
                share, room = overlap.reduce_scatter, self.scattering
            case ReshardKind.ALL_REDUCE:
                share, room = overlap.all_reduce, self.reducing
            case _:
                return 0.0
        return min(share * seconds, room / step.source.mesh.size)


NO_WINDOW = Window()


class Windows:
    """The windows of a graph's weights and gradients. `seconds` are those of one micro-batch's passes."""

    def __init__(self, graph: Graph, seconds: Mapping[Pass, float], overlap: Overlap) -> None:
        self._graph, self._seconds = graph, seconds
        self._hides_outside_loop = overlap.outside_loop or not loop_of(graph)
        self._reads: dict[Value, list[Pass]] = {}
        """The passes that compute with each weight. Of a chain of casts and views, that is only the last."""
        self._gathered: Counter[Pass] = Counter()
        for value in weights(graph):
            reads = {use.in_pass for use in uses(graph)[value] if use.node and not is_copy(use.node)}
            self._reads[value] = sorted(reads - {Pass.UPDATE})
            self._gathered.update(dict.fromkeys(reads, value.type.size))
        self._finished = {
            value
            for value in gradients(graph)
            if any(use.in_pass is Pass.UPDATE for use in uses(graph)[value])
        }
        """The gradients as the backward pass leaves them, and the accumulators."""
        self._reduced = sum(value.type.size for value in self._finished if not self._is_accumulator(value))

    def of(self, value: Value, in_pass: Pass | None, is_in_loop: bool) -> Window:
        """The window of a reshard for the consumers of one pass or, with None, into the held sharding."""
        if not ((is_in_loop or self._hides_outside_loop) and value.type.size):
            return NO_WINDOW
        if reads := self._reads.get(value):
            if (in_pass := reads[0] if in_pass is None else in_pass) in reads:
                seconds = self._seconds[in_pass] / (2 if in_pass is Pass.BACKWARD else 1)
                return Window(gathering=seconds * value.type.size / self._gathered[in_pass])
        elif value in self._finished:
            # A reduce-scatter leaves half of the pass to the all-gathers. Only a gradient's first reshard has the
            # whole, or the search would spread an all-reduce over several.
            is_direct = self._is_accumulator(value) and len(uses(self._graph)[value]) == 1
            seconds = self._seconds[Pass.BACKWARD] * value.type.size / self._reduced
            return Window(scattering=seconds / 2, reducing=seconds * (in_pass is None or is_direct))
        return NO_WINDOW

    def _is_accumulator(self, value: Value) -> bool:
        return isinstance(self._graph.producers[value].primitive, Accumulate)
