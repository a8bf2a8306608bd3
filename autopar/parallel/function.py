"""Where MindSpore also has `reshard`."""

from ..ops.primitive import reshard

__all__ = ["reshard"]
