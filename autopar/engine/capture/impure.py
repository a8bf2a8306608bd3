"""Calls whose results or effects lie outside Python's objects, where no guard sees them: clocks, files, entropy."""

import builtins
import functools
import io
import os
import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir.origin import user_line
from .errors import refusal
from .state import current_scope

_CLOCKS = [
    getattr(time, name + unit)
    for name in ("time", "perf_counter", "monotonic", "process_time")
    for unit in ("", "_ns")
]
_OUTSIDE = frozenset(map(id, [*_CLOCKS, builtins.open, builtins.input, np.load, np.loadtxt, np.save]))
_SEEDED = frozenset(map(id, [random.Random, np.random.default_rng, np.random.RandomState]))
"""Without a seed, these take one from the system."""
_TORCH_DRAWS = ("rand", "normal", "bernoulli", "multinomial", "poisson")


def impure_call(function: Any) -> Callable[..., Any] | None:
    """What a trace calls in place of such a function, or None for any other."""
    owner = getattr(function, "__self__", None) if type(function) is type(len) else None
    is_date = (
        isinstance(owner, type) and owner.__module__ == "datetime" and function.__name__ in ("now", "today")
    )
    if (
        id(function) in _OUTSIDE
        or is_date
        or type(owner) is io.TextIOWrapper
        or isinstance(owner, io.BufferedIOBase)
    ):
        raise refusal(
            f"'{function.__name__}' must run at each call, which a graph can't do. Call it outside.",
            runs_op_by_op=True,
        )
    return functools.partial(_draw, function) if id(function) in _SEEDED or _draws(function) else None


def _draws(function: Any) -> bool:
    if type(function) not in (type(len), type(_draws), type(random.seed)):
        return False
    module = function.__module__
    return (
        function is os.urandom
        or module in ("secrets", "uuid")
        or (module == "torch" and function.__name__.startswith(_TORCH_DRAWS))
        or isinstance(getattr(function, "__self__", None), random.SystemRandom)
    )


def _draw(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if id(function) not in _SEEDED or all(seed is None for seed in (*args, *kwargs.values())):
        root = current_scope().root
        if not root.asks_for_graph():
            raise refusal(DRAWS, runs_op_by_op=True)
        root.constant_draw = user_line()
    return function(*args, **kwargs)


DRAWS = "a Python random draw differs at each call, which a graph can't do. Draw with ops, or pass it in."
