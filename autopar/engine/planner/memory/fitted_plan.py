"""The results of planning under a memory limit: a FittedPlan, or DoesNotFit."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from ...ir.graph import Graph
from ...passes.remat import rematerialize
from ...sharding.layout import Recompute
from ...sharding.plan import ShardingPlan
from ...sharding.sharding import Sharding
from ...util.formatting import counted, size_text
from ..cost.peak_memory import PeakMemory

_LARGEST_SHOWN = 8

_SCALARS = ("recompute", "has_gradient_buffer", "memory_limit", "preset_fallback")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FittedPlan(ShardingPlan):
    """A sharding plan with rematerialization, which turns `original` into `graph`.

    No plan that fits is faster than `lower_bound`.
    """

    original: Graph
    recomputed: tuple[int, ...] = ()
    """The indices, in `original`, of the rematerialized nodes."""
    recompute: Recompute | None = None
    """The mode that chose them, if they weren't chosen one by one."""
    whole_inputs: tuple[int, ...] = ()
    """The indices of the inputs that every rank is given in full."""
    has_gradient_buffer: bool = False
    """Whether it is for a framework that holds all gradients throughout the step, as Megatron-LM does."""
    memory_limit: int | None = None
    lowered_bytes: int | None = None
    """The bytes that its program needs on the fullest device, if it has been lowered."""
    preset_fallback: str = ""
    """Why the user's preset was replaced by "auto", if it was."""
    unannotated: FittedPlan | None = None
    """The plan that `annotated` made this one from."""

    @classmethod
    def of(cls, plan: ShardingPlan, **more: Any) -> FittedPlan:
        own = {each.name: getattr(plan, each.name) for each in fields(plan)}
        own.setdefault("original", plan.graph)
        return cls(**own | more)

    def annotated(self, **figures: Any) -> FittedPlan:
        """A plan of these shardings with other figures. Both plans share one estimate of peak memory."""
        return replace(self, unannotated=self.unannotated or self, **figures)

    @property
    def shardings(self) -> tuple[Any, ...]:
        """A key that is equal for plans of one `original` that lower to the same programs."""
        ends = self.input_shardings, self.state_shardings, self.output_shardings
        return self.recomputed, ends, self.strategies, list(self.reshard_points.values())

    @functools.cached_property
    def as_fed(self) -> ShardingPlan:
        """The plan with the input shardings that its program takes.

        A program takes contiguous shards. Where a shard would have to be copied out of an input that every rank has,
        the program takes the whole input instead, and its kernels read their part through strides.
        """
        shardings = list(self.input_shardings)
        for index in self.whole_inputs:
            value = self.graph.inputs[index]
            last_sharded = max(
                (axis for axis, dim in enumerate(shardings[index].dims) if dim.axes), default=0
            )
            if math.prod(value.shape[:last_sharded]) > 1:
                shardings[index] = Sharding.replicated(self.mesh, value.ndim)
        return replace(self, input_shardings=tuple(shardings))

    @functools.cached_property
    def peak_memory(self) -> PeakMemory:
        if (base := self.unannotated) and base.graph is self.graph and base.shardings == self.shardings:
            return base.peak_memory
        return PeakMemory(self.as_fed, self.has_gradient_buffer)

    @property
    def peak_bytes(self) -> int:
        return self.peak_memory.peak_bytes if self.lowered_bytes is None else self.lowered_bytes

    def to_choices(self) -> dict[str, Any]:
        return super().to_choices() | {
            name: getattr(self, name) for name in ("recomputed", "whole_inputs", *_SCALARS)
        }

    @classmethod
    def from_choices(cls, graph: Graph, data: Mapping[str, Any]) -> FittedPlan:
        """The plan whose `to_choices` gave `data`, for a `graph` equal to its `original`."""
        indices, whole_inputs = tuple(data["recomputed"]), tuple(data["whole_inputs"])
        plan = ShardingPlan.from_choices(rematerialize(graph, indices), data)
        scalars = {name: data[name] for name in _SCALARS}
        return cls.of(plan, original=graph, recomputed=indices, whole_inputs=whole_inputs, **scalars)


class DoesNotFit(MemoryError, RuntimeError):
    """No plan fits in the memory limit. `least` is the minimum-memory plan that was found."""

    def __init__(self, least: FittedPlan) -> None:
        super().__init__()
        self.least = least

    def __str__(self) -> str:
        plan, held = self.least, self.least.peak_memory.largest(None)
        limit, needed, devices = plan.memory_limit or 0, plan.peak_bytes, plan.mesh.size
        roles = Counter[str]()
        for tensor in held:
            roles[tensor.role] += tensor.type.nbytes
        lines = [
            f"no plan for {counted(devices, 'device')} fits in the memory limit of {size_text(limit)} "
            f"({limit} bytes) a device.",
            f"The least memory that a plan was found for is {size_text(_rounded_up(needed))} ({needed} bytes): "
            + ", ".join(f"{role} {size_text(nbytes)}" for role, nbytes in roles.most_common())
            + ".",
            "The largest tensors at its peak, as a device holds them:",
            *(
                f"  {size_text(tensor.type.nbytes):>10}  {tensor.role:10}  {tensor.type}  {tensor.name}"
                for tensor in held[:_LARGEST_SHOWN]
            ),
            "Use more devices, more micro-batches, a smaller batch or a smaller model, and unpin any layout or "
            f"recomputation. If a device has that much to spare, set memory_limit={needed} or more.",
        ]
        return "\n".join(lines)


def _rounded_up(nbytes: int) -> float:
    """The size, rounded up to the last digit that `size_text` shows, so that the text works as a limit."""
    tenth = 1024 ** (max(nbytes.bit_length() - 1, 0) // 10) / 10
    return math.ceil(nbytes / tenth) * tenth
