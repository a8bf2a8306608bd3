"""Where the streams of random numbers have got to, as a checkpoint's named values."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..common.dtype import uint64
from ..common.seed import Stream, global_stream, stream_for, streams_by_seed
from ..common.tensor import Tensor, wrap
from ..engine.capture.state import read, write
from ..engine.capture.trees import leaves
from ..nn import Cell
from ..ops.primitive import Primitive
from ._storage.participants import Participants


def _streams(cells: Sequence[Cell]) -> dict[str, Stream]:
    """An op's own is named by its seeds and its place among the ops that have those, which no wrapper changes."""
    streams = {"random_key": global_stream}
    streams |= {f"random_key.seed.{seed}": stream for seed, stream in streams_by_seed.items()}
    counts: Counter[str] = Counter()
    for op in leaves([vars(cell) for cell in cells], Primitive):
        if (stream := getattr(op, "_stream", global_stream)) is not global_stream:
            counts[seeds := ".".join(map(str, stream.seeds))] += 1
            streams[f"random_key.op.{seeds}.{counts[seeds]}"] = stream
    return streams


def random_state(cells: Sequence[Cell], participants: Participants) -> dict[str, Tensor]:
    """That of the first rank, since each may have drawn its own data with a seed of its own."""
    keys = {name: wrap(read(stream)).item() for name, stream in _streams(cells).items()}
    return {name: Tensor(key, uint64) for name, key in participants.first(lambda: keys).items()}


def restore_random_state(cells: Sequence[Cell], values: Mapping[str, Any]) -> list[str]:
    """Returns the names that it took."""
    keys = {
        name: value
        for name, value in values.items()
        if isinstance(value, Tensor) and value.dtype is uint64 and not value.ndim
    }
    for name in keys:
        if match := re.fullmatch(r"random_key\.seed\.([0-9]{1,40})", name):
            stream_for(int(match[1]))
    streams = {name: stream for name, stream in _streams(cells).items() if name in keys} if keys else {}
    for name, stream in streams.items():
        write(stream, read(Tensor(keys[name].asnumpy())))
    return list(streams)
