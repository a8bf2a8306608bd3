"""Where to cut the forward pass: a stage for each of its nodes."""

import functools
import itertools
import statistics
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...ir.graph import Value
from ...ir.origin import user_line
from ...sharding.cluster import Cluster
from ...sharding.sharding import Mesh
from ...sharding.strategies import replicated_strategy
from ...spmd.schedule import in_flight
from ..cost.cost_model import CostModel
from .stage_assignment import Flow, StageAssignment, StageError

_FEW = 128
"""With more places to cut than this, only the narrower half is tried."""

_MOST = 512

_POWER = 8
"""The sum of this power of the stages' times is least. The slowest stage then counts most, and the others are even."""


class _Heed(NamedTuple):
    """What the cuts even out."""

    memory: float
    """From 0, for time alone, to 1."""
    activations: bool = True
    """Whether they count as memory. They hardly do if they are recomputed."""


_HEEDS = _Heed(0), _Heed(0.4), _Heed(0.7), _Heed(1), _Heed(1, activations=False)


class StageCuts:
    """A cut at `place` comes before `flow.line[place]`."""

    def __init__(self, flow: Flow, cluster: Cluster) -> None:
        self._flow, self._cluster = flow, cluster
        self._runs = max((node.tags.trip_count for node in flow.line), default=1)

    def as_labelled(self, count: int) -> list[int] | None:
        """By each Cell's `pipeline_stage`. None if none is set."""
        flow = self._flow
        preferred_stages = [node.tags.stage or 0 for node in flow.line]
        for node, preferred_stage in zip(flow.line, preferred_stages, strict=True):
            if preferred_stage >= count:
                raise StageError(
                    f"{node.attribution} has pipeline_stage {preferred_stage}, but with pipeline_stages={count} "
                    f"the stages are 0 to {count - 1}"
                )
        if not any(preferred_stages):
            return None
        if flow.graph.has_backward_pass and (surprise := self._surprise(preferred_stages, count)):
            warnings.warn_explicit(surprise, UserWarning, *user_line())
        return preferred_stages

    def _surprise(self, preferred_stages: Sequence[int], count: int) -> str | None:
        """What these labels lead to that the user can't have meant."""
        flow = self._flow
        staging = StageAssignment(flow, dict(zip(flow.line, preferred_stages, strict=True)), {})
        for node, weights in zip(flow.line, self._first_reads, strict=True):
            if weights and node.tags.stage not in (None, stage := staging.stages[node]):
                return (
                    f"{node.attribution} has pipeline_stage {node.tags.stage}, but runs in stage {stage}, "
                    "since it reads a result of that stage. Number the stages in the order in which they run"
                )
        if idle := set(range(count)) - set(map(staging.stages.__getitem__, flow.line)):
            return f"pipeline_stages is {count}, but no Cell has pipeline_stage {min(idle)}, so its ranks stand idle"
        return None

    def around(self, owner_stages: Mapping[Value, int]) -> list[int]:
        """Each node goes where its Parameters are, and the cuts between those are the narrowest."""
        preferred_stages, stage, last = list[int](), 0, None
        for place, weights in enumerate(self._first_reads):
            if stages := [owner_stages[weight] for weight in weights if weight in owner_stages]:
                stage, cut = max(stages), 0
                if last is not None:
                    between = [each for each in self._places if last < each <= place]
                    cut = min(reversed(between), key=self._narrowness, default=last + 1)
                preferred_stages[cut:], last = [stage] * (place - cut), place
            preferred_stages.append(stage)
        return preferred_stages

    def ever_leaner(self, hosts: Sequence[range]) -> Iterator[list[int]]:
        """The cuts that even out time, and then others that give up more and more of that to even out memory."""
        found = []
        for heed in _HEEDS:
            if (preferred_stages := self.balanced(hosts, heed)) not in found:
                found.append(preferred_stages)
                yield preferred_stages

    def balanced(self, hosts: Sequence[range], heed: _Heed = _HEEDS[0]) -> list[int]:
        """For stages on these hosts, counting the time of what they receive."""
        count, line = len(hosts), self._flow.line
        places = self._narrow if len(self._narrow) >= count - 1 else self._places
        if len(places) < count - 1:
            raise StageError(f"the forward pass has too few operations for {count} stages: {len(places) + 1}")
        edges = np.array([0, *places[:: -(len(places) // -max(_MOST, 2 * count))], len(line)])
        link = (hosts[0] != hosts[-1] and self._cluster.network) or self._cluster.link
        sending = np.array(self._widths)[edges] * 1e-9 / link.gb_per_second
        work, held, saved = (
            ahead[edges] - ahead[edges, None] for ahead in (self._work, self._held, self._saved)
        )
        seconds = work + sending + sending[:, None]
        copies = [heed.activations * in_flight(self._runs, later, 1) for later in reversed(range(count))]
        all_bytes = held.max() + statistics.mean(copies) * saved.max() or 1

        def costs(stage: int) -> np.ndarray:
            """If it runs from the edge of a row to that of a column."""
            nbytes = held + copies[stage] * saved
            load = (1 - heed.memory) * seconds / (seconds.max() or 1) + heed.memory * nbytes / all_bytes
            return np.where(edges > edges[:, None], load**_POWER, np.inf)

        least, starts = costs(0)[0], []
        for stage in range(1, count):
            totals = least[:, None] + costs(stage)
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
        calls = {node.tags.call: place for node, place in places.items()}
        seconds = np.zeros(len(flow.line) + 1)
        for node in flow.anchored:
            place = calls.get(node.tags.call) if node in flow.returning else places.get(node)
            if place is not None:
                seconds[place + 1] += model.seconds(node, replicated_strategy(node, alone)) / self._runs
        return np.cumsum(seconds)

    @functools.cached_property
    def _first_reads(self) -> list[list[Value]]:
        """For each node, the Parameters that none reads before it."""
        found, seen = list[list[Value]](), set[Value]()
        for node in self._flow.line:
            found.append([weight for weight in self._flow.weights_of(node) if weight not in seen])
            seen.update(found[-1])
        return found

    @functools.cached_property
    def _held(self) -> np.ndarray:
        """The bytes of the Parameters ahead of each place, with their gradients and their share of other state."""
        own = np.cumsum([0, *(sum(weight.type.nbytes for weight in each) for each in self._first_reads)])
        return own * (1 + sum(value.type.nbytes for value in self._flow.graph.state) / (own[-1] or 1))

    @functools.cached_property
    def _saved(self) -> np.ndarray:
        """The bytes that one micro-batch keeps for its backward pass, ahead of each place."""
        read = {value for node in self._flow.returning for value in node.inputs}
        kept = (read.intersection(node.outputs) for node in self._flow.line)
        return np.cumsum([0.0, *(sum(value.type.nbytes for value in each) for each in kept)])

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
        return [place for place, (before, after) in pairs if before.tags.call != after.tags.call]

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
