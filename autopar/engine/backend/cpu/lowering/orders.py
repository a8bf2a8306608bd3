"""Memory layouts: the order of a tensor's axes from major to minor, and its propagation."""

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
    """The layout of the tensors that aren't broadcast, if they agree, or else row-major.

    A result that takes it is walked in step with them, so a convolution's channels-last layout propagates.
    """
    views = [view for tensor in tensors for view in _whole_views(tensor)]
    long = {axis for axis in range(tensors[0].type.ndim) if all(view.shape[axis] > 1 for view in views)}
    orders = {tuple(axis for axis in memory_order(view) if axis in long) for view in views}
    moved = list(orders.pop()) if len(orders) == 1 else []
    turns = iter(moved)
    return [next(turns) if axis in moved else axis for axis in range(tensors[0].type.ndim)]


def assembly_order(lazy: LazyConcat) -> list[int]:
    """The layout to materialize a lazy concat in. A pad keeps its own; a concat is row-major unless that transposes."""
    order, plain = shared_order([lazy]), list(range(lazy.type.ndim))
    return order if len(lazy.patches) == 1 or order[-1] != plain[-1] else plain


def _whole_views(tensor: View | LazyConcat) -> Iterator[View]:
    if isinstance(tensor, LazyConcat):
        for _, patch in tensor.patches:
            yield from _whole_views(patch)
    elif all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.strides, strict=True)):
        yield tensor


def channels_last(ndim: int, spatial: int) -> list[int]:
    """The channels-last layout of `[batch, *channels, *lengths]`, with `spatial` lengths."""
    return [0, *range(ndim - spatial, ndim), *range(1, ndim - spatial)]


def image_orders(graph: Graph) -> dict[Value, list[int]]:
    """The predicted layouts of convolutions' results and of the values that follow from them.

    Collectives move those in this layout. It depends only on the unsharded graph, so all ranks agree on it.
    """
    spatial: dict[Value, int] = {}
    for node in graph.nodes:
        match node.primitive:
            case Convolution(windows, "image" | "features"):
                spatial[node.outputs[0]] = len(windows)
            case Elementwise() | Cast() | Marker() | Reshape() | Slice() | Pad() | Concat():
                for x in filter(spatial.__contains__, node.inputs):
                    y, count = node.outputs[0], spatial[x]
                    keeps_axes = y.ndim == x.ndim and not isinstance(node.primitive, Reshape)
                    if keeps_axes or (y.ndim > count + 1 and y.shape[-count:] == x.shape[-count:]):
                        spatial[y] = count
    return {value: channels_last(value.ndim, count) for value, count in spatial.items()}
