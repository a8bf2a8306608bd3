"""A plan beside the presets, and beside itself on other numbers of devices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..planner.memory.fit import Problem, fit_baseline
from ..planner.memory.fitted_plan import DoesNotFit
from ..planner.search.presets import STRATEGIES, StrategyError
from ..sharding.constraints import ConstraintError
from ..sharding.sharding import Sharding
from ..util.formatting import size_text, table, time_text
from .text import Report


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


class Comparison:
    """A plan and its baselines: the presets, for the same graph, cluster, memory limit and input shardings."""

    def __init__(
        self,
        chosen: Report,
        input_shardings: Sequence[Sharding | None],
        presets: Sequence[str] = STRATEGIES[1:],
    ) -> None:
        self.chosen = chosen
        self.baselines: dict[str, Report] = {}
        """Each preset's plan. If none fits, its minimum-memory plan; or its fastest, if its state is too large."""
        self.inapplicable: dict[str, str] = {}
        """The reason why each of the other presets can't apply."""
        plan = chosen.plan
        problem = Problem(chosen.graph, chosen.devices, plan.cluster, input_shardings)
        for name in presets:
            try:
                self.baselines[name] = Report(fit_baseline(problem, name, plan.memory_limit))
            except DoesNotFit as error:
                self.baselines[name] = Report(error.least)
            except (ConstraintError, StrategyError) as error:
                self.inapplicable[name] = str(error)

    def plans(self) -> dict[str, Report | str]:
        return {"this plan": self.chosen, **self.baselines, **self.inapplicable}

    def best_preset(self) -> str | None:
        fitting = [name for name, report in self.baselines.items() if report.fits]
        return min(fitting, key=lambda name: self.baselines[name].step_seconds, default=None)

    def verdict(self, report: Report) -> str:
        if not report.fits:
            return "doesn't fit"
        notes = ["recomputes"] if report.recomputed else []
        if report is not self.chosen and self.chosen.step_seconds:
            notes.insert(0, f"{report.step_seconds / self.chosen.step_seconds:.2f}x the time")
        return ", ".join(notes)

    def to_dict(self) -> dict[str, Any]:
        return {
            "baselines": {name: report.figures() for name, report in self.baselines.items()},
            "inapplicable_baselines": dict(self.inapplicable),
        }

    def __str__(self) -> str:
        rows = [
            (name, "-", "-", "-", "-", f"doesn't apply: {other}")
            if isinstance(other, str)
            else (name, *_figures(other), self.verdict(other))
            for name, other in self.plans().items()
        ]
        return table(("plan", *_FIGURES, ""), rows)


def scaling(comparisons: Sequence[Comparison]) -> Table:
    """The table of strong scaling, relative to the fewest devices on which a plan fits."""
    fitting = [each.chosen for each in comparisons if each.chosen.fits]
    base = min(fitting, key=lambda report: report.devices, default=None)
    rows = []
    for comparison in comparisons:
        report, best = comparison.chosen, comparison.best_preset()
        devices, gains = report.devices, ("doesn't fit", "-")
        if base and report.fits:
            speed_up = base.step_seconds / report.step_seconds
            gains = f"{speed_up:.2f}x", f"{speed_up * base.devices / devices:.0%}"
        preset = (
            f"{best}, {time_text(comparison.baselines[best].step_seconds)}"
            if best
            else "none fits"
            if comparison.baselines
            else "-"
        )
        rows.append((str(devices), *_figures(report), *gains, preset))
    return Table(("devices", *_FIGURES, "speed-up", "efficiency", "best preset"), rows)


_FIGURES = ("mesh", "step", "peak memory", "sends")


def _figures(report: Report) -> tuple[str, ...]:
    return (
        report.mesh_text(),
        time_text(report.step_seconds),
        size_text(report.peak_bytes),
        size_text(report.comm_bytes),
    )
