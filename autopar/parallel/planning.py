"""Planning without running."""

import functools
from collections.abc import Callable
from typing import Any

from ..common.api import compile_only
from ..engine import planner
from ..engine.planner.report import Report

__all__ = ["Plan", "plan"]


class Plan:
    """How a network is sharded, and what a step is predicted to cost. It prints as a table.

    `autopar.parallel.plan` makes one.
    """

    def __init__(self, chosen: planner.Plan) -> None:
        self._chosen = chosen

    @functools.cached_property
    def _report(self) -> Report:
        return Report(self._chosen)

    def summary(self) -> str:
        """The first few lines of the table."""
        return self._report.summary()

    def to_dict(self) -> dict[str, Any]:
        """Plain data: `mesh`, `step_seconds`, `comm_bytes` (sent by one device), `search_seconds`, and
        `parameters`, from each name to its slice counts."""
        return self._report.to_dict()

    def __str__(self) -> str:
        return str(self._report)

    __repr__ = __str__


def plan(net: Callable[..., Any], *inputs: Any) -> Plan:
    """The plan of `net` under the current context, for inputs of these global shapes.

    Nothing runs, MPI isn't loaded and no data is read, so `device_num` may be any number, and an input may be
    `Tensor(shape=..., dtype=...)`.
    """
    compiled, _ = compile_only(net, inputs)
    return Plan(compiled.plan)
