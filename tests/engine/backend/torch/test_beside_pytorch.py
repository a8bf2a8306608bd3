"""The PyTorch back end's step beside the same model written by hand. Nothing here is timed, or compiled by g++."""

import math
import types
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from autopar import Tensor
from autopar.common.api import compile_only
from autopar.engine.backend.torch.stores import choose_stores
from benchmarks import torch_models, with_autopar, with_torch, workloads
from tests.backends import ENVIRONMENTS, EXHAUSTIVE, ON_GPU

pytestmark = pytest.mark.skipif(ON_GPU, reason="the peer is on the CPU")

aten = torch.ops.aten
CASES = {
    "llama": workloads.Case("llama-bf16", 4, 1 / 8, 1 / 2, 1 / 8),
    "resnet": workloads.Case("resnet-50", 1 / 32, 1 / 16, 1 / 6, 2 / 7),
}


def hand_written(workload):
    x, y = torch.tensor(workload.x), torch.tensor(workload.y)
    return with_torch.make_forward(net := torch_models.network(workload), workload, x, y, True), net


class Census(TorchDispatchMode):
    """Counts ATen's calls, and the bytes of the copies that change an order in memory."""

    def __init__(self, least_elements):
        super().__init__()
        self.calls, self.transposed_bytes, self.least_elements = Counter(), 0, least_elements

    def __torch_dispatch__(self, op, _, arguments=(), keywords=None):
        result = op(*arguments, **keywords or {})
        self.calls[op.overloadpacket] += 1
        if op.overloadpacket is aten.clone and result.numel() >= self.least_elements:
            strides = zip(result.shape, result.stride(), arguments[0].stride(), strict=True)
            own, given = zip(*((new, old) for size, new, old in strides if size > 1 and old), strict=True)
            orders = [sorted(range(len(each)), key=each.__getitem__) for each in (own, given)]
            self.transposed_bytes += result.nbytes * (orders[0] != orders[1])
        return result


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_no_more_flops_and_no_more_transposing_copies(name, backend):
    workload = workloads.load(*CASES[name])
    step, batch = with_autopar.training_cell(workload), [Tensor(workload.x), Tensor(workload.y)]
    step.compile(*batch)
    # Those of attention's keys, or of the stem's pooled result.
    least = workload.x.size * workload.sizes["width"] // 4 if name == "llama" else workload.x.size // 12
    with FlopCounterMode(display=False) as own_flops, Census(least) as own:
        loss = float(step(*batch))
    with FlopCounterMode(display=False) as peer_flops, Census(least) as peer:
        wanted = hand_written(workload)[0]()
        wanted.backward()
    assert loss == pytest.approx(wanted.item(), abs=0.05)
    assert 0 < own_flops.get_total_flops() <= peer_flops.get_total_flops()
    flash = [aten._scaled_dot_product_flash_attention_for_cpu]
    for op in (*flash, aten._scaled_dot_product_flash_attention_for_cpu_backward):
        assert own.calls[op] == peer.calls[op] == (name == "llama")
    # The peer's weights have their channels last from the start. Here that is part of a copy in each step.
    kernels = sum(each.nbytes // 2 for each in workload.weights if each.ndim == 4)
    assert own.transposed_bytes <= peer.transposed_bytes + kernels


def stored(function, *shapes):
    """The ops whose results `choose_stores` marks, in a function of bfloat16 tensors."""
    casts = {aten._to_copy.default: lambda x, dtype: torch.ops.prims.convert_element_type(x, dtype)}
    graph = make_fx(function, casts, "fake")(*(torch.empty(x, dtype=torch.bfloat16) for x in shapes)).graph
    choose_stores(graph)
    return [
        node.target.overloadpacket for node in graph.nodes if node.meta.get("inductor_realize_to_strides")
    ]


def test_what_is_stored_and_what_is_recomputed():
    def thrice(x):
        return (x * (x * x.sum()).sum()).sum()

    assert stored(lambda x, row: x * (1 / row.sqrt()), (8, 8), (8,)) == [aten.mul]
    assert stored(lambda x, row: x * (row + 1), (8, 8), (8,)) == []
    assert stored(lambda x: thrice(x.float() * 2), (8, 8)) == []
    assert stored(lambda x, y: thrice((x + y).float()), (8, 8), (8, 8)) == [aten.add]


@pytest.fixture
def kernels(monkeypatch):
    """Has Inductor schedule its graphs and generate no code. Collects the buffers that each loop kernel moves."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config, dependencies, scheduler
    from torch._inductor.graph import GraphLowering

    found = []

    def schedule(graph):
        graph.scheduler = scheduler.Scheduler(graph.operations)
        for kernel in graph.scheduler.nodes:
            if not kernel.is_extern() and not isinstance(kernel, scheduler.NopKernelSchedulerNode):
                inside = kernel.get_operation_names()
                reads = {x.name for x in kernel.read_writes.reads if isinstance(x, dependencies.MemoryDep)}
                moved = [*(reads - kernel.get_buffer_names())] + [
                    x.get_name()
                    for node in kernel.get_nodes()
                    for x in node.get_outputs()
                    if x.get_mutations() or any(user.node.get_name() not in inside for user in x.users)
                ]
                found.append([(graph.get_dtype(name), int(graph.get_numel(name))) for name in moved])
        graph.cache_key, graph.cache_path, graph.cache_linemap = "", __file__, []
        return types.SimpleNamespace(call=lambda arguments: None)

    monkeypatch.setattr(GraphLowering, "compile_to_module", schedule)
    with (
        mock.patch.dict("os.environ", ENVIRONMENTS["inductor"]),
        config.patch(fx_graph_cache=False),
        autograd_config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True),
    ):
        yield found


@pytest.mark.skipif(not EXHAUSTIVE, reason="Inductor takes a minute to schedule these")
@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_inductors_kernels_move_about_as_many_bytes(name, backend, kernels):
    from torch._inductor.compile_fx import compile_fx

    from autopar.engine.backend.base import backend_for
    from autopar.engine.options import DeviceChoice

    def moved_bytes():
        return sum(dtype.itemsize * size for kernel in kernels for dtype, size in kernel)

    workload = workloads.load(*CASES[name]._replace(batch=CASES[name].batch * 8))
    step, _ = compile_only(with_autopar.training_cell(workload), [Tensor(workload.x), Tensor(workload.y)])
    backend_for(DeviceChoice("torch")).load(step.program)
    own = moved_bytes()
    if name == "llama":
        logits = workload.y.size * workload.sizes["vocabulary"]
        assert {dtype for kernel in kernels for dtype, size in kernel if size == logits} == {torch.bfloat16}

    def scheduled(module, examples):
        compile_fx(module, examples)
        return lambda *_: [torch.zeros(())]

    kernels.clear()
    forward, net = hand_written(workload)
    torch.compile(forward, backend=scheduled, dynamic=False, fullgraph=True)()
    # A fused optimizer reads the gradient, and reads and writes the weight and each moment.
    update = sum(4 * math.prod(each.shape) for each in net.parameters()) * (5 if workload.momentum else 7)
    assert own <= 1.1 * (moved_bytes() + update)
