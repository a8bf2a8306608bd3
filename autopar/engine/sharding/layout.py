"""A parallel layout: the degrees of data, tensor, context, expert and pipeline parallelism, ZeRO and recomputation."""

import math
from typing import Literal, NamedTuple, get_args

Recompute = Literal["none", "selective", "full"]
Axis = Literal["data", "expert", "context", "tensor"]
"""The roles of a stage's mesh axes, from that with the slowest links to that with the fastest."""
Framework = Literal["megatron", "torchtitan"]
RECOMPUTE_MODES: tuple[Recompute, ...] = get_args(Recompute)
FRAMEWORKS: tuple[Framework, ...] = get_args(Framework)
ZERO_STAGES = (0, 1, 2, 3)

MAX_DEVICES = 2**20
"""The most devices that can be planned for."""

_TIMES = " \N{MULTIPLICATION SIGN} "


class ParallelLayout(NamedTuple):
    """A layout in the terms of Megatron-LM and torchtitan. A field that is None is left to the search.

    The devices are `stages * data * context * tensor`. The experts are spread over `expert` of the `data` ranks.
    """

    data: int | None = None
    tensor: int | None = None
    context: int | None = None
    expert: int | None = None
    stages: int | None = None
    zero: int | None = None
    recompute: Recompute | None = None

    @property
    def pins_sharding(self) -> bool:
        """Whether it says anything of how a stage is sharded."""
        return self._replace(stages=None, recompute=None) != UNPINNED

    def misfit(self, devices: int) -> str | None:
        """Why no layout with these degrees has `devices` devices, if none has."""
        if self.data and self.expert and self.data % self.expert:
            return (
                f"experts lie on data-parallel ranks, so expert={self.expert} should divide data={self.data}"
            )
        pinned = {name: getattr(self, name) for name in ("data", "tensor", "context", "stages")}
        is_whole = all(pinned.values())
        if not self.data:
            pinned["expert"] = self.expert
        pinned = {
            name: degree for name, degree in pinned.items() if degree and (name, degree) != ("stages", 1)
        }
        product, text = math.prod(pinned.values()), " x ".join(f"{name}={n}" for name, n in pinned.items())
        if is_whole and product != devices:
            return f"{text} makes {product} devices, but there are {devices}. Change a degree, or unpin one"
        if devices % product:
            return (
                f"{text}{f' makes {product}, which' * (len(pinned) > 1)} doesn't divide the {devices} devices"
            )
        return None

    def stage_counts(self, devices: int) -> list[int]:
        """The numbers of stages that go with the pinned degrees."""
        counts = [self.stages] if self.stages else divisors(devices)
        return [count for count in counts if not self._replace(stages=count).misfit(devices)]

    def __str__(self) -> str:
        """The degrees above 1, then ZeRO and the recomputation."""
        degrees = {"TP": self.tensor, "CP": self.context, "PP": self.stages, "DP": self.data}
        parts = [_TIMES.join(f"{name} {degree}" for name, degree in degrees.items() if (degree or 1) > 1)]
        parts += [f"EP {self.expert}"] * ((self.expert or 1) > 1) + [f"ZeRO-{self.zero}"] * bool(self.zero)
        if self.recompute:
            parts.append(f"{'no' if self.recompute == 'none' else self.recompute} recomputation")
        return ", ".join(filter(None, parts))


UNPINNED = ParallelLayout()


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
