"""The messages of a ring: tensors that travel together, in collective permutes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..factors import Peers
from ..graph import Value
from ..types import TensorType
from .collective import CollectivePermute, Start, Wait
from .shape import concat, reshape, slice_axis


class Message(NamedTuple):
    """Tensors of these types, packed into a flat buffer for each dtype."""

    buffers: Sequence[Value]
    types: Sequence[TensorType]

    @staticmethod
    def of(values: Sequence[Value]) -> Message:
        dtypes = dict.fromkeys(x.dtype for x in values)
        buffers = [
            concat([reshape(x, [x.type.size]) for x in values if x.dtype == each], 0) for each in dtypes
        ]
        return Message(buffers, [x.type for x in values])

    def values(self) -> list[Value]:
        buffers = {x.dtype: x for x in self.buffers}
        values, offsets = [], dict.fromkeys(buffers, 0)
        for type in self.types:
            start, offsets[type.dtype] = offsets[type.dtype], offsets[type.dtype] + type.size
            values.append(
                reshape(slice_axis(buffers[type.dtype], 0, range(start, start + type.size)), type.shape)
            )
        return values

    def permutes(
        self, peers: Peers, target: int, source: int, types: Sequence[TensorType]
    ) -> list[CollectivePermute]:
        """For each buffer, the collective that sends it to `target`, and receives its share of `types`."""
        sizes = [
            (x.type.size, sum(each.size for each in types if each.dtype == x.dtype)) for x in self.buffers
        ]
        return [CollectivePermute.between(peers.group, peers.rank, target, source, *each) for each in sizes]

    def start(
        self, peers: Peers, target: int, source: int, types: Sequence[TensorType]
    ) -> Callable[[], Message]:
        """Start those collectives. Gives the function that waits for them."""
        permutes = [(peers.group, peers.rank, each) for each in self.permutes(peers, target, source, types)]
        started = [(Wait(*each), Start(*each)(x)) for each, x in zip(permutes, self.buffers, strict=True)]
        return lambda: Message([wait(handle) for wait, handle in started], types)
