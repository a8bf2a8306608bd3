"""`set_auto_parallel_context` as old scripts also spell it: an object with a getter and a setter for each key."""

from collections.abc import Callable
from typing import Any

from .. import context

_KEYS = {"all_reduce_fusion_split_indices": "all_reduce_fusion_config", "strategy_search_mode": "search_mode"}


class _AutoParallelContext:
    def __getattr__(self, method: str) -> Callable[..., Any]:
        verb, _, name = method.partition("_")
        key = _KEYS.get(name, name).removesuffix("_is_set")
        if verb not in ("get", "set") or key not in context._parallel.keys:
            raise AttributeError(f"auto_parallel_context() has no '{method}' in autopar")
        if name.endswith("_is_set"):
            return lambda: key in context._parallel.chosen
        if verb == "get":
            return lambda group="": context.get_auto_parallel_context(key)

        def setter(*values: Any, group: str = "", **named: Any) -> None:
            context.set_auto_parallel_context(**{key: [*values, *named.values()][0]})

        return setter

    def reset(self) -> None:
        context.reset_auto_parallel_context()


def auto_parallel_context() -> _AutoParallelContext:
    return _AutoParallelContext()
