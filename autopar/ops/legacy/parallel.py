"""An op that only old scripts for several devices use."""

from typing import Any

from ..primitive import Primitive


class _VirtualDataset(Primitive):
    """Its inputs: the only one, or a tuple. How ranks hand them in is up to `dataset_strategy`."""

    def compute(self, *inputs: Any) -> Any:
        return inputs[0] if len(inputs) == 1 else inputs
