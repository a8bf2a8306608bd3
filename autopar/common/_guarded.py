"""autopar's own process-wide state, which a traced function can read or change as it does the user's."""

import itertools
from typing import Any

from .. import context
from ..engine.capture.locations import RandomState
from ..engine.capture.reach import LIBRARY_STATE
from . import seed


class _InitializerCount(RandomState):
    """How many initializers have drawn their keys. A layer that `construct` makes draws anew at each call."""

    def get(self) -> int:
        count = next(seed._initializers)
        self.set(count)
        return count

    def set(self, content: Any) -> None:
        seed._initializers = itertools.count(content)


def guard_library_state() -> None:
    LIBRARY_STATE.update(
        {
            "": _InitializerCount(seed, "the initializers"),
            "get_context": context._general.chosen,
            "get_auto_parallel_context": context._parallel.chosen,
        }
    )
