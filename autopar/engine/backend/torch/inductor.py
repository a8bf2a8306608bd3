"""Compiling an FX graph with Inductor, without Dynamo or autograd. Its private entry points are used only here."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.exc import SkipFrame
from torch._dynamo.utils import GmWrapper
from torch._guards import TracingContext, tracing
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ...distributed.launch import LAUNCH
from ...ir.types import TensorType
from ...util import disk_cache
from . import stores
from .collectives import c10d
from .dtypes import aten, torch_dtype
from .inductor_cache import evict, rebuilding_unfinished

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
    # A result keeps the layout in which it is computed, and its readers are compiled for that.
    "keep_output_stride": False,
    # The rule for convolutions has chosen their layouts.
    "layout_optimization": False,
    **stores.SETTINGS,
}


class _LastPass(CustomGraphPass):
    """Clones state which the graph writes, where Inductor would use its memory as if it didn't. Then chooses stores.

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
        stores.choose_stores(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__, stores.__file__))


@rebuilding_unfinished
def compile_graph(
    module: torch.fx.GraphModule,
    types: Sequence[TensorType],
    device: torch.device,
    strides: Mapping[int, Sequence[int]] | None = None,
) -> tuple[Callable[[list[Any]], Sequence[Any]], list[Any]]:
    """The module as a function of a list of such tensors, and the strides of its results.

    The arguments are contiguous, unless `strides` has their position. The function empties the list, and so can free
    each after its last use. Compiling allocates no tensor.
    """
    settings = _SETTINGS | {
        "post_grad_custom_post_pass": _LastPass(),
        "unsafe_marked_cacheable_functions": _traced_functions(module),
    }
    # Without a ShapeEnv, Inductor would bypass its cache.
    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
        examples = [torch.empty(type.shape, dtype=torch_dtype(type.dtype), device=device) for type in types]
        for index, own in (strides or {}).items():
            examples[index] = examples[index].new_empty_strided(types[index].shape, own)
    context, reported = TracingContext(mode), list[Any]()
    context.output_strides = reported  # which a hit in the cache of traced graphs fills

    def compile_and_report(*arguments: Any, **keywords: Any) -> Any:
        _bound_cache()
        code = compile_fx_inner(*arguments, **keywords)
        reported[:] = context.output_strides or ()
        return code

    boxed: Any = GmWrapper(module, list)
    try:
        with tracing(context):
            compiled: Any = compile_fx(boxed, examples, compile_and_report, settings)
    except SkipFrame as error:  # such as for bfloat16 on a GPU that lacks it
        raise TypeError(f"PyTorch can't compile this step for {device}: {error}. Try float16.") from None
    return compiled, reported


@functools.cache
def _bound_cache() -> None:
    """Once in a process that adds to the cache, unless the user has given Inductor a folder of their own."""
    folder = disk_cache.directory() / "inductor"
    if LAUNCH.local_rank == 0 and os.environ.get("TORCHINDUCTOR_CACHE_DIR") == str(folder):
        evict(folder)


def _traced_functions(module: torch.fx.GraphModule) -> dict[str, str]:
    """A hash of the source of each Python function in the graph. Without one, every run would trace it again."""
    functions = {node.target for node in module.graph.nodes if inspect.isfunction(node.target)}
    named = {f"{each.__module__}.{each.__name__}": inspect.getfile(each) for each in functions}
    return {name: get_hash_for_files((file,)).hex() for name, file in sorted(named.items())}
