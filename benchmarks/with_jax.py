"""The workloads in JAX: the whole step in one jitted function that reuses its state's memory."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, SupportsFloat

import jax
import jax.numpy as jnp
import numpy as np

from .contenders import Contender
from .workloads import CONTEXT, HEADS, RMS_EPSILON, STAGES, Workload, bottlenecks, rotary_angles

Tree = Any


def _dtype(workload: Workload) -> Any:
    return jnp.bfloat16 if workload.is_mixed else jnp.float32


def _dense(weight: np.ndarray) -> Tree:
    return weight.T, np.zeros(len(weight), np.float32)


def _norm(width: int) -> Tree:
    return np.ones(width, np.float32), np.zeros(width, np.float32)


def _convolution(weight: np.ndarray) -> Tree:
    return weight.transpose(2, 3, 1, 0), _norm(len(weight))


def _parameters(workload: Workload) -> Tree:
    if workload.name == "fc":
        return workload.weights[0].T
    first, *middle, last = workload.weights
    if workload.name == "mlp":
        return list(map(_dense, workload.weights))
    if workload.name in ("cnn", "resnet"):
        return list(map(_convolution, [first, *middle])), _dense(last)
    if workload.name == "llama":
        scale = np.ones(first.shape[1], np.float32)
        layers = [
            (scale, scale, np.concatenate(qkv).T, out.T, np.concatenate([gate, up]).T, down.T)
            for *qkv, out, gate, up, down in (middle[i : i + 7] for i in range(0, len(middle), 7))
        ]
        return first, layers, scale, last.T
    width, (positions, *matrices) = first.shape[1], middle
    blocks = [
        [_norm(width), _norm(width), *map(_dense, matrices[i : i + 4])] for i in range(0, len(matrices), 4)
    ]
    return first, positions, blocks, _norm(width), last.T


def _linear(layer: Tree, x: jax.Array) -> jax.Array:
    return x @ layer[0].astype(x.dtype) + layer[1].astype(x.dtype)


def _layer_norm(layer: Tree, x: jax.Array) -> jax.Array:
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * layer[
        0
    ] + layer[1]


def _fc(workload: Workload, weight: Tree, x: jax.Array, statistics: list[Tree]) -> jax.Array:
    return x.reshape(len(x), -1) @ weight


def _mlp(workload: Workload, layers: Tree, x: jax.Array, statistics: list[Tree]) -> jax.Array:
    for layer in layers[:-1]:
        x = jax.nn.relu(_linear(layer, x))
    return _linear(layers[-1], x)


def _gpt(workload: Workload, parameters: Tree, tokens: jax.Array, statistics: list[Tree]) -> jax.Array:
    table, positions, blocks, norm, head = parameters
    h = table[tokens] + positions
    for attention_norm, mlp_norm, qkv, out, up, down in blocks:
        parts = _linear(qkv, _layer_norm(attention_norm, h)).reshape(len(h), CONTEXT, HEADS, 3, -1)
        mixed = jax.nn.dot_product_attention(*jnp.moveaxis(parts, 3, 0), is_causal=True)
        h += _linear(out, mixed.reshape(h.shape))
        h += _linear(down, jax.nn.gelu(_linear(up, _layer_norm(mlp_norm, h))))
    return _layer_norm(norm, h) @ head


def _rms_norm(scale: jax.Array, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + RMS_EPSILON) * scale).astype(
        x.dtype
    )


def _llama(workload: Workload, parameters: Tree, tokens: jax.Array, statistics: list[Tree]) -> jax.Array:
    table, blocks, scale, head = parameters
    dtype, heads, kv_heads = _dtype(workload), workload.sizes["heads"], workload.sizes["kv_heads"]
    cos, sin = (jnp.asarray(turn(rotary_angles(workload.sizes)), dtype) for turn in (np.cos, np.sin))
    kernel: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"

    def rotated(x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    h = table[tokens].astype(dtype)
    for attention_scale, mlp_scale, *matrices in blocks:
        qkv, out, up, down = (each.astype(dtype) for each in matrices)
        parts = (_rms_norm(attention_scale, h) @ qkv).reshape(*tokens.shape, heads + 2 * kv_heads, -1)
        query, key, value = jnp.split(parts, [heads, heads + kv_heads], 2)
        mixed = jax.nn.dot_product_attention(
            rotated(query), rotated(key), value, is_causal=True, implementation=kernel
        )
        h += mixed.reshape(h.shape) @ out
        gate, inner = jnp.split(_rms_norm(mlp_scale, h) @ up, 2, -1)
        h += (jax.nn.silu(gate) * inner) @ down
    return _rms_norm(scale, h) @ head.astype(dtype)


def _normalized_convolution(
    layers: Iterator[Tree], statistics: list[Tree], x: jax.Array, stride: int = 1
) -> jax.Array:
    kernel, (scale, bias) = next(layers)
    padding = [(len(kernel) // 2,) * 2] * 2
    wide = jax.lax.conv_general_dilated(
        x, kernel.astype(x.dtype), (stride,) * 2, padding, None, None, ("NHWC", "HWIO", "NHWC")
    ).astype(jnp.float32)
    mean, count = wide.mean((0, 1, 2)), wide.size // wide.shape[-1]
    variance = jnp.square(wide).mean((0, 1, 2)) - jnp.square(mean)  # in one pass, as in Flax
    statistics.append((mean, variance * count / (count - 1)))
    return ((wide - mean) * (jax.lax.rsqrt(variance + 1e-5) * scale) + bias).astype(x.dtype)


def _cnn(workload: Workload, parameters: Tree, images: jax.Array, statistics: list[Tree]) -> jax.Array:
    layer = functools.partial(_normalized_convolution, iter(parameters[0]), statistics)
    h = jax.nn.relu(layer(images))
    for _, _, stride in STAGES:
        h = jax.nn.relu(layer(jax.nn.relu(layer(h, stride))) + (layer(h, stride) if stride > 1 else h))
    return _linear(parameters[1], h.mean((1, 2)))


def _resnet(workload: Workload, parameters: Tree, images: jax.Array, statistics: list[Tree]) -> jax.Array:
    layer = functools.partial(_normalized_convolution, iter(parameters[0]), statistics)
    h = jax.nn.relu(layer(images.astype(_dtype(workload)), 2))
    h = jax.lax.reduce_window(
        h, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]
    )
    for before, after, stride in bottlenecks(workload.sizes):
        branch = layer(jax.nn.relu(layer(jax.nn.relu(layer(h)), stride)))
        h = jax.nn.relu(branch + (layer(h, stride) if before != after else h))
    return _linear(parameters[1], h.mean((1, 2)))


_NETWORKS = {"fc": _fc, "mlp": _mlp, "gpt": _gpt, "cnn": _cnn, "llama": _llama, "resnet": _resnet}


def _loss(workload: Workload, parameters: Tree, x: jax.Array, y: jax.Array) -> tuple[jax.Array, list[Tree]]:
    statistics: list[Tree] = []
    result = _NETWORKS[workload.name](workload, parameters, x, statistics)
    if workload.classifies:
        picked = jnp.take_along_axis(result, y[..., None], -1)[..., 0]
        return (jax.nn.logsumexp(result.astype(jnp.float32), -1) - picked).mean(), statistics
    return jnp.square(result - y).mean(), statistics


def _update(workload: Workload, count: jax.Array, parameters: Tree, moments: Tree, gradients: Tree) -> Tree:
    each, rate = jax.tree.map, workload.learning_rate
    if workload.momentum:
        velocity = each(lambda m, g: workload.momentum * m + g, moments[0], gradients)
        return each(lambda p, m: p - rate * m, parameters, velocity), [velocity]
    first = each(lambda m, g: 0.9 * m + 0.1 * g, moments[0], gradients)
    second = each(lambda v, g: 0.999 * v + 0.001 * g * g, moments[1], gradients)

    def moved(p: jax.Array, m: jax.Array, v: jax.Array) -> jax.Array:
        direction = m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8)
        return (1 - rate * workload.weight_decay) * p - rate * direction

    return each(moved, parameters, first, second), [first, second]


def make_step(workload: Workload, contender: Contender, folder: Path) -> Callable[[], SupportsFloat]:
    """XLA starts a thread for each core that the process is bound to."""

    @functools.partial(jax.jit, donate_argnums=0)
    def train(state: Tree, x: jax.Array, y: jax.Array) -> tuple[Tree, jax.Array]:
        count, parameters, moments, running = state
        (loss, seen), gradients = jax.value_and_grad(_loss, 1, has_aux=True)(workload, parameters, x, y)
        running = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, running, seen)
        return (count + 1, *_update(workload, count + 1, parameters, moments, gradients), running), loss

    parameters, is_cnn = _parameters(workload), workload.name in ("cnn", "resnet")
    moments = [jax.tree.map(np.zeros_like, parameters)] * (1 if workload.momentum else 2)
    running = [norm[::-1] for _, norm in parameters[0]] if is_cnn else []
    state = jax.tree.map(
        lambda array: jax.device_put(array.copy()), (np.float32(0), parameters, moments, running)
    )
    x, y = jax.device_put((workload.x.transpose(0, 2, 3, 1) if is_cnn else workload.x, workload.y))

    def step() -> jax.Array:
        nonlocal state
        state, loss = train(state, x, y)
        return loss  # which is ready when the state is

    return step


def peak_gpu_bytes() -> int:
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"]
