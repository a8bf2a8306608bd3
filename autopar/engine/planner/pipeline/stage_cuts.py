"""Stage boundaries: a contiguous partition of the forward pass, balanced by dynamic programming."""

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
from ...passes.loop_phases import without_epilogue
from ...passes.remat import layer_of
from ...sharding.cluster import Cluster, Link
from ...sharding.sharding import Mesh
from ...sharding.strategies import replicated_strategy
from ..cost.cost_model import CostModel
from .stage_assignment import Dataflow, StageAssignment, StageError

_FEW = 128
"""The number of possible boundaries above which only the narrower half is tried."""

_MOST = 512

_POWER = 8
"""The power of the stages' loads whose sum is minimized. The slowest then counts most, and the others are even."""

_TILT = 1 + 1e-7
"""Breaks ties so that the larger stages come last, in one run: they hold the least, and few stages differ."""


class _Balance(NamedTuple):
    """The load that the boundaries balance."""

    memory: float
    """The weight of memory against time, from 0 to 1."""
    activations: bool = True
    """Whether activations count as memory. They hardly do if they are rematerialized."""


_BALANCES = _Balance(0), _Balance(0.4), _Balance(0.7), _Balance(1), _Balance(1, activations=False)


class StageCuts:
    """The choice of stage boundaries. A boundary at `position` comes before `flow.forward_nodes[position]`."""

    def __init__(self, flow: Dataflow, cluster: Cluster, whole_layers: bool = False) -> None:
        self._flow, self._cluster = flow, cluster
        self._whole_layers = whole_layers and bool(self._between_layers)
        self._micro_batches = max((node.tags.trip_count for node in flow.forward_nodes), default=1)

    def as_labelled(self, count: int, interleaves: bool) -> list[int] | None:
        """The preferred stages by each Cell's `pipeline_stage`. None if none is set."""
        flow = self._flow
        preferred_stages = [node.tags.stage or 0 for node in flow.forward_nodes]
        for node, preferred_stage in zip(flow.forward_nodes, preferred_stages, strict=True):
            if preferred_stage >= count:
                raise StageError(
                    f"{node.attribution} has pipeline_stage {preferred_stage}, but with pipeline_stages={count} "
                    f"the stages are 0 to {count - 1}"
                )
        if not any(preferred_stages):
            return None
        if interleaves:
            preferred_stages = self.in_chunks(preferred_stages, count)
        if flow.graph.has_backward_pass and (warning := self._label_warning(preferred_stages, count)):
            warnings.warn_explicit(warning, UserWarning, *user_line())
        return preferred_stages

    def _label_warning(self, preferred_stages: Sequence[int], count: int) -> str | None:
        """A warning, if these labels lead to something that the user can't have meant."""
        flow = self._flow
        assignment = StageAssignment(flow, dict(zip(flow.forward_nodes, preferred_stages, strict=True)), {})
        for node, weights in zip(flow.forward_nodes, self._first_reads, strict=True):
            if weights and node.tags.stage not in (None, stage := assignment.stages[node] % count):
                return (
                    f"{node.attribution} has pipeline_stage {node.tags.stage}, but runs in stage {stage}, "
                    "since it reads a result of that stage. Number the stages in the order in which they run, "
                    "or set pipeline_interleave"
                )
        if idle := set(range(count)) - {assignment.stages[node] % count for node in flow.forward_nodes}:
            return f"pipeline_stages is {count}, but no Cell has pipeline_stage {min(idle)}, so its ranks stand idle"
        return None

    def around(self, owner_stages: Mapping[Value, int], count: int) -> list[int]:
        """The preferred stages that put each node with its Parameters, with the narrowest boundaries between."""
        preferred_stages, stage, last = list[int](), 0, None
        for position, weights in enumerate(self._first_reads):
            if stages := [owner_stages[weight] for weight in weights if weight in owner_stages]:
                stage, cut = max(stages), 0
                if last is not None:
                    between = [each for each in self._boundaries if last < each <= position]
                    cut = min(reversed(between), key=self._narrowness, default=last + 1)
                preferred_stages[cut:], last = [stage] * (position - cut), position
            preferred_stages.append(stage)
        return self.in_chunks(preferred_stages, count)

    def in_chunks(self, preferred_stages: Sequence[int], count: int) -> list[int]:
        """The virtual stages for these real ones. A chunk begins where the data returns to an earlier Parameter."""
        nodes, found, reached = self._flow.forward_nodes, list[int](), dict[Value, int]()
        for node, stage, weights in zip(nodes, preferred_stages, self._first_reads, strict=True):
            latest = max((reached.get(value, 0) for value in node.inputs), default=0)
            own = latest - latest % count + stage
            found.append(own + count if weights and own < latest else max(own, latest))
            reached.update(dict.fromkeys(node.outputs, found[-1]))
        # What reads no activation, as a moving mean's decay doesn't, belongs to the chunk that needs it.
        needed: dict[Value, int] = {}
        for position, node in reversed(list(enumerate(nodes))):
            due = min((needed[value] for value in node.outputs if value in needed), default=found[position])
            found[position] += (due - found[position]) // count * count
            needed.update({value: min(needed.get(value, due), found[position]) for value in node.inputs})
        return found

    def candidates(self, hosts: Sequence[range], chunks: int = 1) -> Iterator[list[int]]:
        """The preferred stages that balance time, and then others that trade more and more of that for memory."""
        found = []
        for balance in _BALANCES:
            if (edges := self.balanced(hosts, chunks, balance)) not in found:
                found.append(edges)
                yield self.preferred_stages(edges)

    def preferred_stages(self, edges: Sequence[int]) -> list[int]:
        return np.repeat(np.arange(len(edges) - 1), np.diff(edges)).tolist()

    def balanced(
        self, hosts: Sequence[range], chunks: int = 1, balance: _Balance = _BALANCES[0]
    ) -> list[int]:
        """The positions at which the virtual stages begin, and the last one ends. Transfers count as load."""
        count = len(hosts) * chunks
        positions = self._positions(count, chunks)
        edges = np.array(
            [0, *positions[:: len(positions) // max(_MOST, 2 * count) + 1], len(self._flow.forward_nodes)]
        )
        sending = np.array(self.crossing_bytes)[edges] * 1e-9 / self.link(hosts).gb_per_second
        work, held, saved = (
            ahead[edges] - ahead[edges, None] for ahead in (self._work, self._held, self._saved)
        )
        seconds = work + sending + sending[:, None]
        copies = [
            balance.activations * min(self._micro_batches, -(later // -chunks))
            for later in range(count, 0, -1)
        ]
        all_bytes = held.max() + statistics.mean(copies) * saved.max() or 1

        @functools.lru_cache(maxsize=1)
        def costs(copies: int) -> np.ndarray:
            """A stage's cost if it runs from the boundary of a row to that of a column."""
            nbytes = held + copies * saved
            load = (1 - balance.memory) * seconds / (seconds.max() or 1) + balance.memory * nbytes / all_bytes
            return np.where(edges > edges[:, None], load**_POWER, np.inf)

        least, starts = costs(copies[0] * bool(balance.memory))[0], []
        for stage in range(1, count):
            totals = least[:, None] * _TILT + costs(copies[stage] * bool(balance.memory))
            least = totals.min(axis=0)
            starts.append(totals.argmin(axis=0))
        ends = itertools.accumulate(reversed(starts), lambda end, start: start[end], initial=len(edges) - 1)
        return [0, *sorted(edges[list(ends)].tolist())]

    def _positions(self, count: int, chunks: int) -> list[int]:
        """The best kind of boundaries of which there are enough. Chunks of whole layers leave few stages unlike."""
        kinds = [self._between_layers] * (chunks > 1 or self._whole_layers)
        kinds += [] if self._whole_layers else [self._narrow, self._boundaries]
        if (positions := next((each for each in kinds if len(each) >= count - 1), None)) is None:
            pieces = "layers" if self._whole_layers else "operations"
            wanted = f"{count // chunks} stages" + f" of {chunks} chunks" * (chunks > 1)
            raise StageError(
                f"the forward pass has too few {pieces} for {wanted}: it makes at most {self.most_stages} parts"
            )
        return positions

    def link(self, hosts: Sequence[range]) -> Link:
        """The slowest link between stages on these hosts."""
        return (hosts[0] != hosts[-1] and self._cluster.network) or self._cluster.link

    @property
    def layers(self) -> int:
        """The number of layers. What comes before the first counts as one, and so does what follows the last."""
        return len(self._between_layers) + 1

    @property
    def most_stages(self) -> int:
        return self.layers if self._whole_layers else len(self._boundaries) + 1

    def seconds(self, start: int = 0, stop: int = -1) -> float:
        """The time of one micro-batch on one device, forward and backward, between two positions."""
        return float(self._work[stop] - self._work[start])

    @functools.cached_property
    def _work(self) -> np.ndarray:
        """The seconds of one micro-batch on one device, before each position. Gradients count with their ops."""
        flow, alone = self._flow, Mesh((1,))
        model = CostModel(without_epilogue(flow.graph), self._cluster)
        positions = {node: position for position, node in enumerate(flow.forward_nodes)}
        calls = {node.tags.call: position for node, position in positions.items()}
        seconds = np.zeros(len(flow.forward_nodes) + 1)
        for node in flow.staged_nodes:
            position = calls.get(node.tags.call) if node in flow.backward_nodes else positions.get(node)
            if position is not None:
                seconds[position + 1] += (
                    model.seconds(node, replicated_strategy(node, alone)) / self._micro_batches
                )
        return np.cumsum(seconds)

    @functools.cached_property
    def _first_reads(self) -> list[list[Value]]:
        """For each node, the Parameters that none reads before it."""
        found, seen = list[list[Value]](), set[Value]()
        for node in self._flow.forward_nodes:
            found.append([weight for weight in self._flow.weights_of(node) if weight not in seen])
            seen.update(found[-1])
        return found

    @functools.cached_property
    def _held(self) -> np.ndarray:
        """The bytes of the Parameters before each position, with their gradients and their share of other state."""
        own = np.cumsum([0, *(sum(weight.type.nbytes for weight in each) for each in self._first_reads)])
        return own * (1 + sum(value.type.nbytes for value in self._flow.graph.state) / (own[-1] or 1))

    @functools.cached_property
    def _saved(self) -> np.ndarray:
        """The bytes that one micro-batch saves for its backward pass, before each position."""
        read = {value for node in self._flow.backward_nodes for value in node.inputs}
        kept = (read.intersection(node.outputs) for node in self._flow.forward_nodes)
        return np.cumsum([0.0, *(sum(value.type.nbytes for value in each) for each in kept)])

    @functools.cached_property
    def crossing_bytes(self) -> list[int]:
        """The bytes that cross each position."""
        forward_nodes, lives = self._flow.forward_nodes, dict[Value, range]()
        for position, node in enumerate(forward_nodes):
            lives.update(
                {value: range(lives[value].start, position + 1) for value in node.inputs if value in lives}
            )
            lives.update(dict.fromkeys(node.outputs, range(position + 1, position + 1)))
        changes = Counter[int]()
        for value, life in lives.items():
            changes[life.start] += value.type.nbytes
            changes[life.stop] -= value.type.nbytes
        return list(itertools.accumulate(changes[position] for position in range(len(forward_nodes) + 1)))

    def _narrowness(self, position: int) -> tuple[int, int]:
        """A boundary's sort key: its bytes, and then its depth in the Cells."""
        paths = zip(
            *(node.origin.cells for node in self._flow.forward_nodes[position - 1 : position + 1]),
            strict=False,
        )
        return self.crossing_bytes[position], len(
            list(itertools.takewhile(lambda cells: cells[0] == cells[1], paths))
        )

    @functools.cached_property
    def _boundaries(self) -> list[int]:
        """The positions between two ops, so that each op's gradient is in its stage."""
        pairs = enumerate(itertools.pairwise(self._flow.forward_nodes), 1)
        return [position for position, (before, after) in pairs if before.tags.call != after.tags.call]

    @functools.cached_property
    def _between_layers(self) -> list[int]:
        """The boundaries before each layer, and after the last. An op between two layers goes with the first."""
        layers = list(map(layer_of, self._flow.forward_nodes))
        changes = [at for at in self._boundaries if layers[at - 1] != layers[at]]
        return [at for at in changes if layers[at] or at == changes[-1]]

    @functools.cached_property
    def _narrow(self) -> list[int]:
        """The boundaries no wider than their neighbours. Few stages then differ, and so few need a search."""
        own = list(map(self._narrowness, self._boundaries))
        found = [
            position
            for at, position in enumerate(self._boundaries)
            if own[at] == min(own[max(at - 1, 0) : at + 2])
        ]
        if len(found) <= _FEW:
            return found
        widest = statistics.median_low(self.crossing_bytes[position] for position in found)
        return [position for position in found if self.crossing_bytes[position] <= widest]
