"""The ranks that save or load one checkpoint. What fails on one of them is raised on all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...engine.distributed.launch import LAUNCH
from ...engine.distributed.watchdog.hang_detection import name_ranks
from ...engine.distributed.world import join


@dataclass(frozen=True)
class Participants:
    activity: str
    """What to say of these ranks if others turn out to be doing something else."""
    size: int = 1
    """All of the job's ranks, or this one alone."""

    @property
    def rank(self) -> int:
        return LAUNCH.rank if self.size > 1 else 0

    def all_gather_object(self, detail: Any) -> list[Any]:
        """Every rank's `detail`, by way of JSON."""
        return join().all_gather_object(self.activity, detail) if self.size > 1 else [detail]

    def each(self, work: Callable[[], Any]) -> list[Any]:
        """What `work` gives on each rank. Its OSError or ValueError on any rank is one on all."""
        try:
            outcome = {"result": work()}
        except (OSError, ValueError) as error:
            if self.size == 1:
                raise
            outcome = {"error": str(error), "is_os": isinstance(error, OSError)}
        outcomes = self.all_gather_object(outcome)
        if failed := next((each for each in outcomes if "error" in each), None):
            ranks = [rank for rank, each in enumerate(outcomes) if each == failed]
            where = f" (on {name_ranks(ranks)})" if len(ranks) < self.size else ""
            raise (OSError if failed["is_os"] else ValueError)(failed["error"] + where)
        return [each["result"] for each in outcomes]

    def first(self, work: Callable[[], Any]) -> Any:
        """What `work` gives on the first rank, which alone does it."""
        return self.each(lambda: None if self.rank else work())[0]
