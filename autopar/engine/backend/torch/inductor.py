"""Compiling an FX graph with Inductor, without Dynamo or autograd. Its private entry points are used only here."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.exc import SkipFrame
from torch._guards import TracingContext, tracing
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ...ir.types import TensorType
from .collectives import c10d
from .dtypes import aten, torch_dtype

_SETTINGS = {
    # Every 16-bit result is rounded, fused or not, as on the CPU back end.
    "emulate_precision_casts": True,
    "eager_numerics.division_rounding": True,
    # This folding takes x * 0 for 0, even if x is NaN.
    "joint_graph_constant_folding": False,
    # This one computes with an Iota as with an index, which may have only 32 bits.
    "constant_and_index_propagation": False,
    # The rules clamp every index.
    "assert_indirect_indexing": False,
    # Replicas must get the same bits, so no choice that changes the order of a sum may depend on a timing.
    "deterministic": True,
    # The planner's order of nodes is the one whose memory it predicted.
    "reorder_for_locality": False,
}


class _CloneWrittenState(CustomGraphPass):
    """A pass that clones state which the graph writes, where Inductor would use its memory as if it didn't.

    Inductor removes clones as no-ops. Then a swap gives two Parameters the same value, and the all-reduce of a
    Parameter happens in place, so that the Parameter's update overwrites the sum.
    """

    def __call__(self, graph: torch.fx.Graph) -> None:
        def storage(node: Any) -> Any:
            return node.meta["val"].untyped_storage()

        def calls(target: Any) -> list[torch.fx.Node]:
            return graph.find_nodes(op="call_function", target=target)

        arguments = graph.find_nodes(op="placeholder")
        written = {storage(write.args[0]) for write in calls(aten.copy_.default)}
        for target, position in ((aten.copy_.default, 1), (c10d.all_reduce.default, 0)):
            for call in calls(target):
                if storage(source := call.args[position]) in written:
                    with graph.inserting_after(arguments[-1] if source.op == "placeholder" else source):
                        clone = graph.call_function(aten.clone.default, (source,))
                    clone.meta["val"] = source.meta["val"].clone()
                    call.update_arg(position, clone)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def compile_graph(
    module: torch.fx.GraphModule, types: Sequence[TensorType], device: torch.device
) -> Callable[..., Any]:
    """The module as a function of contiguous tensors of these types. Compiling allocates none of them."""
    settings = _SETTINGS | {"post_grad_custom_post_pass": _CloneWrittenState()}
    # Without a ShapeEnv, Inductor would bypass its cache.
    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
        examples = [torch.empty(type.shape, dtype=torch_dtype(type.dtype), device=device) for type in types]
    try:
        with tracing(TracingContext(mode)):
            compiled: Any = compile_fx(module, examples, config_patches=settings)
    except SkipFrame as error:  # such as for bfloat16 on a GPU that lacks it
        raise TypeError(f"PyTorch can't compile this step for {device}: {error}. Try float16.") from None
    return compiled
