"""The workloads in PyTorch, at its best: a fused optimizer, fused attention, and images with channels last."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn
from torch.nn import functional

from .workloads import BLOCKS, CONTEXT, HEADS, STAGES, WIDTH, Workload


def linear(weight: np.ndarray, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias, device="meta")
    layer.weight = nn.Parameter(torch.tensor(weight))
    if bias:
        layer.bias = nn.Parameter(torch.zeros(len(weight)))
    return layer


class Block(nn.Module):
    def __init__(self, weights: Iterator[np.ndarray]) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out, self.up, self.down = (linear(next(weights)) for _ in range(4))

    def forward(self, h: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(h)).view(-1, CONTEXT, HEADS, 3, WIDTH // HEADS)
        mixed = functional.scaled_dot_product_attention(*qkv.permute(3, 0, 2, 1, 4), is_causal=True)
        h = h + self.out(mixed.transpose(1, 2).reshape(h.shape))
        return h + self.down(functional.gelu(self.up(self.mlp_norm(h)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, weights: Iterator[np.ndarray]) -> None:
        super().__init__()
        self.tokens = nn.Embedding.from_pretrained(torch.tensor(next(weights)), freeze=False)
        self.positions = nn.Parameter(torch.tensor(next(weights)))
        self.blocks = nn.Sequential(*(Block(weights) for _ in range(BLOCKS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), linear(next(weights), bias=False)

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


def _network(workload: Workload) -> nn.Module:
    if workload.name == "fc":
        return nn.Sequential(nn.Flatten(), linear(workload.weights[0], bias=False))
    if workload.name == "mlp":
        layers = [layer for weight in workload.weights for layer in (linear(weight), nn.ReLU(True))]
        return nn.Sequential(*layers[:-1])
    return (GPT if workload.name == "gpt" else CNN)(iter(workload.weights))


def _cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def make_step(workload: Workload, ranks: int, rank: int, threads: int, folder: Path) -> Callable[[], float]:
    """On several ranks it is DDP: the loss and the batch statistics are those of this rank's rows."""
    torch.set_num_threads(threads)
    net, rate = _network(workload), workload.learning_rate
    if workload.momentum:
        optimizer = torch.optim.SGD(net.parameters(), rate, workload.momentum, fused=True)
    else:
        optimizer = torch.optim.AdamW(net.parameters(), rate, weight_decay=workload.weight_decay, fused=True)
    loss_of = _cross_entropy if workload.classifies else functional.mse_loss
    x, y = (torch.tensor(batch).chunk(ranks)[rank] for batch in (workload.x, workload.y))
    if workload.name == "cnn":
        x = x.contiguous(memory_format=torch.channels_last)
    if ranks > 1:
        distributed.init_process_group("gloo", (folder / "store").as_uri(), world_size=ranks, rank=rank)
        net = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = loss_of(net(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
