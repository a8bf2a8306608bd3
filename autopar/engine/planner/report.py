"""What a plan is predicted to cost, and the plan in the user's terms."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .communication import step_seconds
from .costs import CostModel
from .itinerary import Compute, Itinerary, Move
from .plan import Plan
from .strategies import Strategy


class Report:
    """Times are those of the busiest rank, and so are sizes."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._model = CostModel(plan.graph, plan.cluster)
        events = Itinerary(plan).events
        self.collectives = [event for event in events if isinstance(event, Move) and event.step.is_collective]
        self.comm_bytes = sum(map(_bytes_sent, self.collectives))
        self.comm_seconds = sum(map(self._seconds, self.collectives))
        self.step_seconds = sum(map(self._seconds, events), 0.0)
        self.state = [
            (value, layout)
            for value, layout in zip(plan.graph.state, plan.state_layouts, strict=True)
            if value.name
        ]

    def to_dict(self) -> dict[str, Any]:
        return {
            "mesh": list(self.plan.mesh.shape),
            "step_seconds": self.step_seconds,
            "comm_bytes": self.comm_bytes,
            "search_seconds": self.plan.search_seconds,
            "parameters": {value.name: list(layout.slices) for value, layout in self.state},
        }

    def summary(self) -> str:
        plan = self.plan
        devices = " x ".join(map(str, plan.mesh.shape)) + (" device" if plan.mesh.size == 1 else " devices")
        sharded = sum(not layout.is_replicated for _, layout in self.state)
        held = sum(layout.local_type(value.type, 0).nbytes for value, layout in self.state)
        whole = sum(value.type.nbytes for value, _ in self.state)
        kinds = Counter(move.step.kind.value for move in self.collectives)
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        caveat = "" if plan.is_exact else " (the graph is too wide to search exactly)"
        return (
            f"Plan for {devices}, found in {_time(plan.search_seconds)}{caveat}\n"
            f"  state        {sharded} of {len(self.state)} tensors sharded; "
            f"a device holds {_size(held)} of {_size(whole)}\n"
            f"  collectives  {counts or 'none'}; a device sends {_size(self.comm_bytes)}\n"
            f"  predicted    {_time(self.step_seconds)} a step, {_time(self.comm_seconds)} of it communicating"
        )

    def __str__(self) -> str:
        plan, graph = self.plan, self.plan.graph
        tensors = [
            (f"{role} {place}", value, layout)
            for role, values, layouts in (
                ("input", graph.inputs, plan.input_layouts),
                ("output", graph.outputs, plan.output_layouts),
            )
            for place, (value, layout) in enumerate(zip(values, layouts, strict=True))
        ]
        tensors += [(value.name, value, layout) for value, layout in self.state]
        layouts = [
            (name, str(value.type), str(layout), _size(layout.local_type(value.type, 0).nbytes))
            for name, value, layout in tensors
        ]
        collectives = [
            (
                move.step.kind.value,
                f"{move.source.value.name} {move.source.value.type}".strip(),
                _size(_bytes_sent(move)),
                _time(self._seconds(move)),
                str(replace(move.origin, file=Path(move.origin.file).name)),
            )
            for move in self.collectives
        ]
        parts = [
            self.summary(),
            _table(("tensor", "type", "layout", "a device holds"), layouts),
            _table(("collective", "of", "sends", "time", "for"), collectives),
        ]
        return "\n\n".join(filter(None, parts))

    def _seconds(self, event: Compute | Move) -> float:
        if isinstance(event, Move):
            return step_seconds(event.step, event.source.value.type, self.plan.cluster)
        inputs, outputs = (tuple(copy.layout for copy in side) for side in (event.operands, event.results))
        return self._model.node_seconds(event.node, [Strategy(inputs, outputs)])[0]


def _bytes_sent(move: Move) -> int:
    return move.step.bytes_sent(move.source.value.type)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))


def _scaled(number: float, base: int, units: Sequence[str]) -> str:
    power = next((power for power in range(len(units)) if number < base ** (power + 1)), len(units) - 1)
    return f"{number / base**power:.{1 if power else 0}f} {units[power]}"


def _size(count: int) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def _time(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("us", "ms", "s"))
