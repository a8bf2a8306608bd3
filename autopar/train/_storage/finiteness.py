"""Finding the tensors that hold a NaN or an infinity, without gathering any."""

from collections.abc import Iterator, Mapping

import numpy as np

from ...common.tensor import Tensor
from ...engine.capture.state import peek
from ...engine.ir.graph import Source, Value
from ...engine.ir.types import is_float
from ...engine.runtime.shards import Shard
from .participants import Participants

_CHUNK_BYTES = 4 << 20


def _own_parts(value: Value) -> Iterator[np.ndarray]:
    if isinstance(value.data, Shard):
        yield value.data.to_host()
    elif isinstance(value.data, Source) and value.type.nbytes > _CHUNK_BYTES:  # a few rows at a time
        rows, *others = value.type.region
        count = max(1, _CHUNK_BYTES * len(rows) // value.type.nbytes)
        for start in rows[::count]:
            yield value.data.read((rows[start : start + count], *others))
    else:
        yield value.read()


def not_finite(items: Mapping[str, Tensor | str], participants: Participants) -> set[str]:
    """The names of those that aren't finite on some rank of the participants."""
    values = {name: peek(item) for name, item in items.items() if isinstance(item, Tensor)}
    own = [
        name
        for name, value in values.items()
        if (is_float(value.dtype) or value.dtype.kind == "c")
        and not all(np.isfinite(part).all() for part in _own_parts(value))
    ]
    return {name for theirs in participants.all_gather_object(own) for name in theirs}
