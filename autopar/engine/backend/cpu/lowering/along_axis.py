"""Cumulative sums and sorts, as kernels whose loops are all the other axes, so that threads may split any."""

from collections.abc import Sequence

from ....ir.primitives.reduction import ALONG_AXIS, Argsort
from .kernel import Access, Argument, Instruction, Kernel
from .orders import memory_order
from .statements import KLoop, PrimitiveCall
from .views import View, common_loops


def along_axis_kernel(call: PrimitiveCall) -> tuple[Kernel, tuple[Argument, ...]]:
    """Two steps, each with the axis as its `depth`: one reads a whole row, and the other stores its results."""
    primitive, (source,), (target,) = call.primitive, call.operands, call.targets
    assert isinstance(primitive, ALONG_AXIS)
    others = [axis for axis in memory_order(target) if axis != primitive.axis]
    starts = [view.transposed(others).flattened() for view in (source, target)]
    loops = common_loops(starts[0].size, starts[0].splits() | starts[1].splits()) or (1,)

    def step(operation: str, argument: int, view: View, operands: Sequence[int] = ()) -> Instruction:
        start = starts[argument].reshaped(loops)
        assert start
        row = KLoop(view.shape[primitive.axis], (view.strides[primitive.axis], 0))
        access = Access(argument, start.strides)
        return Instruction(operation, view.dtype, tuple(operands), (access,), depth=row)

    descends = isinstance(primitive, Argsort) and primitive.descending
    steps = (
        step("descending_argsort" if descends else primitive.name, 0, source),
        step("store", 1, target, [0]),
    )
    return Kernel(loops, 1, steps), tuple(Argument(view.buffer, view.offset) for view in (source, target))
