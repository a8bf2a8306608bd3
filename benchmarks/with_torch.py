"""The workloads in PyTorch, at its best: a fused optimizer, fused attention, and images with channels last."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn
from torch.nn import functional

from .contenders import Contender
from .jobs import RANK
from .workloads import CONTEXT, HEADS, STAGES, Workload


def linear(weight: np.ndarray, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias, device="meta")
    layer.weight = nn.Parameter(torch.tensor(weight))
    if bias:
        layer.bias = nn.Parameter(torch.zeros(len(weight)))
    return layer


class Block(nn.Module):
    def __init__(self, weights: Iterator[np.ndarray], width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out, self.up, self.down = (linear(next(weights)) for _ in range(4))

    def forward(self, h: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(h)).view(len(h), CONTEXT, -1, 3, h.shape[-1] // HEADS)
        mixed = functional.scaled_dot_product_attention(*qkv.permute(3, 0, 2, 1, 4), is_causal=True)
        h = h + self.out(mixed.transpose(1, 2).flatten(2))
        return h + self.down(functional.gelu(self.up(self.mlp_norm(h)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, weights: Iterator[np.ndarray], blocks: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding.from_pretrained(torch.tensor(next(weights)), freeze=False)
        self.positions = nn.Parameter(torch.tensor(next(weights)))
        width = self.tokens.embedding_dim
        self.blocks = nn.Sequential(*(Block(weights, width) for _ in range(blocks)))
        self.norm, self.head = nn.LayerNorm(width), linear(next(weights), bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions)))


def normalized_convolution(weight: np.ndarray, stride: int = 1) -> nn.Module:
    after, before, size, _ = weight.shape
    convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False, device="meta")
    convolution.weight = nn.Parameter(torch.tensor(weight).to(memory_format=torch.channels_last))
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


class Residual(nn.Module):
    def __init__(self, weights: Iterator[np.ndarray], stride: int) -> None:
        super().__init__()
        self.first = normalized_convolution(next(weights), stride)
        self.second = normalized_convolution(next(weights))
        self.shortcut = normalized_convolution(next(weights), stride) if stride > 1 else nn.Identity()

    def forward(self, h: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(h).relu_()).add_(self.shortcut(h)).relu_()


class CNN(nn.Module):
    def __init__(self, weights: Iterator[np.ndarray]) -> None:
        super().__init__()
        self.stem = normalized_convolution(next(weights))
        self.blocks = nn.Sequential(*(Residual(weights, stride) for _, _, stride in STAGES))
        self.head = linear(next(weights))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.stem(images).relu_()).mean((2, 3)))


def _network(workload: Workload, in_place: bool) -> nn.Module:
    if workload.name == "fc":
        return nn.Sequential(nn.Flatten(), linear(workload.weights[0], bias=False))
    if workload.name == "mlp":
        layers = [layer for weight in workload.weights for layer in (linear(weight), nn.ReLU(in_place))]
        return nn.Sequential(*layers[:-1])
    return (
        GPT(iter(workload.weights), workload.blocks)
        if workload.name == "gpt"
        else CNN(iter(workload.weights))
    )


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
    plans = {
        "fc": {"1": gathered},
        "mlp": {"0": gathered, "2": columns, "4": rows},
        "gpt": {"blocks.*.qkv": columns, "blocks.*.out": rows, "blocks.*.up": columns, "blocks.*.down": rows},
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


def make_step(workload: Workload, contender: Contender, folder: Path) -> Callable[[], float]:
    """Where the ranks split the batch, the loss and the batch statistics are those of this rank's rows."""
    torch.set_num_threads(contender.threads)
    net = _network(workload, in_place=contender.method != "tensor")  # which has views that forbid it
    x, y = torch.tensor(workload.x), torch.tensor(workload.y)
    if contender.method in ("ddp", "fsdp"):
        x, y = (batch.chunk(contender.ranks)[RANK] for batch in (x, y))
    if workload.name == "cnn":
        x = x.contiguous(memory_format=torch.channels_last)
    if contender.ranks > 1:
        net = _shared(net, workload, contender, folder)
    optimizer = _optimizer(net, workload)
    loss_of = _cross_entropy if workload.classifies else functional.mse_loss

    def forward() -> torch.Tensor:
        return loss_of(net(x), y)

    if contender.method == "compile":
        forward = torch.compile(forward, dynamic=False)

    def step() -> float:
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
