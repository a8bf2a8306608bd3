"""Plans as a page: one file of HTML, with no script and nothing to fetch."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..ir.tags import PartKind
from ..ir.uses import Pass
from ..sharding.sharding import Sharding
from ..util.formatting import counted, size_text, time_text
from .comparison import Comparison, scaling
from .inventory import Tensors, most_held
from .layer_names import Pattern
from .text import Report

# The first of these stay apart for colour-blind readers.
_COLOURS = ("#2f6db5", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6b4fa0", "#c9bd1f")
_GREY = "#c3cad6"
_PASS_COLOURS = {Pass.FORWARD: "#8db4e2", Pass.BACKWARD: "#2f6db5", Pass.UPDATE: "#1b3a61"}
_PARTS = {
    PartKind.PROLOGUE: ("before the micro-batches", _GREY),
    PartKind.FORWARD: ("forward", "#9cc3f0"),
    PartKind.BACKWARD: ("backward", "#e69f00"),
    PartKind.WEIGHT_GRADIENT: ("weights' gradients", "#009e73"),
    PartKind.EPILOGUE: ("update", _PASS_COLOURS[Pass.UPDATE]),
}
_MOST_LABELS = 32


class _TableCell(NamedTuple):
    colour: str
    tip: str


class _Row(NamedTuple):
    name: str
    cells: dict[int | None, _TableCell | None]
    shardings: str
    held_bytes: int
    starts_layers: bool
    """Whether the layers' numbers are written above it."""

    @property
    def label_every(self) -> int:
        return 2 ** max(0, math.ceil(math.log2(len(self.cells) / _MOST_LABELS * 2)))


class _Map(NamedTuple):
    title: str
    rows: list[_Row]
    is_open: bool = True


class _Area(NamedTuple):
    path: str
    colour: str


class _Chart:
    """Memory over the step. A column shows the most of the moments that fall in it, so the peak is never lost."""

    width, height = 420, 200

    def __init__(self, report: Report) -> None:
        series, peak, limit = report.peak_memory.series, report.peak_memory.peak_bytes, report.memory_limit
        shown_limit = limit if limit and limit <= 4 * peak else None  # a far one would flatten the curve
        self._top = max(peak, shown_limit or 0, 1)
        self.limit_y = self._y(shown_limit) if shown_limit else None
        tick = 2 ** max(0, math.ceil(math.log2(self._top / 5)))
        self.ticks = [(self._y(size), size_text(size)) for size in range(0, self._top + 1, tick)]
        ends = list(itertools.accumulate(report.event_seconds, initial=0.0))[1:]
        edges = [bisect.bisect_left(ends, ends[-1] * x / self.width) for x in range(1, self.width) if ends]
        columns = [
            max(series[first : last + 1], key=lambda moment: moment.nbytes)
            for first, last in itertools.pairwise([0, *edges, len(series)] if series else [])
        ]
        self.areas, self.legend = [], {}
        for in_pass, run in itertools.groupby(enumerate(columns), lambda column: column[1].in_pass):
            tops = [(x, self._y(moment.nbytes)) for x, moment in run]
            outline = "".join(f"V{y}H{x + 1}" for x, y in tops)
            self.areas.append(
                _Area(f"M{tops[0][0]} {self.height}{outline}V{self.height}Z", _PASS_COLOURS[in_pass])
            )
            self.legend[in_pass.name.lower()] = _PASS_COLOURS[in_pass]
        if state := most_held(itertools.chain(*report.state)):
            self.areas.append(_Area(f"M0 {self.height}V{self._y(state)}H{self.width}V{self.height}Z", _GREY))
            self.legend[f"parameters and optimizer state, {size_text(state)}"] = _GREY

    def _y(self, size: int) -> float:
        return round(self.height * (1 - size / self._top), 1)


class _ScheduleChart:
    """A bar for each pass of each micro-batch, with its number where there is room."""

    width = 1120

    def __init__(self, report: Report) -> None:
        row = max(4, min(26, 320 // len(report.schedule)))
        self.height, scale = row * len(report.schedule), self.width / (report.step_seconds or 1)
        every = -(12 // -row)
        self.labels = [
            (row * (stage + 0.5) + 4, f"stage {stage}") for stage in range(0, len(report.schedule), every)
        ]
        self.numbers: list[tuple[float, float, int]] = []
        paths: dict[PartKind, list[str]] = {kind: [] for kind in _PARTS}
        for stage, spans in enumerate(report.schedule):
            for ((kind, _), micro_batch), start, end in spans:
                x, length = start * scale, (end - start) * scale
                if length > 0:
                    drawn = length - 1 if length > 4 else length
                    paths[kind].append(f"M{x:.2f} {row * stage + 1}h{drawn:.2f}v{row - 2}h{-drawn:.2f}z")
                if (
                    kind in (PartKind.FORWARD, PartKind.BACKWARD)
                    and row >= 12
                    and length >= 4 + 6 * len(str(micro_batch))
                ):
                    self.numbers.append((round(x + length / 2, 1), row * (stage + 0.5) + 4, micro_batch))
        self.areas = [_Area("".join(path), _PARTS[kind][1]) for kind, path in paths.items() if path]
        self.legend = dict(_PARTS[kind] for kind, path in paths.items() if path)


class _PlanView:
    """What the template shows of one plan."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.report = comparison, comparison.chosen
        self.chart = _Chart(self.report)
        self.schedule = _ScheduleChart(self.report) if self.report.schedule else None
        split = self.report.memory_split
        parts = zip(split, _COLOURS, split.values(), strict=False)
        free = (self.report.memory_limit or 0) - self.report.peak_bytes
        self.memory_parts = [*parts, *[("free", _GREY, free)] * (0 < free <= 3 * self.report.peak_bytes)]
        self.plans = comparison.plans()
        self.slowest = (
            max(other.step_seconds for other in self.plans.values() if isinstance(other, Report)) or 1
        )
        parameters, state = self.report.folded_parameters, self.report.folded_optimizer_state
        self.legend = _legend([*parameters, *state])
        repeats = _shardings_by_layer(parameters) == _shardings_by_layer(
            [group for group in state if group.prefixes[0]]
        )
        self.maps = [
            _Map("Parameters", _rows(parameters, self.legend)),
            _Map(
                "Optimizer state" + ", sharded as its parameters are" * repeats,
                _rows(state, self.legend),
                not repeats,
            ),
        ]


def page(title: str, comparisons: Sequence[Comparison]) -> str:
    """The HTML page of a plan, or of one model's plans on different numbers of devices."""
    import jinja2  # here, so that only those who want a page wait for it

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(size=size_text, time=time_text, counted=counted)
    return (
        environment.get_template("page.html")
        .render(
            title=title,
            views=list(map(_PlanView, comparisons)),
            scaling=scaling(comparisons) if len(comparisons) > 1 else None,
        )
        .lstrip()
    )


def _shardings_by_layer(groups: Sequence[Tensors]) -> set[tuple[Pattern, int | None, Sharding]]:
    return {(group.pattern, layer, group.members[0].sharding) for group in groups for layer in group.layers}


def _legend(groups: Sequence[Tensors]) -> dict[str, str]:
    """A colour for each sharding, the commonest first. Past the palette, hues are a golden angle apart."""
    counts = Counter(member.sharding_text for group in groups for member in group.members)
    colours = itertools.chain(
        _COLOURS, (f"hsl({137.5 * turn % 360}, 45%, 45%)" for turn in itertools.count())
    )
    return {
        sharding: _GREY if sharding == "replicated" else next(colours) for sharding, _ in counts.most_common()
    }


def _rows(groups: Sequence[Tensors], legend: Mapping[str, str]) -> list[_Row]:
    """A row for each pattern of names. The rows of one list of layers share their columns."""
    columns: dict[str, set[int]] = {}
    by_row: dict[tuple[Pattern, tuple[str, ...]], list[Tensors]] = {}
    for group in groups:
        columns.setdefault(group.pattern.before, set()).update(
            each for each in group.layers if each is not None
        )
        by_row.setdefault((group.pattern, tuple(group.prefixes)), []).append(group)
    rows: list[_Row] = []
    numbered = None
    for (pattern, _), parts in by_row.items():
        is_layered = parts[0].layers[0] is not None
        cells: dict[int | None, _TableCell | None] = dict.fromkeys(
            sorted(columns[pattern.before]) if is_layered else ()
        )
        for part in parts:
            for layer, member in zip(part.layers, part.members, strict=False):
                stage = f" of stage {member.stage}" if member.stage else ""
                holds = f"a device{stage} holds {size_text(member.held_bytes)}"
                tip = f"{member.name}\n{member.type}, {member.sharding_text}\n{holds}"
                cells[layer] = _TableCell(legend[member.sharding_text], tip)
        whole = parts[0]._replace(layers=[layer for part in parts for layer in part.layers])
        shardings = dict.fromkeys(part.members[0].sharding_text for part in parts)
        held = most_held(member for part in parts for member in part.members)
        rows.append(
            _Row(whole.name, cells, "; ".join(shardings), held, is_layered and numbered != pattern.before)
        )
        numbered = pattern.before if is_layered else numbered
    return rows
