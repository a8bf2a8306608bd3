"""The memory of Parameters: it lies outside every arena, and programs update it in place."""

import numpy as np

from ..ir.graph import Source, Value
from ..ir.types import Region, region_slices
from .executable import allocate


class Shard(Source):
    """What this rank holds of a Parameter."""

    mutable = True

    def __init__(self, value: Value) -> None:
        self.array = allocate(value.type)
        self.array[...] = value.read()

    def read(self, region: Region) -> np.ndarray:
        return np.array(self.array[region_slices(region)])
