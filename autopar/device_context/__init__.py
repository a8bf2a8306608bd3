"""Settings and questions for each kind of device."""

from . import ascend, cpu, gpu

__all__ = ["ascend", "cpu", "gpu"]
