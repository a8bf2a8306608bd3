"""Inputs of which each rank passes one shard, as `dataset_strategy` says.

With slice counts, the shards are numbered in row-major order, and rank `r` has shard `r` modulo their number.
"""

import math
from collections.abc import Sequence

from ..ir.graph import Value
from ..ir.mesh import Mesh, NamedSharding, SubAxis
from ..ir.origin import user_line
from ..ir.types import TensorType
from ..options import Options
from ..sharding.sharding import Sharding
from .call import is_rows, sharding_of

SliceCounts = tuple[int, ...]


def stated_shardings(inputs: Sequence[Value], options: Options) -> list[NamedSharding | None]:
    """Each input's sharding. None if it isn't sharded, or only by rows, whose counts may then differ by rank."""
    found: list[NamedSharding | None] = [None] * len(inputs)
    for index, value in enumerate(inputs) if options.input_slices and options.devices > 1 else ():
        if is_rows(value, options):
            entry = options.input_slices[index] if index < len(options.input_slices) else ()
            named = entry if isinstance(entry, NamedSharding) else _in_order(entry)
            if len(named.axes) != value.ndim or options.devices % named.mesh.size:
                raise RuntimeError(
                    "{}:{}: ".format(*user_line())
                    + f"dataset_strategy={options.input_slices} doesn't fit input {index}, of shape {value.shape}: "
                    f"give it a slice count for each dimension, with a product that divides {options.devices}"
                )
            is_by_rows = named.sub_axes[0] == (SubAxis(1, options.devices),) and not named.mesh.ranks
            found[index] = None if is_by_rows else _repeated(named, options.devices)
    return found


def _in_order(slices: SliceCounts) -> NamedSharding:
    return NamedSharding(Mesh(slices), tuple((axis,) for axis in range(len(slices))))


def _repeated(named: NamedSharding, devices: int) -> NamedSharding:
    """The sharding on all `devices`, by copies of its mesh, and without axes of size 1."""
    shape, ranks, _ = named.mesh
    copies = range(0, devices, math.prod(shape))
    sizes = {axis: size for axis, size in enumerate((len(copies), *shape), -1) if size > 1}
    mesh = Mesh(tuple(sizes.values()), tuple(first + rank for first in copies for rank in ranks))
    kept = list(sizes)
    return NamedSharding(mesh, tuple(tuple(kept.index(a) for a in axes if a in kept) for axes in named.axes))


def whole_type(shard: TensorType, slices: SliceCounts) -> TensorType:
    return shard.with_shape(tuple(size * count for size, count in zip(shard.shape, slices, strict=True)))


def whole_types(inputs: Sequence[Value], options: Options) -> list[TensorType]:
    """The inputs' global types, if every rank passed inputs of these shapes."""
    return [
        whole_type(value.type, named.slices if named else (options.devices, *[1] * (value.ndim - 1)))
        if is_rows(value, options)
        else value.type
        for value, named in zip(inputs, stated_shardings(inputs, options), strict=True)
    ]


def input_shardings(whole: Sequence[Value], options: Options) -> tuple[Sharding | None, ...]:
    """The sharding of each input: by `dataset_strategy`, or else by `sharding_of`."""
    return tuple(
        Sharding.of(named, value.shape) if named else sharding_of(value, options)
        for value, named in zip(whole, stated_shardings(whole, options), strict=True)
    )
