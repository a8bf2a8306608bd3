"""The picture of the speed table."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from .contenders import Contender, Report


def draw(results: Mapping[str, Mapping[Contender, Report]], path: Path) -> None:
    """A panel for each workload, with a bar for each contender."""
    rows = list(
        dict.fromkeys(each for reports in results.values() for each in reports if each.framework != "peak")
    )
    places = {each: index + 0.7 * (each.cores > 1) for index, each in enumerate(rows)}
    figure = Figure((2.2 + 2.1 * len(results), 0.9 + 0.25 * len(rows)), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, (workload, reports) in zip(panels, results.items(), strict=True):
        shown = [each for each in rows if each in reports]
        bars = panel.barh(
            [places[each] for each in shown],
            [1e3 * reports[each].seconds for each in shown],
            color=["#1f6feb" if each.framework == "autopar" else "#b6bdc6" for each in shown],
        )
        panel.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
        panel.set(title=workload, xticks=[], xmargin=0.2)
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(list(places.values()), [each.name for each in places], fontsize=9)
    panels[0].invert_yaxis()
    figure.supxlabel("Milliseconds for a training step, on one core (above) and on two (below)", fontsize=10)
    figure.savefig(path)
