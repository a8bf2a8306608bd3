"""What planning under a memory limit gives: a plan, or the news that there is none."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from ..ir.graph import Graph
from .footprint import Footprint
from .layout import Layout
from .plan import Plan
from .recomputation import recompute

_LARGEST_SHOWN = 8


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedPlan(Plan):
    """Its `graph` is `original` with the recomputation in it. No plan that fits is faster than `lower_bound`."""

    original: Graph
    recomputed: tuple[int, ...] = ()
    """The places, in `original`, of the nodes that the backward pass runs again."""
    whole_inputs: tuple[int, ...] = ()
    """The places of the inputs that every rank is given all of."""
    memory_limit: int | None = None
    lowered_bytes: int | None = None
    """What its program needs on the fullest device, if it has been lowered."""

    @classmethod
    def of(cls, plan: Plan, **more: Any) -> FittedPlan:
        own = {each.name: getattr(plan, each.name) for each in fields(plan)}
        own.setdefault("original", plan.graph)
        return cls(**own | more)

    def but(self, **findings: Any) -> FittedPlan:
        """With other figures. The layouts stay, so a footprint that is known does too."""
        changed = replace(self, **findings)
        vars(changed).update({"footprint": self.footprint} if "footprint" in vars(self) else {})
        return changed

    @property
    def layouts(self) -> tuple[Any, ...]:
        """Equal for plans of one `original` that make the same programs."""
        ends = self.input_layouts, self.state_layouts, self.output_layouts
        return self.recomputed, ends, self.strategies, list(self.stops.values())

    @functools.cached_property
    def as_fed(self) -> Plan:
        """A program takes contiguous blocks. Where one would have to be copied out of an input that every rank
        has, it takes the whole input instead, and its kernels read their part through strides."""
        layouts = list(self.input_layouts)
        for place in self.whole_inputs:
            value = self.graph.inputs[place]
            last_cut = max((axis for axis, cut in enumerate(layouts[place].cuts) if cut.axes), default=0)
            if math.prod(value.shape[:last_cut]) > 1:
                layouts[place] = Layout.replicated(self.mesh, value.ndim)
        return replace(self, input_layouts=tuple(layouts))

    @functools.cached_property
    def footprint(self) -> Footprint:
        return Footprint(self.as_fed)

    @property
    def peak_bytes(self) -> int:
        return self.footprint.peak_bytes if self.lowered_bytes is None else self.lowered_bytes

    def to_choices(self) -> dict[str, Any]:
        return super().to_choices() | {
            name: getattr(self, name) for name in ("recomputed", "whole_inputs", "memory_limit")
        }

    @classmethod
    def from_choices(cls, graph: Graph, data: Mapping[str, Any]) -> FittedPlan:
        """`graph` is equal to the `original`."""
        places, whole_inputs = tuple(data["recomputed"]), tuple(data["whole_inputs"])
        plan = Plan.from_choices(recompute(graph, places), data)
        return cls.of(
            plan,
            original=graph,
            recomputed=places,
            whole_inputs=whole_inputs,
            memory_limit=data["memory_limit"],
        )


class DoesNotFit(MemoryError, RuntimeError):
    """`least` is the plan that needs the least memory of those that were found."""

    def __init__(self, least: FittedPlan) -> None:
        super().__init__()
        self.least = least

    def __str__(self) -> str:
        plan, held = self.least, self.least.footprint.largest(None)
        limit, needed, devices = plan.memory_limit or 0, plan.peak_bytes, plan.mesh.size
        roles = Counter[str]()
        for tensor in held:
            roles[tensor.role] += tensor.type.nbytes
        lines = [
            f"no plan for {devices} device{'s' * (devices > 1)} fits in the memory limit of {_size(limit)} "
            f"({limit} bytes) a device.",
            f"The least memory that a plan was found for is {_size(needed)} ({needed} bytes): "
            + ", ".join(f"{role} {_size(nbytes)}" for role, nbytes in roles.most_common())
            + ".",
            "The largest tensors at its peak, as a device holds them:",
            *(
                f"  {_size(tensor.type.nbytes):>10}  {tensor.role:10}  {tensor.type}  {tensor.name}"
                for tensor in held[:_LARGEST_SHOWN]
            ),
            f"Use more devices, a smaller batch or a smaller model, or set memory_limit={needed} or more.",
        ]
        return "\n".join(lines)


def _size(count: int) -> str:
    """Rounded up, so that the figure serves as a limit."""
    power = min(4, max(count.bit_length() - 1, 0) // 10)
    return f"{math.ceil(count * 100 / 1024**power) / 100:g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
