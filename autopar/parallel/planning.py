"""Planning without running."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .. import context
from ..common.api import compile_only, settings_of
from ..engine.planner.pipeline.plan import Plan as StagedPlan
from ..engine.report.comparison import Comparison
from ..engine.report.html import page
from ..engine.report.overview import DEFAULT_TOKENS, MAX_TOKENS
from ..engine.report.pipeline import report_of
from ..engine.report.pipeline_baselines import comparison_of
from ..engine.report.text import Report
from ..engine.runtime.input_sharding import input_shardings
from ..engine.sharding.layout import Framework
from ..engine.sharding.sharding import Sharding

__all__ = ["Plan", "plan"]


class Plan:
    """How a network is sharded, and what a step is predicted to cost. It prints as tables.

    `autopar.parallel.plan` makes one. The hand-made plans are searched for when they are first asked about.
    """

    def __init__(
        self,
        chosen: StagedPlan,
        arrivals: Sequence[Sharding | None] = (),
        tokens: int = DEFAULT_TOKENS,
        framework: Framework | None = None,
    ) -> None:
        self._chosen, self._arrivals, self._tokens, self._framework = chosen, arrivals, tokens, framework

    @functools.cached_property
    def _report(self) -> Report:
        return report_of(self._chosen, self._tokens, self._framework)

    @functools.cached_property
    def _comparison(self) -> Comparison:
        return comparison_of(self._report, self._arrivals)

    def summary(self) -> str:
        """The first few lines of what it prints."""
        return self._report.summary()

    def comparison(self) -> str:
        """A table of its time and memory, beside those of the usual hand-made plans."""
        return str(self._comparison)

    def to_dict(self, baselines: bool = True) -> dict[str, Any]:
        """Plain data, as `autopar plan --json` prints it. Without `baselines` it needs no further search."""
        return self._report.to_dict() | (self._comparison.to_dict() if baselines else {})

    def to_html(self, title: str = "Plan") -> str:
        """A page that needs no other file: layouts by layer, memory, collectives and the hand-made plans."""
        return page(title, [self._comparison])

    def __str__(self) -> str:
        return str(self._report)

    __repr__ = __str__


def plan(net: Callable[..., Any], *inputs: Any, tokens: float = DEFAULT_TOKENS) -> Plan:
    """The plan of `net` under the current context, for inputs of these global shapes.

    Nothing runs, MPI isn't loaded and no data is read, so `device_num` may be any number, and an input may be
    `Tensor(shape=..., dtype=...)`. The plan gives the device-hours of a run on so many `tokens`.
    """
    if not 1 <= tokens <= MAX_TOKENS:
        raise ValueError(f"'tokens' should be from 1 to {MAX_TOKENS:.0e}, but got {tokens}")
    compiled, _ = compile_only(net, inputs)
    with context._using(settings_of(net)):
        options = context._options()
        return Plan(
            compiled.plan, input_shardings(compiled.graph.inputs, options), int(tokens), options.framework
        )
