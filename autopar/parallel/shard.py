"""Sharding constraints on a call of any Cell or function."""

from collections.abc import Callable, Mapping
from typing import Any

from ..common.api import Compilable
from ..common.layout import Layout
from ..engine.capture.convert import convert
from ..ops._constraints import CallConstraints, Entry, Strategy

__all__ = ["Layout", "shard"]


class _Sharded(Compilable):
    def __init__(self, function: Callable[..., Any], constraints: CallConstraints) -> None:
        self._function, self._constraints = function, constraints

    def _inline(self, *args: Any, **kwargs: Any) -> Any:
        return self._constraints(convert(self._function), *args, **kwargs)


def shard(
    fn: Callable[..., Any],
    in_strategy: Strategy,
    out_strategy: Strategy | None = None,
    parameter_plan: Mapping[str, Entry] | None = None,
) -> Callable[..., Any]:
    """`fn`, with its inputs, outputs and named Parameters constrained by slice counts or `Layout`s."""
    if not callable(fn):
        raise TypeError(f"For 'shard', 'fn' should be a Cell or a function, but got {fn!r}")
    return _Sharded(fn, CallConstraints(fn, in_strategy, out_strategy, parameter_plan))
