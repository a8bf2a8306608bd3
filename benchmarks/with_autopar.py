"""The workloads as ordinary Cells."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import SupportsFloat

import numpy as np

import autopar
from autopar import Parameter, Tensor, context, nn, ops
from autopar.models import Llama, ResNet

from .contenders import Contender
from .workloads import CONTEXT, HEADS, STAGES, VOCABULARY, Workload


def dense(weight: np.ndarray, has_bias: bool = True) -> nn.Dense:
    return nn.Dense(weight.shape[1], weight.shape[0], Tensor(weight), "zeros", has_bias)


class Block(nn.Cell):
    def __init__(self, weights: Iterator[np.ndarray], width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = (nn.LayerNorm([width], epsilon=1e-5) for _ in range(2))
        self.qkv, self.out, self.up, self.down = (dense(next(weights)) for _ in range(4))

    def construct(self, h: Tensor) -> Tensor:
        head_width = h.shape[-1] // HEADS
        qkv = self.qkv(self.attention_norm(h)).reshape(-1, CONTEXT, HEADS, 3, head_width)
        qkv = qkv.transpose(3, 0, 2, 1, 4)
        scores = ops.matmul(qkv[0], qkv[1].swapaxes(-1, -2)) * head_width**-0.5
        visible = ops.arange(CONTEXT).reshape(-1, 1) >= ops.arange(CONTEXT)
        mixed = ops.matmul(ops.softmax(ops.where(visible, scores, -np.inf)), qkv[2])
        h = h + self.out(mixed.swapaxes(1, 2).reshape(h.shape))
        return h + self.down(ops.gelu(self.up(self.mlp_norm(h)), approximate="tanh"))


class GPT(nn.Cell):
    def __init__(self, weights: Iterator[np.ndarray], blocks: int) -> None:
        super().__init__()
        table = next(weights)
        width = table.shape[1]
        self.tokens = nn.Embedding(VOCABULARY, width, embedding_table=Tensor(table))
        self.positions = Parameter(Tensor(next(weights)))
        self.blocks = nn.SequentialCell([Block(weights, width) for _ in range(blocks)])
        self.norm = nn.LayerNorm([width], epsilon=1e-5)
        self.head = dense(next(weights), has_bias=False)

    def construct(self, tokens: Tensor) -> Tensor:
        h = self.blocks(self.tokens(tokens) + self.positions)
        return self.head(self.norm(h))


def normalized_convolution(weight: np.ndarray, stride: int = 1) -> nn.Cell:
    after, before, size, _ = weight.shape
    convolution = nn.Conv2d(before, after, size, stride, "pad", size // 2, weight_init=Tensor(weight))
    return nn.SequentialCell([convolution, nn.BatchNorm2d(after)])


class Residual(nn.Cell):
    def __init__(self, weights: Iterator[np.ndarray], stride: int) -> None:
        super().__init__()
        self.first = normalized_convolution(next(weights), stride)
        self.second = normalized_convolution(next(weights))
        self.shortcut = normalized_convolution(next(weights), stride) if stride > 1 else nn.Identity()

    def construct(self, h: Tensor) -> Tensor:
        return ops.relu(self.second(ops.relu(self.first(h))) + self.shortcut(h))


class CNN(nn.Cell):
    def __init__(self, weights: Iterator[np.ndarray]) -> None:
        super().__init__()
        self.stem = normalized_convolution(next(weights))
        self.blocks = nn.SequentialCell([Residual(weights, stride) for _, _, stride in STAGES])
        self.head = dense(next(weights))

    def construct(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(ops.relu(self.stem(images))).mean((2, 3)))


def _bundled(workload: Workload) -> nn.Cell:
    dtype = autopar.bfloat16 if workload.is_mixed else autopar.float32
    net = {"llama": Llama, "resnet": ResNet}[workload.name](**workload.sizes, dtype=dtype)
    matrices = [each for each in net.trainable_params() if each.ndim > 1]
    for parameter, weight in zip(matrices, workload.weights, strict=True):
        parameter.set_data(Tensor(weight))
    return net


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return ops.cross_entropy(logits.astype(autopar.float32).reshape(labels.size, -1), labels.reshape(-1))


def _network(workload: Workload) -> nn.Cell:
    if workload.sizes:
        return _bundled(workload)
    if workload.name == "fc":
        return nn.SequentialCell([nn.Flatten(), dense(workload.weights[0], has_bias=False)])
    if workload.name == "mlp":
        layers = [layer for weight in workload.weights for layer in (dense(weight), nn.ReLU())]
        return nn.SequentialCell(layers[:-1])
    return (
        GPT(iter(workload.weights), workload.blocks)
        if workload.name == "gpt"
        else CNN(iter(workload.weights))
    )


def training_cell(workload: Workload) -> nn.Cell:
    net, rate = _network(workload), workload.learning_rate
    loss = _cross_entropy if workload.classifies else nn.MSELoss()
    if workload.momentum:
        optimizer = nn.SGD(net.trainable_params(), rate, workload.momentum)
    else:
        optimizer = nn.AdamW(net.trainable_params(), rate, weight_decay=workload.weight_decay)
    return nn.TrainOneStepCell(nn.WithLossCell(net, loss), optimizer).set_train()


def share_between(ranks: int, **settings: str) -> None:
    if ranks > 1:
        from autopar import communication

        communication.init()
        context.set_auto_parallel_context(
            parallel_mode="auto_parallel", device_num=ranks, full_batch=True, **settings
        )


def make_step(workload: Workload, contender: Contender, folder: Path) -> Callable[[], SupportsFloat]:
    share_between(contender.ranks)
    train, x, y = training_cell(workload), Tensor(workload.x), Tensor(workload.y)
    if contender.device != "cpu":
        from .with_torch import batch_on_device

        x, y = map(autopar.from_dlpack, batch_on_device(workload, contender))  # as the peers have it
    return lambda: train(x, y)


def peak_gpu_bytes() -> int:
    from . import with_torch

    return with_torch.peak_gpu_bytes()
