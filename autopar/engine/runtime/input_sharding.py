"""Inputs of which each rank passes one shard, as `dataset_strategy` says.

The shards are numbered in row-major order, and rank `r` has shard `r` modulo their number.
"""

import math
from collections.abc import Sequence

from ..ir.graph import Value
from ..ir.origin import user_line
from ..ir.types import TensorType
from ..options import Options
from ..sharding.sharding import Mesh, Sharding
from .call import is_rows, sharding_of

SliceCounts = tuple[int, ...]


def slices_of(inputs: Sequence[Value], options: Options) -> list[SliceCounts | None]:
    """Each input's slice counts. None if it isn't sharded, or only by rows, whose counts may then differ by rank."""
    found: list[SliceCounts | None] = [None] * len(inputs)
    for index, value in enumerate(inputs) if options.input_slices and options.devices > 1 else ():
        if is_rows(value, options):
            slices = options.input_slices[index] if index < len(options.input_slices) else ()
            if len(slices) != value.ndim or options.devices % math.prod(slices):
                raise RuntimeError(
                    "{}:{}: ".format(*user_line())
                    + f"dataset_strategy={options.input_slices} doesn't fit input {index}, of shape {value.shape}: "
                    f"give it a slice count for each dimension, with a product that divides {options.devices}"
                )
            found[index] = None if slices[0] == options.devices else slices
    return found


def whole_type(shard: TensorType, slices: SliceCounts) -> TensorType:
    return shard.with_shape(tuple(size * count for size, count in zip(shard.shape, slices, strict=True)))


def whole_types(inputs: Sequence[Value], options: Options) -> list[TensorType]:
    """The inputs' global types, if every rank passed inputs of these shapes."""
    return [
        whole_type(value.type, slices or (options.devices, *[1] * (value.ndim - 1)))
        if is_rows(value, options)
        else value.type
        for value, slices in zip(inputs, slices_of(inputs, options), strict=True)
    ]


def sliced_sharding(whole: TensorType, slices: SliceCounts, devices: int) -> Sharding:
    counts: list[tuple[int | None, int]] = [(None, devices // math.prod(slices)), *enumerate(slices)]
    axes = {dimension: count for dimension, count in counts if count > 1}
    sharding = Sharding.replicated(Mesh(tuple(axes.values())), whole.ndim)
    for axis, dimension in enumerate(axes):
        if dimension is not None:
            sharding = sharding.split(whole.shape, dimension, axis)
    return sharding


def input_shardings(whole: Sequence[Value], options: Options) -> tuple[Sharding | None, ...]:
    """The sharding of each input: by `dataset_strategy`, or else by `sharding_of`."""
    return tuple(
        sliced_sharding(value.type, slices, options.devices) if slices else sharding_of(value, options)
        for value, slices in zip(whole, slices_of(whole, options), strict=True)
    )
