"""What an optimizer keeps about each Parameter, and the float32 master weights of 16-bit ones.

An update smaller than a 16-bit weight's last place would be rounded away. So it goes to a float32 master, and the
weight is that, rounded (Micikevicius et al., "Mixed Precision Training", 2018). Only the update reads a master, so
it is sharded like any other state, and ranks gather the 16 bits.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from ... import ops
from ...common.dtype import bfloat16, float16, float32, float64
from ...common.initializer import initializer
from ...common.parameter import Parameter
from ...common.stored import is_stored, read_as
from ...engine.capture.state import read, write


def state_for(parameter: Parameter, prefix: str, shape: Sequence[int], fill: float = 0.0) -> Parameter:
    """Something that an optimizer keeps about a Parameter. It is never in half precision."""
    values = initializer(fill, tuple(shape), float64 if parameter.dtype is float64 else float32)
    name = f"{prefix}.{parameter.name}"
    state = Parameter(values, name, False, parameter.layerwise_parallel, parameter.parallel_optimizer)
    state._kept_for = parameter
    return state


def is_half(weight: Parameter) -> bool:
    return weight.dtype in (float16, bfloat16)


def master_of(weight: Parameter) -> Parameter:
    """The weight's master. Its optimizers share one, since each would discard the small updates of the others.

    A master takes the weight's values at the first update, or now those of a file, which may have more digits.
    """
    master = weight._master
    if master is None or master.shape != weight.shape:
        master = weight._master = state_for(weight, "master_weight", weight.shape)
    return master.set_data(read_as(weight, float32)) if is_stored(weight) else master


@contextmanager
def in_master_precision(masters: Iterable[Parameter]) -> Iterator[None]:
    """Inside the block each trainable weight holds its master's values, and writes to it are not rounded.

    An element that is not its master, rounded, has been set from outside, and replaces it.
    """
    pairs = [
        (weight, master, weight.dtype)
        for master in masters
        if (weight := master._kept_for) is not None and weight.requires_grad and is_half(weight)
    ]
    for weight, master, dtype in pairs:
        write(weight, read(ops.where(master.astype(dtype) == weight, master, weight.astype(float32))))
    try:
        yield
    finally:
        for weight, master, dtype in pairs:
            master.set_data(weight)
            write(weight, read(weight.astype(dtype)))
