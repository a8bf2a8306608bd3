"""What a plan's report opens with: the hardware, the batch, the layout and the throughput."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from ..planner.cost.model_flops import model_flops, peak_flops
from ..planner.nearest_layout import NearestLayout, nearest_layout
from ..planner.pipeline.plan import Plan
from ..sharding.layout import Framework
from ..util.formatting import counted, number_text
from .frameworks import settings_for

DEFAULT_TOKENS, MAX_TOKENS = 10**12, 10**18


@dataclass(frozen=True)
class Overview:
    """A plan in the terms of those who size a job."""

    plan: Plan
    step_seconds: float
    total_tokens: int = DEFAULT_TOKENS
    """The length of the run whose device-hours are given."""
    framework: Framework | None = None

    @functools.cached_property
    def nearest(self) -> NearestLayout:
        return nearest_layout(self.plan)

    @functools.cached_property
    def batch(self) -> tuple[int, int | None]:
        """The rows of the first input, and their length if they are tokens, which are rows of signed integers."""
        first = next(iter(self.plan.graph.inputs), None)
        if first is None or not first.ndim:
            return 0, None
        if first.ndim > 1 and first.dtype.kind == "i":
            return math.prod(first.shape[:-1]), first.shape[-1]
        return first.shape[0], None

    @property
    def tokens_per_second(self) -> float | None:
        rows, length = self.batch
        return rows * length / self.step_seconds if rows and length and self.step_seconds else None

    @property
    def device_hours(self) -> float | None:
        rate = self.tokens_per_second
        return rate and self.total_tokens / rate * self.plan.devices / 3600

    @property
    def mfu(self) -> float | None:
        """Model FLOPs utilization: the share of the devices' peak rate that goes to the model's own arithmetic."""
        peak = peak_flops(self.plan.graph, self.plan.fullest.cluster.device)
        return peak and model_flops(self.plan.graph) / (peak * self.plan.devices * self.step_seconds)

    def hardware_text(self) -> str:
        cluster, devices = self.plan.fullest.cluster, self.plan.devices
        hosts = counted(math.ceil(devices / (cluster.devices_per_host or devices)), "host")
        name = f" ({cluster.device.name})" if cluster.device.name else ""
        return f"{counted(devices, 'device')}{name} on {hosts}"

    def batch_text(self) -> str:
        rows, length = self.batch
        if not rows:
            return ""
        whole = (
            f"{counted(rows, 'sequence')} of {counted(length, 'token')}" if length else counted(rows, "row")
        )
        if self.nearest.micro_batches == 1:
            return whole
        return f"{whole}, in {self.nearest.micro_batches:,} micro-batches of {self.nearest.micro_batch:,} a replica"

    def layout_text(self) -> str:
        return f"{'' if self.nearest.is_exact else 'nearest to '}{self.nearest.layout}"

    def rate_text(self) -> str:
        rows, length = self.batch
        if not (rows and self.step_seconds):
            return ""
        return f"{number_text(rows * (length or 1) / self.step_seconds)} {'tokens' if length else 'rows'}/s"

    def mfu_text(self) -> str:
        return f"MFU {self.mfu:.1%}" if self.mfu else ""

    def cost_text(self) -> str:
        if not (hours := self.device_hours):
            return ""
        unit = "GPU" if self.plan.fullest.cluster.device.kernels == "gpu" else "device"
        days = hours / self.plan.devices / 24
        span = f", or {number_text(days)} days," * (days >= 1)
        return f"{number_text(hours)} {unit}-hours{span} for {number_text(self.total_tokens)} tokens"

    @functools.cached_property
    def settings(self) -> str:
        """The framework's own settings for this plan, if the search was held to one."""
        return settings_for(self.framework, self.plan, self.nearest, *self.batch) if self.framework else ""

    def to_dict(self) -> dict[str, Any]:
        nearest = self.nearest
        return {
            "layout": nearest.layout._asdict()
            | {"micro_batch": nearest.micro_batch, "exact": nearest.is_exact},
            "tokens_per_second": self.tokens_per_second,
            "mfu": self.mfu,
            "device_hours": self.device_hours,
            "framework_settings": self.settings or None,
        }
