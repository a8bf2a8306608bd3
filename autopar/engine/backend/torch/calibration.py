"""Calibration: microbenchmarks, run by all ranks at once, that measure the rates of the GPU kernel model.

They call the libraries that a compiled step calls, and compile nothing. On CPU tensors they run at small sizes.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import structs

from ...distributed.launch import LAUNCH
from ...distributed.world import join
from ...ir.primitives.attention import Attention, AttentionGrad
from ...ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, TensorType
from ...options import DeviceChoice
from ...planner.cost.roofline import count_arithmetic
from ...sharding.cluster import Cluster, Device, MatmulRates
from ..base import backend_for
from ..probing import (
    NEVER,
    Calibration,
    Call,
    all_reduce_max,
    beyond,
    probed_groups,
    rounded,
    timed,
    with_links,
)
from .collectives import c10d
from .device import TorchDevice
from .process_groups import group_name, process_group


class Sizes(NamedTuple):
    side: int
    """Of a large matmul, and the length of attention."""
    streamed: int
    """The floats of each array of the bandwidth probe, and of a large collective."""
    repeats: int
    """Of each long probe, since a GPU's clock falls under a lasting load."""
    tiny_calls: int


ON_GPU, ON_CPU = Sizes(8192, 64 << 20, 8, 200), Sizes(64, 1 << 18, 1, 4)

_DTYPES = {
    "bfloat16": BFLOAT16,
    "float16": FLOAT16,
    "float32": FLOAT32,
    "tfloat32": FLOAT32,
    "float64": FLOAT64,
}
_SINCE_AMPERE = ("bfloat16", "tfloat32")
_NARROWING = 8
"""A narrow matmul has this many times the rows of a large one, and its width over this."""
_HEADS, _HEAD_WIDTH = 16, 128
_ATTENTION_TENSORS = 12
"""The operands and results of attention and of its gradient that are as large as the queries."""


class Probes(Calibration):
    def __init__(self, choice: DeviceChoice) -> None:
        self._choice, self._device = choice, TorchDevice(choice)
        self._with_tf32 = TorchDevice(choice._replace(tf32_matmuls=True))
        self._sizes = side, streamed, *_ = ON_GPU if choice.is_gpu else ON_CPU
        is_old = choice.is_gpu and torch.cuda.get_device_capability() < (8, 0)
        self._long = {
            name: self._matmul(side, side, dtype)
            for name, dtype in _DTYPES.items()
            if not (is_old and name in _SINCE_AMPERE)
        }
        self._long["narrow"] = self._matmul(side * _NARROWING, side // _NARROWING, FLOAT16)
        x, y, out = (self._filled(FLOAT32, streamed) for _ in range(3))
        self._long["stream"] = functools.partial(torch.add, x, y, out=out)
        self._long["attention"] = self._attention()
        self._tiny = self._matmul(16, 16, FLOAT32)
        self._links = [self._collectives(ranks, x) for ranks in probed_groups()]
        self.round()

    def round(self) -> list[float]:
        (*_, repeats, calls), finish, seconds = self._sizes, self._device.synchronize, []
        for name, call in self._long.items():
            with (self._with_tf32 if name == "tfloat32" else self._device).running():
                seconds.append(timed([*[call] * repeats, finish]) / repeats)
        with self._device.running():
            tiny = [self._tiny] * calls
            seconds.append(timed(tiny) / calls)
            # Queued behind a long kernel, the tiny ones follow each other as fast as the device can start them.
            self._long["float32"]()
            seconds.append(self._device_seconds(tiny) / calls)
            for small, large in self._links:
                latency = timed([*[small] * calls, finish]) / calls if large else NEVER
                seconds += [timed([*large, finish]), -all_reduce_max([-latency])[0]]
        return all_reduce_max(seconds)

    def cluster(self, rounds: Sequence[Sequence[float]], per_host: int) -> Cluster:
        names, medians = [*self._long, "dispatch", "launch"], np.median(rounds, axis=0).tolist()
        device = device_of(dict(zip(names, medians, strict=False)), self._sizes)
        if self._choice.is_gpu:
            total = torch.cuda.mem_get_info(self._device.torch)[1]
            memory, reserved = (f"{each >> 20}MiB" for each in (total, total - self._device.memory_limit))
            device = structs.replace(device, name=self._device.name, memory=memory, reserved_memory=reserved)
        cluster = with_links(device, medians[len(names) :], self._sizes.streamed, LAUNCH.ranks, per_host)
        return structs.replace(cluster, overlap=backend_for(self._choice).default_cluster.overlap)

    def _filled(self, dtype: np.dtype, *shape: int) -> torch.Tensor:
        """Random numbers, since zeros draw less power, and so multiply faster."""
        return self._device.empty(TensorType(shape, dtype)).normal_()

    def _matmul(self, rows: int, width: int, dtype: np.dtype) -> Call:
        x, weight, out = (self._filled(dtype, count, width) for count in (rows, width, rows))
        return functools.partial(torch.mm, x, weight.T, out=out)

    def _attention(self) -> Call:
        type = _attention_type(self._sizes)
        q, k, v, d_out = (self._filled(type.dtype, *type.shape) for _ in range(4))
        operands = [each.requires_grad_() for each in (q, k, v)]
        attend = torch.nn.functional.scaled_dot_product_attention
        return lambda: torch.autograd.grad(attend(*operands), operands, d_out)

    def _collectives(self, ranks: tuple[int, ...], floats: torch.Tensor) -> tuple[Call, list[Call]]:
        """An all-reduce of one number, and three large collectives."""
        if (count := len(ranks)) == 1:
            return lambda: None, []
        process_group(ranks, self._device.torch)
        whole = floats[: len(floats) // count * count]

        def bound(start: Any, *arguments: Any) -> Call:
            return functools.partial(
                join().wait, ranks, lambda: c10d.wait_tensor(start(*arguments, group_name(ranks)))
            )

        return bound(c10d.all_reduce, whole[:1], "sum"), [
            bound(c10d.all_reduce, whole, "sum"),
            bound(c10d.reduce_scatter_tensor, whole, "sum", count),
            bound(c10d.all_gather_into_tensor, whole[: len(whole) // count], count),
        ]

    def _device_seconds(self, calls: Sequence[Call]) -> float:
        """The time of the calls' kernels, without what was queued before."""
        if not self._choice.is_gpu:
            return timed(calls)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for call in (start.record, *calls, end.record, self._device.synchronize):
            call()
        return 1e-3 * start.elapsed_time(end)


def device_of(seconds: Mapping[str, float], sizes: Sizes) -> Device:
    """The device on which the kernel model gives the probes these times."""
    side, narrow = sizes.side, sizes.side // _NARROWING
    own = {name: beyond(each, seconds["launch"]) for name, each in seconds.items()}
    byte = own["stream"] / (3 * sizes.streamed * FLOAT32.itemsize)
    # Each matmul takes its arithmetic and a share of its traffic. The narrow one has less of the first.
    traffic, narrow_traffic = (
        FLOAT16.itemsize * byte * each for each in (3 * side**2, 2 * side**2 + narrow**2)
    )
    exposed = (own["narrow"] - own["float16"] / _NARROWING) / (narrow_traffic - traffic / _NARROWING)
    exposed = round(min(max(exposed, 0), 1), 2)
    rates = {
        name: 2 * side**3 / beyond(own[name], exposed * 3 * side**2 * dtype.itemsize * byte)
        for name, dtype in _DTYPES.items()
        if name in own
    }
    # Pointwise kernels wait for memory, so the vector rate matters in attention's softmax, and is measured there.
    attention, operands = Attention(1.0), (_attention_type(sizes),) * 3
    out, lse = attention.infer(*operands)
    matmul_flops, vector_flops = np.add(
        count_arithmetic(attention, operands),
        count_arithmetic(AttentionGrad(attention, (0, 1, 2)), (*operands, out, lse, out)),
    )
    attention_traffic = exposed * _ATTENTION_TENSORS * out.nbytes * byte
    softmax = beyond(own["attention"], matmul_flops / rates["float16"] + attention_traffic)
    gflops = {name: rounded(rate / 1e9) for name, rate in rates.items()}
    return Device(
        kernels="gpu",
        gflops=gflops.pop("float32"),
        matmul_gflops=MatmulRates(**gflops),
        vector_gflops=rounded(vector_flops / softmax / 1e9),
        memory_gb_per_second=rounded(1e-9 / byte),
        exposed_traffic=exposed,
        launch_microseconds=rounded(1e6 * seconds["launch"]),
        dispatch_microseconds=rounded(1e6 * seconds["dispatch"]),
    )


def _attention_type(sizes: Sizes) -> TensorType:
    return TensorType((1, _HEADS, sizes.side, _HEAD_WIDTH), FLOAT16)


def create(choice: DeviceChoice) -> Probes:
    return Probes(choice)
