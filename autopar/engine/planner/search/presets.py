"""What the user lets the search try: a preset, pinned degrees and a framework, as a list of complete layouts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...sharding.layout import (
    RECOMPUTE_MODES,
    UNPINNED,
    ZERO_STAGES,
    Framework,
    ParallelLayout,
    Recompute,
    divisors,
)
from .factor_roles import Extents


class StrategyError(ValueError):
    """A preset or a pinned layout can't apply to this graph, or to this number of devices."""


class Preset(NamedTuple):
    layout: ParallelLayout
    above_one: tuple[str, ...] = ()
    """The degrees that are searched, but may not be 1."""


_BY_DATA = {"data_parallel": 0, "zero1": 1, "zero2": 2, "zero3": 3}
PRESETS = {
    **{name: Preset(ParallelLayout(None, 1, 1, 1, zero=zero)) for name, zero in _BY_DATA.items()},
    "megatron": Preset(ParallelLayout(1, None, 1, 1)),
    **{
        f"megatron_{name}": Preset(ParallelLayout(None, None, 1, 1, zero=zero), ("data", "tensor"))
        for name, zero in _BY_DATA.items()
    },
}
STRATEGIES = ("auto", *PRESETS)
ALIASES = {"fully_sharded": "zero3", "tensor_parallel": "megatron"}
STRATEGY_NAMES = (*STRATEGIES, *ALIASES)
"""Every name that a user may write."""


class SearchSpace(NamedTuple):
    """The plans of one stage that may be chosen. The layout's `stages` is ignored."""

    strategy: str = "auto"
    layout: ParallelLayout = UNPINNED
    framework: Framework | None = None

    @property
    def is_free(self) -> bool:
        """Whether it also has the plans that follow no layout."""
        return self.strategy == "auto" and not (self.layout.pins_sharding or self.framework)

    @property
    def recompute_modes(self) -> tuple[Recompute, ...]:
        """The modes to choose from, fastest first. With none, each activation may be kept or recomputed."""
        return (self.layout.recompute,) if self.layout.recompute else RECOMPUTE_MODES * bool(self.framework)

    def layouts(self, devices: int, extents: Extents) -> list[ParallelLayout]:
        """The layouts worth trying, with all degrees and the stage of ZeRO. Raises StrategyError."""
        pinned, above_one = self._pinned()
        if why := pinned.misfit(devices):
            raise self.error(why)
        if pinned.zero not in (None, *(stages := self._offered_zero(extents))):
            where = "in" if extents.is_stage else "without"
            raise self.error(
                f"{self.framework} has no ZeRO-{pinned.zero} {where} a pipeline. Set zero to one of {stages}"
            )
        found = [
            each for each in _degrees(pinned, devices) if all(getattr(each, name) > 1 for name in above_one)
        ]
        if not found:
            raise self.error(f"it needs a mesh of two axes, and there is none of these {devices} devices")
        reasons = {each: self._objection(each, extents) for each in found}
        if all(reasons.values()) and not self.is_free:
            raise self.error(str(reasons[found[0]]))
        found = [each for each in found if not reasons[each]]
        if self.strategy == "auto":
            found = _undominated(found, extents)
        return [
            each._replace(zero=zero)
            for each in found
            for zero in self._zero_stages(each, pinned.zero, extents)
        ]

    def require_one_device(self) -> None:
        """Raises StrategyError if the pinned degrees need more. Any preset will do."""
        if why := self.layout._replace(stages=1).misfit(1):
            raise self.error(why)

    def _pinned(self) -> Preset:
        """The user's pins together with the preset's."""
        if self.strategy not in STRATEGY_NAMES:
            raise ValueError(
                f"the strategy should be one of {', '.join(STRATEGY_NAMES)}, but is {self.strategy!r}"
            )
        layout, above_one = PRESETS.get(ALIASES.get(self.strategy, self.strategy), Preset(UNPINNED))
        pins = {name: value for name, value in self.layout._asdict().items() if value is not None}
        for name, value in pins.items():
            if (own := getattr(layout, name)) not in (None, value) or (value == 1 and name in above_one):
                has = f"{name}={own}" if own is not None else f"{name} above 1"
                raise self.error(f"it has {has}, but {name} is set to {value}. Leave out one of the two")
        return Preset(layout._replace(**pins)._replace(stages=1), above_one)

    def _objection(self, layout: ParallelLayout, extents: Extents) -> str | None:
        """Why the graph can't have these degrees, or the framework can't run them."""
        data, tensor, context, expert = (degree or 1 for degree in layout[:4])
        rows, length, experts, heads, has_weights, _ = extents
        if data > 1 and rows == 1:
            return "it shards the batch, but no input has more than one row in a micro-batch"
        if tensor > 1 and not has_weights:
            return "it shards matmuls with a Parameter, but the graph, or a stage of it, has none"
        if context > 1 and length == 1:
            return f"it leaves context={context}, but no input's second dimension is a sequence"
        if context > length:
            return f"context={context} is more than the sequence's {length} positions"
        if self.layout.data and data > rows:
            return f"data={data} is more than the {rows} rows of a micro-batch. Use fewer or larger ones"
        if expert > 1 and experts == 1:
            return f"expert={expert} shards experts, but the graph, or a stage of it, has none"
        if experts % expert:
            return f"expert={expert} should divide a layer's {experts} experts"
        if not self.framework:
            return None
        if self._pinned().layout.zero == 0 and self._needs_fsdp(layout, extents):
            return "in torchtitan, zero=0 is DDP, which goes with no other parallelism. Leave zero unset"
        # A causal ring gives each rank two chunks of the sequence.
        by_length = ("2 x context x tensor", 2 * context * tensor) if context > 1 else ("tensor", tensor)
        for what, parts, size, of in (
            ("data", data, rows, "rows of a micro-batch"),
            ("tensor", tensor, heads, "heads of keys and values"),
            (*by_length, length, "positions"),
        ):
            if size % parts:
                return f"in {self.framework}, {what} ({parts}) should divide the {size} {of}"
        return None

    def _zero_stages(self, layout: ParallelLayout, pinned: int | None, extents: Extents) -> Sequence[int]:
        """Without replicas all stages are alike."""
        if pinned is not None or layout.data == layout.context == 1:
            return [pinned or 0]
        return [zero for zero in self._offered_zero(extents) if zero or not self._needs_fsdp(layout, extents)]

    def _offered_zero(self, extents: Extents) -> Sequence[int]:
        """The framework's stages of ZeRO. Megatron-LM's distributed optimizer is ZeRO-1.

        torchtitan's FSDP is ZeRO-3, or 2 if it keeps the gathered weights. In a pipeline it keeps whole weights and
        gradients until the last micro-batch, which is ZeRO-1.
        """
        if not self.framework:
            return ZERO_STAGES
        return (0, 1) if self.framework == "megatron" or extents.is_stage else (0, 2, 3)

    def _needs_fsdp(self, layout: ParallelLayout, extents: Extents) -> bool:
        """Whether it has replicas and other parallelism, which torchtitan's DDP doesn't allow."""
        has_more = extents.is_stage or not layout.tensor == layout.expert == 1
        return self.framework == "torchtitan" and (layout.context != 1 or (layout.data != 1 and has_more))

    def error(self, reason: str) -> StrategyError:
        pins = ", ".join(
            f"{name}={value}"
            for name, value in self.layout._replace(stages=None, recompute=None)._asdict().items()
            if value is not None
        )
        what = f"the layout {pins}" if pins else f"the framework {self.framework!r}"
        if self.strategy != "auto":
            what = f"the strategy {self.strategy!r}"
        return StrategyError(f"{what} can't apply: {reason}")


def _degrees(pinned: ParallelLayout, devices: int) -> Iterator[ParallelLayout]:
    """The degrees that keep the pins: first those with the least context and tensor parallelism."""
    for context in [pinned.context] if pinned.context else divisors(devices):
        for tensor in [pinned.tensor] if pinned.tensor else divisors(devices // context):
            data, rest = divmod(devices, context * tensor)
            if not rest and pinned.data in (None, data):
                for expert in [pinned.expert] if pinned.expert else divisors(data):
                    if data % expert == 0:
                        yield ParallelLayout(data, tensor, context, expert)


def _undominated(layouts: list[ParallelLayout], extents: Extents) -> list[ParallelLayout]:
    """The layouts without those that leave ranks idle, or split the sequence where the batch would split evenly.

    Either split gives a rank as many tokens and as much state, but that of the batch sends no keys and values.
    """
    busy = [each for each in layouts if (each.data or 1) <= extents.rows] or layouts
    least: dict[tuple[int | None, ...], int] = {}
    for each in busy:
        if extents.rows % (each.data or 1) == 0:
            least.setdefault((each.tensor, each.expert), each.context or 1)
    return [
        each for each in busy if (each.context or 1) <= least.get((each.tensor, each.expert), extents.length)
    ]
