"""Common layers, forward and backward on one core, beside PyTorch's: `python -m benchmarks.layers [WORD ...]`."""

import argparse
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import autopar
from autopar import Tensor, nn, ops
from autopar.common.api import compile_only
from autopar.engine.backend.cpu.executable import CpuExecutable

from .environment import AVX2, for_peer
from .jobs import take_cores

Function = Callable[..., Any]


class Layer(NamedTuple):
    name: str
    operands: Sequence[tuple[int, ...] | np.ndarray]
    """The shapes of those that are differentiated, and then the others."""
    ours: Function
    theirs: Function
    is_random: bool = False


def _alike(name: str, operands: Sequence[Any], function: str, *arguments: Any, **keywords: Any) -> Layer:
    """A layer that both frameworks spell the same."""

    def applied(found: Function) -> Function:
        return lambda *x: found(*x, *arguments, **keywords)

    theirs = getattr(F, function, None) or getattr(torch, function)
    return Layer(name, operands, applied(getattr(ops, function)), applied(theirs))


def _channels_last(layer: Layer) -> Layer:
    """The layer on images that lie as a convolution leaves them."""

    def on_permuted(function: Function) -> Function:
        return lambda x, *others: function(x.permute(0, 3, 1, 2), *others).permute(0, 2, 3, 1)

    (batch, channels, *lengths), *others = layer.operands
    operands = [(batch, *lengths, channels), *others]
    return Layer(f"{layer.name}, channels last", operands, on_permuted(layer.ours), on_permuted(layer.theirs))


def _of_images() -> Iterator[Layer]:
    image, small, channels = (16, 64, 32, 32), (16, 64, 16, 16), (64,)
    yield _alike("max pool 2", [image], "max_pool2d", 2, 2)
    yield _alike("max pool 3, stride 2", [image], "max_pool2d", 3, 2, 1)
    yield _alike("average pool 2", [image], "avg_pool2d", 2, 2)
    yield _alike("average pool 3, stride 1", [image], "avg_pool2d", 3, 1, 1)
    yield _alike("adaptive average pool to 1", [(32, 512, 7, 7)], "adaptive_avg_pool2d", 1)
    for size in (8, 7):
        yield _alike(f"adaptive average pool 32 to {size}", [image], "adaptive_avg_pool2d", size)
        yield _alike(f"adaptive max pool 32 to {size}", [image], "adaptive_max_pool2d", size)
    for mode in ("nearest", "bilinear"):
        for size in (32, 25):
            yield _alike(f"{mode} resize 16 to {size}", [small], "interpolate", (size, size), mode=mode)
    yield _alike("reflection padding", [image], "pad", (1, 1, 1, 1), "reflect")
    yield Layer(
        "batch norm",
        [image, channels, channels],
        lambda x, *affine: ops.batch_norm(x, ops.zeros(channels), ops.ones(channels), *affine, True),
        lambda x, *affine: F.batch_norm(x, None, None, *affine, True),
    )
    yield Layer(
        "group norm",
        [image, channels, channels],
        lambda x, *affine: ops.group_norm(x, 8, *affine),
        lambda x, *affine: F.group_norm(x, 8, *affine),
    )
    yield Layer(
        "depthwise convolution",
        [image, (64, 1, 3, 3)],
        lambda x, w: ops.conv2d(x, w, pad_mode="pad", padding=1, groups=64),
        lambda x, w: F.conv2d(x, w, padding=1, groups=64),
    )
    yield _alike("transposed convolution", [small, (64, 32, 4, 4)], "conv_transpose2d", stride=2, padding=1)


def layers() -> Iterator[Layer]:
    for layer in _of_images():
        yield from (layer, _channels_last(layer))
    yield Layer(
        "convolution, flattened",
        [(64, 32, 14, 14), (64, 32, 1, 1)],
        lambda x, w: ops.flatten(ops.conv2d(x, w)),
        lambda x, w: F.conv2d(x, w).flatten(1),
    )
    rows, row, random = (1024, 768), (768,), np.random.default_rng(0)
    for function in ("relu", "gelu", "silu", "sigmoid", "tanh", "softplus", "elu", "mish", "hardswish"):
        yield _alike(function, [rows], function)
    yield _alike("softmax", [rows], "softmax", -1)
    yield _alike("softmax of 8", [(32768, 8)], "softmax", -1)
    yield _alike("softmax of channels", [(8, 21, 64, 64)], "softmax", 1)
    yield _alike("log-softmax", [rows], "log_softmax", -1)
    yield Layer(
        "layer norm",
        [rows, row, row],
        lambda x, *affine: ops.layer_norm(x, row, *affine),
        lambda x, *affine: F.layer_norm(x, row, *affine),
    )
    yield Layer(
        "RMS norm", [rows, row], lambda x, w: ops.rms_norm(x, w)[0], lambda x, w: F.rms_norm(x, row, w, 1e-6)
    )
    yield _alike("dropout", [rows], "dropout", 0.1)._replace(is_random=True)
    tokens = random.integers(0, 8192, (16, 128))
    yield Layer("embedding", [(8192, 256), tokens], ops.gather, lambda table, x: F.embedding(x, table))
    yield _alike("cross-entropy", [(256, 8192), tokens[:2].ravel()], "cross_entropy")
    targets = random.random(rows, np.float32)
    for function in ("mse_loss", "smooth_l1_loss", "binary_cross_entropy_with_logits"):
        yield _alike(function, [rows, targets], function, reduction="mean")
    for batch, size in ((8192, 3), (4096, 4), (2048, 8), (512, 16)):
        yield _alike(f"{batch} matmuls of {size} by {size}", [(batch, size, size)] * 2, "bmm")
    for shape, axis in ((rows, 1), (rows, 0), ((1 << 19,), 0), ((32768, 8), 0), ((32768, 8), 1)):
        yield _alike(f"cumulative sum of {shape} along {axis}", [shape], "cumsum", axis)
    for shape, axis in (((256, 512), 1), ((512, 256), 0), ((1 << 17,), 0), ((8192, 8), 1)):
        yield Layer(
            f"sort of {shape} along {axis}",
            [shape],
            lambda x, axis=axis: ops.sort(x, axis)[0],
            lambda x, axis=axis: torch.sort(x, dim=axis, stable=True)[0],
        )
    for shape, count in (((8192, 8), 2), ((4096, 64), 8), ((8, 50000), 50), ((8, 50000), 2000)):
        yield Layer(
            f"top {count} of {shape}",
            [shape],
            lambda x, count=count: ops.topk(x, count)[0],
            lambda x, count=count: torch.topk(x, count)[0],
        )
    yield Layer("max with its position", [rows], lambda x: ops.max(x, 1)[0], lambda x: x.max(1)[0])
    yield _recurrent("LSTM")
    yield _recurrent("GRU")


class _Recurrent(NamedTuple):
    """A layer with weights of its own, as a function of its input."""

    module: Any
    weights: Sequence[Any]

    def __call__(self, x: Any) -> Any:
        return self.module(x)[0]


def _recurrent(kind: str) -> Layer:
    ours, theirs = getattr(nn, kind)(256, 256), getattr(torch.nn, kind)(256, 256)
    for own, other in zip(ours.trainable_params(), theirs.parameters(), strict=True):
        own.set_data(Tensor(other.detach().numpy()))
    weights = ours.trainable_params(), list(theirs.parameters())
    return Layer(kind, [(16, 32, 256)], *map(_Recurrent, (ours, theirs), weights))


class Steps:
    """A layer's forward and backward pass in each framework. Both give the result, and then the gradients."""

    def __init__(self, layer: Layer) -> None:
        random = np.random.default_rng(0)
        shapes = [operand for operand in layer.operands if isinstance(operand, tuple)]
        arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
        fixed = layer.operands[len(shapes) :]
        leaves, constants = (
            [torch.tensor(x, requires_grad=True) for x in arrays],
            list(map(torch.tensor, fixed)),
        )
        cotangent = torch.randn_like(layer.theirs(*leaves, *constants)).contiguous()
        own_weights, weights = (getattr(each, "weights", []) for each in (layer.ours, layer.theirs))

        def theirs() -> list[torch.Tensor]:
            y = layer.theirs(*leaves, *constants)
            return [y.detach(), *torch.autograd.grad(y, [*leaves, *weights], cotangent)]

        # Not `layer` itself: a compiled function checks at every call that the arrays it can reach are unchanged.
        function, count = layer.ours, len(shapes)

        def ours(cotangent: Tensor, *operands: Tensor) -> list[Tensor]:
            def forward(*x: Tensor) -> Tensor:
                return function(*x, *operands[count:])

            y, backward = autopar.vjp(forward, *operands[:count], weights=own_weights or None)
            gradients = backward(cotangent)
            return [y, *gradients[0], *gradients[1]] if own_weights else [y, *gradients]

        self.theirs, self._compiled = theirs, autopar.jit(ours)
        self._function, self._inputs = ours, [Tensor(x) for x in (cotangent.numpy(), *arrays, *fixed)]

    def ours(self) -> list[Tensor]:
        return self._compiled(*self._inputs)

    def print_kernels(self) -> None:
        step, _ = compile_only(self._function, self._inputs)
        state = [np.ones(x.type.shape, x.type.dtype) for x in step.program.state]
        executable, seconds = (
            CpuExecutable(step.program, None),
            defaultdict[str, np.ndarray](lambda: np.zeros(9)),
        )
        for turn in range(9):
            with executable.timed() as timings:
                executable.run([x.asnumpy() for x in self._inputs], state)
            for timing in timings:
                seconds[timing.name][turn] += timing.seconds
        for name, each in seconds.items():
            print(f"    {1e3 * np.median(each):7.3f} ms  {name}")


def check(layer: Layer, steps: Steps) -> None:
    for ours, theirs in zip(steps.ours(), steps.theirs(), strict=True):
        found, expected = ours.asnumpy(), theirs.numpy()
        if layer.is_random:  # The masks differ, so only what they keep in all can agree.
            found, expected = np.abs(found).mean(), np.abs(expected).mean()
        margin = (1e-2 if layer.is_random else 1e-4) * np.abs(expected).max()
        np.testing.assert_allclose(found, expected, 0, margin, err_msg=layer.name)


def measure(steps: Steps, turns: int) -> np.ndarray:
    """The median seconds of autopar and of PyTorch. In each turn, a first step refills the caches."""

    def seconds(step: Function) -> float:
        step()
        start = time.thread_time()
        step()
        return time.thread_time() - start

    return np.median([(seconds(steps.ours), seconds(steps.theirs)) for _ in range(turns)], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the layers whose names have one of these")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--kernels", action="store_true", help="also time each of autopar's kernels")
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.child:  # The settings are read when a process starts.
        settings = (
            for_peer() | (AVX2 if arguments.avx2 else {}) | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
        )
        sys.exit(subprocess.call([*sys.orig_argv, "--child"], env=os.environ | settings))
    take_cores()
    print(f"| {'layer':46} | autopar ms | PyTorch ms | speed |\n|{'-' * 48}|{'-' * 11}:|{'-' * 11}:|------:|")
    for layer in layers():
        if any(word in layer.name for word in arguments.words or [""]):
            check(layer, steps := Steps(layer))
            ours, theirs = 1e3 * measure(steps, arguments.turns)
            print(f"| {layer.name:46} | {ours:10.2f} | {theirs:10.2f} | {theirs / ours:5.2f} |", flush=True)
            if arguments.kernels:
                steps.print_kernels()


if __name__ == "__main__":
    main()
