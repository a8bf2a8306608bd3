"""The fastest plan that fits in a device's memory."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, fields

from ..ir.graph import Graph
from .cluster import Cluster
from .footprint import Footprint
from .layout import Layout
from .plan import Plan
from .search import search


@dataclass(frozen=True, eq=False, repr=False)
class FittedPlan(Plan):
    """A plan under a memory limit. Its `graph` has the recomputation in it, and its bound heeds the limit."""

    memory_limit: int | None = None
    recomputed: tuple[int, ...] = ()
    """The places, in the graph that was planned, of the nodes that the backward pass runs again."""
    lowered_bytes: int | None = None
    """What the program needs on the fullest device, if the plan has been lowered."""

    @functools.cached_property
    def footprint(self) -> Footprint:
        return Footprint(self)

    @property
    def peak_bytes(self) -> int:
        return self.footprint.peak_bytes if self.lowered_bytes is None else self.lowered_bytes


class DoesNotFit(MemoryError, RuntimeError):
    """`least` is the plan that needs the least memory of those that were found."""

    def __init__(self, least: FittedPlan) -> None:
        super().__init__(f"no plan fits in {least.memory_limit} bytes: the least is {least.peak_bytes}")
        self.least = least


def fit(
    graph: Graph,
    devices: int,
    cluster: Cluster | None = None,
    input_layouts: Sequence[Layout | None] | None = None,
    state_layouts: Sequence[Layout | None] | None = None,
    strategy: str = "auto",
    limit: int | None = None,
) -> FittedPlan:
    """As `search`, within `limit` bytes a device. Raises DoesNotFit."""
    found = search(graph, devices, cluster, input_layouts, state_layouts, strategy)
    plan = FittedPlan(**{each.name: getattr(found, each.name) for each in fields(found)}, memory_limit=limit)
    if limit is not None and plan.peak_bytes > limit:
        raise DoesNotFit(plan)
    return plan
