"""The workloads in PyTorch, at its best: a fused optimizer, fused attention, and images with channels last."""

from collections.abc import Callable
from pathlib import Path
from typing import SupportsFloat

import torch
from torch import distributed, nn
from torch.nn import functional

from .contenders import Contender
from .jobs import RANK
from .torch_models import network
from .workloads import Workload


def _cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def _shared(net: nn.Module, workload: Workload, contender: Contender, folder: Path) -> nn.Module:
    """The network in DDP, in FSDP2 or under Megatron's tensor parallelism."""
    distributed.init_process_group("gloo", (folder / "store").as_uri(), world_size=contender.ranks, rank=RANK)
    if contender.method == "ddp":
        return nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    from torch.distributed import device_mesh, fsdp
    from torch.distributed.tensor import Replicate, parallel

    mesh = device_mesh.init_device_mesh("cpu", (contender.ranks,))
    if contender.method == "fsdp":
        return fsdp.fully_shard(
            net.to(memory_format=torch.contiguous_format), mesh=mesh, reshard_after_forward=False
        )
    columns, rows = parallel.ColwiseParallel(), parallel.RowwiseParallel()
    gathered = parallel.ColwiseParallel(output_layouts=Replicate())
    blocks = {"blocks.*.qkv": columns, "blocks.*.out": rows, "blocks.*.up": columns, "blocks.*.down": rows}
    plans = {
        "fc": {"1": gathered},
        "mlp": {"0": gathered, "2": columns, "4": rows},
        "gpt": blocks,
        "llama": blocks | {"head": gathered},
    }
    return parallel.parallelize_module(net, mesh, plans[workload.name])


def _optimizer(net: nn.Module, workload: Workload) -> torch.optim.Optimizer:
    # A fused optimizer takes sharded and plain tensors in separate groups, and fused SGD takes no sharded ones.
    kinds = dict.fromkeys(map(type, net.parameters()))
    groups = [{"params": [p for p in net.parameters() if type(p) is kind]} for kind in kinds]
    if workload.momentum:
        return torch.optim.SGD(
            groups, workload.learning_rate, workload.momentum, fused=[*kinds] == [nn.Parameter]
        )
    return torch.optim.AdamW(groups, workload.learning_rate, weight_decay=workload.weight_decay, fused=True)


def batch_on_device(workload: Workload, contender: Contender) -> tuple[torch.Tensor, torch.Tensor]:
    device = "cuda" if contender.device == "gpu" else "cpu"
    return torch.tensor(workload.x, device=device), torch.tensor(workload.y, device=device)


def make_forward(
    net: nn.Module, workload: Workload, x: torch.Tensor, y: torch.Tensor, is_mixed: bool
) -> Callable[[], torch.Tensor]:
    loss_of = _cross_entropy if workload.classifies else functional.mse_loss
    if workload.name in ("cnn", "resnet"):
        x = x.contiguous(memory_format=torch.channels_last)

    def forward() -> torch.Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=is_mixed):
            return loss_of(net(x), y)

    return forward


def make_step(workload: Workload, contender: Contender, folder: Path) -> Callable[[], SupportsFloat]:
    """Where the ranks split the batch, the loss and the batch statistics are those of this rank's rows."""
    torch.set_num_threads(contender.threads)
    torch.backends.cudnn.benchmark = True
    x, y = batch_on_device(workload, contender)
    with x.device:
        net = network(workload, contender.ranks if contender.method == "tensor" else 1)
    if contender.method in ("ddp", "fsdp"):
        x, y = (batch.chunk(contender.ranks)[RANK] for batch in (x, y))
    if contender.ranks > 1:
        net = _shared(net, workload, contender, folder)
    optimizer = _optimizer(net, workload)
    # On a CPU for which oneDNN has no bfloat16, autocast is many times slower than float32.
    is_slow = contender.device == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    forward = make_forward(net, workload, x, y, workload.is_mixed and not is_slow)
    if contender.method in ("compile", "graphs"):
        mode = "reduce-overhead" if contender.method == "graphs" else None
        forward = torch.compile(forward, dynamic=False, mode=mode)

    def step() -> torch.Tensor:
        if contender.method == "graphs":
            torch.compiler.cudagraph_mark_step_begin()
        loss = forward()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def peak_gpu_bytes() -> int:
    return torch.cuda.max_memory_allocated()
