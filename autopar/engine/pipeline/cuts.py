"""Where to cut the forward pass: a stage for each of its nodes."""

import functools
import itertools
import statistics
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from ..ir.graph import Value
from ..ir.origin import user_line
from ..planner import Cluster, Mesh
from ..planner.costs import CostModel
from ..planner.strategies import unsplit
from .staging import Flow, StageError

_FEW = 128
"""With more places to cut than this, only the narrower half is tried."""

_MOST = 512

_POWER = 8
"""The sum of this power of the stages' times is least. The slowest stage then counts most, and the others are even."""


class Cutter:
    """A cut at `place` comes before `flow.line[place]`."""

    def __init__(self, flow: Flow, cluster: Cluster) -> None:
        self._flow, self._cluster = flow, cluster

    def as_labelled(self, count: int) -> list[int] | None:
        """By each Cell's `pipeline_stage`. None if none is set."""
        line = self._flow.line
        for node in line:
            if node.origin.stage >= count:
                raise StageError(
                    f"{node.origin} has pipeline_stage {node.origin.stage}, but with pipeline_stages={count} "
                    f"the stages are 0 to {count - 1}"
                )
        wishes = [node.origin.stage for node in line]
        if not any(wishes):
            return None
        if self._flow.graph.has_backward_pass and (idle := sorted(set(range(count)) - set(wishes))):
            message = f"pipeline_stages is {count}, but no Cell has pipeline_stage {idle[0]}, so its ranks stand idle"
            warnings.warn_explicit(message, UserWarning, *user_line())
        return wishes

    def around(self, homes: Mapping[Value, int]) -> list[int]:
        """Each node goes where its Parameters are, and the cuts between those are the narrowest."""
        wishes, stage, seen = list[int](), 0, set[Value]()
        last = 0
        for place, node in enumerate(self._flow.line):
            weights = [each for each in self._flow.weights_of(node) if each in homes and each not in seen]
            if weights:
                seen.update(weights)
                stage = max(map(homes.__getitem__, weights))
                between = [cut for cut in self._places if last < cut <= place]
                cut = (
                    min(reversed(between), key=self._narrowness, default=last + 1)
                    if len(seen) > len(weights)
                    else 0
                )
                wishes[cut:], last = [stage] * (place - cut), place
            wishes.append(stage)
        return wishes

    def balanced(self, hosts: Sequence[range]) -> list[int]:
        """For stages on these hosts, counting the time of what they receive."""
        count, line = len(hosts), self._flow.line
        places = self._narrow if len(self._narrow) >= count - 1 else self._places
        if len(places) < count - 1:
            raise StageError(f"the forward pass has too few operations for {count} stages: {len(places) + 1}")
        edges = np.array([0, *places[:: -(len(places) // -max(_MOST, 2 * count))], len(line)])
        link = (hosts[0] != hosts[-1] and self._cluster.network) or self._cluster.link
        work = self._work[edges]
        sending = np.array(self._widths)[edges] * 1e-9 / link.gb_per_second
        seconds = work - work[:, None] + sending + sending[:, None]
        costs = np.where(edges > edges[:, None], (seconds / (seconds.max() or 1)) ** _POWER, np.inf)
        least, starts = costs[0], []
        for _ in range(count - 1):
            totals = least[:, None] + costs
            least = totals.min(axis=0)
            starts.append(totals.argmin(axis=0))
        ends = itertools.accumulate(reversed(starts), lambda end, start: start[end], initial=len(edges) - 1)
        return np.searchsorted(sorted(edges[list(ends)]), range(len(line)), side="right").tolist()

    @property
    def most_stages(self) -> int:
        return len(self._places) + 1

    def seconds(self, start: int = 0, stop: int = -1) -> float:
        """Of one micro-batch on one device, forward and backward, between two places."""
        return float(self._work[stop] - self._work[start])

    @functools.cached_property
    def _work(self) -> np.ndarray:
        """The seconds of one micro-batch on one device, ahead of each place. Gradients count with their ops."""
        flow, alone = self._flow, Mesh((1,))
        model = CostModel(flow.graph, self._cluster)
        places = {node: place for place, node in enumerate(flow.line)}
        calls = {node.origin.call: place for node, place in places.items()}
        seconds = np.zeros(len(flow.line) + 1)
        runs = max((node.origin.runs for node in flow.line), default=1)
        for node in flow.anchored:
            place = calls.get(node.origin.call) if node in flow.returning else places.get(node)
            if place is not None:
                seconds[place + 1] += model.seconds(node, unsplit(node, alone)) / runs
        return np.cumsum(seconds)

    @functools.cached_property
    def _widths(self) -> list[int]:
        """The bytes that cross each place."""
        line, lives = self._flow.line, dict[Value, range]()
        for place, node in enumerate(line):
            lives.update(
                {value: range(lives[value].start, place + 1) for value in node.inputs if value in lives}
            )
            lives.update(dict.fromkeys(node.outputs, range(place + 1, place + 1)))
        changes = Counter[int]()
        for value, life in lives.items():
            changes[life.start] += value.type.nbytes
            changes[life.stop] -= value.type.nbytes
        return list(itertools.accumulate(changes[place] for place in range(len(line) + 1)))

    def _narrowness(self, place: int) -> tuple[int, int]:
        """Of equally narrow places, the one between the outermost Cells is the least."""
        paths = zip(*(node.origin.cells for node in self._flow.line[place - 1 : place + 1]), strict=False)
        return self._widths[place], len(list(itertools.takewhile(lambda cells: cells[0] == cells[1], paths)))

    @functools.cached_property
    def _places(self) -> list[int]:
        """Those between two ops, so that each op's gradient is in its stage."""
        pairs = enumerate(itertools.pairwise(self._flow.line), 1)
        return [place for place, (before, after) in pairs if before.origin.call != after.origin.call]

    @functools.cached_property
    def _narrow(self) -> list[int]:
        """Those that are no wider than their neighbours. Few stages then differ, and so few need a search."""
        own = list(map(self._narrowness, self._places))
        found = [
            place for at, place in enumerate(self._places) if own[at] == min(own[max(at - 1, 0) : at + 2])
        ]
        if len(found) <= _FEW:
            return found
        widest = statistics.median_low(self._widths[place] for place in found)
        return [place for place in found if self._widths[place] <= widest]
