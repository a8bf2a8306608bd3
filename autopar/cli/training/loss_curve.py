"""A run's losses as an SVG picture."""

import math
from collections.abc import Sequence

import numpy as np

from .run_folder import Metrics

_WIDTH, _HEIGHT = 720, 420
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 690, 44, 370
_MOST_POINTS = 600
_TRAINING, _HELD_OUT = "#0072b2", "#d55e00"


def _ticks(low: float, high: float, least_gap: float) -> list[float]:
    """Round numbers, from at most `low` to at least `high`."""
    rough = max((high - low) / 6, least_gap)
    gap = next(
        gap for factor in (1, 2, 5, 10) if (gap := factor * 10 ** math.floor(math.log10(rough))) >= rough
    )
    first = math.floor(low / gap)
    return [index * gap for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def loss_curve(history: Sequence[Metrics], unit: str) -> str:
    """The SVG of a history that has a finite loss. In a long one, each point is the mean of several steps."""
    each = np.array([(metrics.step, metrics.loss) for metrics in history if metrics.loss is not None])
    training = [tuple(part.mean(0)) for part in np.array_split(each, min(len(each), _MOST_POINTS))]
    measured = [(0, history[0].eval_loss_before), *((metrics.step, metrics.eval_loss) for metrics in history)]
    held_out = [(step, loss) for step, loss in measured if isinstance(loss, float)]
    losses = [loss for _, loss in training + held_out]
    steps, levels = _ticks(0, history[-1].step, 1), _ticks(min(losses), max(losses), 1e-4 * max(1, *losses))

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / steps[-1], 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (loss - levels[0]) / (levels[-1] - levels[0]), 1)

    def line(points: Sequence[tuple[float, ...]], colour: str) -> str:
        path = " ".join(f"{x(step)},{y(loss)}" for step, loss in points)
        return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'

    def text(words: str, across: float, down: float, anchor: str = "middle", colour: str = "#333") -> str:
        return f'<text x="{across}" y="{down}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        *(line([(0, level), (steps[-1], level)], "#eee") for level in levels),
        *(text(f"{level:g}", _LEFT - 8, y(level) + 4, "end") for level in levels),
        *(text(f"{step:,.0f}", x(step), _BOTTOM + 20) for step in steps),
        text("step", (_LEFT + _RIGHT) / 2, _BOTTOM + 40),
        text(f"Loss, in nats a {unit}", _LEFT, 24, "start"),
        text("training", _RIGHT - 80, 24, "end", _TRAINING),
        text("held-out", _RIGHT, 24, "end", _HELD_OUT),
        line(training, _TRAINING),
        line(held_out, _HELD_OUT),
        *(f'<circle cx="{x(step)}" cy="{y(loss)}" r="3.5" fill="{_HELD_OUT}"/>' for step, loss in held_out),
        "</svg>\n",
    ]
    return "\n".join(parts)
