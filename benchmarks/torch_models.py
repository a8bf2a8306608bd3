"""The workloads' networks in PyTorch."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from .workloads import CONTEXT, HEADS, RMS_EPSILON, STAGES, Workload, bottlenecks, rotary_angles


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


def merged_linear(weights: Sequence[np.ndarray], shards: int) -> nn.Linear:
    """One matmul for several of the same input. Each tensor-parallel shard of it holds a part of each."""
    merged = np.concatenate([each.reshape(shards, -1, each.shape[1]) for each in weights], 1)
    return linear(merged.reshape(-1, merged.shape[-1]), bias=False)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # The fused kernel needs a weight of its input's type.
        return functional.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), RMS_EPSILON)


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class LlamaBlock(nn.Module):
    def __init__(self, weights: Iterator[np.ndarray], sizes: dict[str, int], shards: int) -> None:
        super().__init__()
        query, key, value, out, gate, up, down = (next(weights) for _ in range(7))
        self.heads = [sizes[name] // shards for name in ("heads", "kv_heads", "kv_heads")]
        self.attention_norm, self.mlp_norm = RMSNorm(sizes["width"]), RMSNorm(sizes["width"])
        self.qkv, self.out = merged_linear([query, key, value], shards), linear(out, bias=False)
        self.up, self.down = merged_linear([gate, up], shards), linear(down, bias=False)

    def forward(self, h: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(h)).unflatten(-1, (sum(self.heads), -1))
        query, key, value = qkv.split(self.heads, 2)
        by_head = [
            each.transpose(1, 2) for each in (_rotated(query, cos, sin), _rotated(key, cos, sin), value)
        ]
        mixed = functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        h = h + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.up(self.mlp_norm(h)).chunk(2, -1)
        return h + self.down(functional.silu(gate) * up)


class Llama(nn.Module):
    """Under autocast its residual stream has 16 bits too, which is faster than autocast alone."""

    def __init__(self, weights: Iterator[np.ndarray], sizes: dict[str, int], shards: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding.from_pretrained(torch.tensor(next(weights)), freeze=False)
        self.blocks = nn.ModuleList(LlamaBlock(weights, sizes, shards) for _ in range(sizes["layers"]))
        self.norm, self.head = RMSNorm(sizes["width"]), linear(next(weights), bias=False)
        angles = torch.tensor(rotary_angles(sizes))
        self.cos, self.sin = angles.cos(), angles.sin()  # DDP would broadcast buffers at each step

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        dtype = torch.bfloat16 if torch.is_autocast_enabled(tokens.device.type) else torch.float32
        h, cos, sin = (each.to(dtype) for each in (self.tokens(tokens), self.cos, self.sin))
        for block in self.blocks:
            h = block(h, cos, sin)
        return self.head(self.norm(h))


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


class Bottleneck(nn.Module):
    def __init__(self, weights: Iterator[np.ndarray], before: int, after: int, stride: int) -> None:
        super().__init__()
        self.first, self.second, self.third = (
            normalized_convolution(next(weights), s) for s in (1, stride, 1)
        )
        self.shortcut = normalized_convolution(next(weights), stride) if before != after else nn.Identity()

    def forward(self, h: torch.Tensor) -> torch.Tensor:
        return self.third(self.second(self.first(h).relu_()).relu_()).add_(self.shortcut(h)).relu_()


def resnet(weights: Iterator[np.ndarray], sizes: dict[str, Any]) -> nn.Module:
    stem = [normalized_convolution(next(weights), 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    blocks = [Bottleneck(weights, *block) for block in bottlenecks(sizes)]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear(next(weights)))


def network(workload: Workload, shards: int = 1) -> nn.Module:
    """For tensor parallelism over so many `shards`."""
    if workload.name == "llama":
        return Llama(iter(workload.weights), workload.sizes, shards)
    if workload.name == "resnet":
        return resnet(iter(workload.weights), workload.sizes)
    if workload.name == "fc":
        return nn.Sequential(nn.Flatten(), linear(workload.weights[0], bias=False))
    if workload.name == "mlp":
        in_place = shards == 1  # tensor parallelism has views that forbid it
        layers = [layer for weight in workload.weights for layer in (linear(weight), nn.ReLU(in_place))]
        return nn.Sequential(*layers[:-1])
    return (
        GPT(iter(workload.weights), workload.blocks)
        if workload.name == "gpt"
        else CNN(iter(workload.weights))
    )
