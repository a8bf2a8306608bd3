"""The order in which a tensor's axes lie in memory, the outermost first."""

from collections.abc import Iterator, Sequence

from ....ir.graph import Graph, Value
from ....ir.primitives.elementwise import Cast, Elementwise
from ....ir.primitives.markers import Marker
from ....ir.primitives.shape import Concat, Pad, Reshape, Slice
from ....ir.primitives.windows import Convolution
from .lazy_concat import LazyConcat
from .views import View


def memory_order(view: View) -> list[int]:
    return sorted(range(len(view.shape)), key=lambda axis: -abs(view.strides[axis]))


def shared_order(tensors: Sequence[View | LazyConcat]) -> list[int]:
    """That of those that aren't broadcast, if they agree, or else C's order.

    A result that takes it is walked in step with them, so channels that a convolution put last stay last.
    """
    views = [view for tensor in tensors for view in _whole_views(tensor)]
    long = {axis for axis in range(tensors[0].type.ndim) if all(view.shape[axis] > 1 for view in views)}
    orders = {tuple(axis for axis in memory_order(view) if axis in long) for view in views}
    moved = list(orders.pop()) if len(orders) == 1 else []
    turns = iter(moved)
    return [next(turns) if axis in moved else axis for axis in range(tensors[0].type.ndim)]


def assembly_order(patchwork: LazyConcat) -> list[int]:
    """A padded tensor keeps its order. Joined parts go into C's order, unless that would transpose them."""
    order, plain = shared_order([patchwork]), list(range(patchwork.type.ndim))
    return order if len(patchwork.patches) == 1 or order[-1] != plain[-1] else plain


def _whole_views(tensor: View | LazyConcat) -> Iterator[View]:
    if isinstance(tensor, LazyConcat):
        for _, patch in tensor.patches:
            yield from _whole_views(patch)
    elif all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.strides, strict=True)):
        yield tensor


def channels_last(ndim: int, places: int) -> list[int]:
    """For `[batch, *channels, *lengths]`, with so many lengths."""
    return [0, *range(ndim - places, ndim), *range(1, ndim - places)]


def image_orders(graph: Graph) -> dict[Value, list[int]]:
    """A forecast for the values that convolutions make and those that follow from them.

    Ranks exchange these in this order. It depends on the whole graph alone, so they all agree on it.
    """
    places: dict[Value, int] = {}
    for node in graph.nodes:
        match node.primitive:
            case Convolution(windows, "image" | "features"):
                places[node.outputs[0]] = len(windows)
            case Elementwise() | Cast() | Marker() | Reshape() | Slice() | Pad() | Concat():
                for x in filter(places.__contains__, node.inputs):
                    y, count = node.outputs[0], places[x]
                    keeps_axes = y.ndim == x.ndim and not isinstance(node.primitive, Reshape)
                    if keeps_axes or (y.ndim > count + 1 and y.shape[-count:] == x.shape[-count:]):
                        places[y] = count
    return {value: channels_last(value.ndim, count) for value, count in places.items()}
