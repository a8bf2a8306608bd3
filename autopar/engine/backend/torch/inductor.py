"""Compiling an FX graph with Inductor, without Dynamo or autograd. Its private entry points are used only here."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ...ir.types import TensorType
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


class _CloneBeforeWrites(CustomGraphPass):
    """A pass that restores the clone of an argument which is written to another.

    Inductor removes it as a no-op, so that a swap of two Parameters would give both the same value.
    """

    def __call__(self, graph: torch.fx.Graph) -> None:
        def storage(node: Any) -> Any:
            return node.meta["val"].untyped_storage()

        arguments = graph.find_nodes(op="placeholder")
        writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
        written = {storage(write.args[0]) for write in writes}
        for write in writes:
            if storage(source := write.args[1]) in written:
                with graph.inserting_after(source if source.op != "placeholder" else arguments[-1]):
                    clone = graph.call_function(aten.clone.default, (source,))
                clone.meta["val"] = source.meta["val"].clone()
                write.update_arg(1, clone)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def compile_graph(
    module: torch.fx.GraphModule, types: Sequence[TensorType], device: torch.device
) -> Callable[..., Any]:
    """The module as a function of contiguous tensors of these types. Compiling allocates none of them."""
    settings = _SETTINGS | {"post_grad_custom_post_pass": _CloneBeforeWrites()}
    # Without a ShapeEnv, Inductor would bypass its cache.
    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
        examples = [torch.empty(type.shape, dtype=torch_dtype(type.dtype), device=device) for type in types]
    with tracing(TracingContext(mode)):
        compiled: Any = compile_fx(module, examples, config_patches=settings)
    return compiled
