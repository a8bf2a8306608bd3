"""The PyTorch back end, as the runtime sees it."""

import atexit
import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...distributed import shutdown
from ...distributed.launch import LAUNCH
from ...distributed.transfers import Regions
from ...distributed.world import join
from ...ir.types import INT64, TensorType, region_index
from ...options import DeviceChoice
from ...sharding.cluster import Cluster, load_cluster
from ...sharding.plan import ShardingPlan
from ...util import disk_cache
from ..base import Backend, Channels, Wait, backend_for
from .device import TorchDevice
from .executable import TorchExecutable
from .in_flight import as_bytes
from .process_groups import process_group
from .profiler import MESSAGE
from .program import TorchProgram, lower, with_inductor_kernels

_BYTE = np.dtype(np.uint8)

_CLUSTERS = {10: "b200-180gb", 9: "h100-80gb", 8: "a100-80gb", 0: "v100-32gb"}
"""The bundled cluster for the GPUs of each compute capability and above."""


class TorchBackend(Backend):
    is_host = False
    # A receive of NCCL's occupies the GPU until its message comes, and blocks whatever waits for the whole GPU.
    prefetches = False

    def __init__(self, choice: DeviceChoice) -> None:
        # Inductor's default is under /tmp, where another user could leave code for it to load.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(disk_cache.directory() / "inductor"))
        self.device = TorchDevice(choice)
        self.name = self.device.name
        if choice.is_gpu:
            major, _ = torch.cuda.get_device_capability()
            self.default_cluster = load_cluster(
                next(name for least, name in _CLUSTERS.items() if major >= least)
            )
            atexit.register(self._finish)
        else:
            self.default_cluster = with_inductor_kernels(Cluster())

    def _finish(self) -> None:
        """Fail the job for an index error in a step that nobody read. Python ignores an exit handler's errors."""
        try:
            self.device.synchronize()
        except IndexError as error:
            shutdown.fail(error)

    def memory_limit(self) -> int:
        return self.device.memory_limit

    def lower(self, plan: ShardingPlan, rank: int, first_rank: int = 0, spare_bytes: int = 0) -> TorchProgram:
        return lower(plan, rank, first_rank, spare_bytes, self.device.torch)

    def load(self, program: TorchProgram, channels: Channels | None = None) -> TorchExecutable:
        return TorchExecutable(program.outline, self.device, channels)

    def empty(self, type: TensorType) -> torch.Tensor:
        return self.device.empty(type)

    def from_host(self, array: np.ndarray) -> torch.Tensor:
        return self.device.from_host(array)

    def to_host(self, array: torch.Tensor, dtype: np.dtype) -> np.ndarray:
        return self.device.to_host(array, dtype)

    def gather(self, block: torch.Tensor, type: TensorType, regions: Regions) -> torch.Tensor:
        """On the device, so that the host needn't wait: a sum of bytes, of which all but one are zeros."""
        whole, own, ranks = self.empty(type).zero_(), regions[LAUNCH.rank], join().ranks
        if regions.index(own) == LAUNCH.rank:
            whole[region_index(own)] = block
        group = process_group(ranks, self.device.torch)
        with self.device.plain_errors():
            join().wait(ranks, lambda: group.allreduce(as_bytes(whole)).wait())
        return whole

    def connect(self, links: Sequence[tuple[int, int]]) -> None:
        """NCCL connects at a link's first message, and blocks until the peer comes. So each carries one now."""
        for sender, receiver in links:
            word = self.empty(TensorType((1,), INT64))
            link = self._link(sender, receiver)
            end = (link.send, word, 1, receiver) if sender == LAUNCH.rank else (link.recv, word, 0, sender)
            self._message(*end)()

    def send(self, array: torch.Tensor, peer: int) -> Wait:
        """A first step's messages go through the host.

        Loading and tuning a kernel waits for the whole GPU, and so would wait for an NCCL send, whose receiver
        may in turn be waiting for that kernel.
        """
        if self.device.is_first_step:
            return backend_for(DeviceChoice()).send(self.to_host(as_bytes(array), _BYTE), peer)
        return self._message(self._link(LAUNCH.rank, peer).send, array, 1, peer)

    def receive(self, array: torch.Tensor, peer: int) -> Wait:
        if not self.device.is_first_step:
            return self._message(self._link(peer, LAUNCH.rank).recv, array, 0, peer)
        arrived = backend_for(DeviceChoice()).receive(staged := np.empty(array.nbytes, _BYTE), peer)

        def wait() -> None:
            arrived()
            as_bytes(array).copy_(self.from_host(staged))

        return wait

    def _link(self, sender: int, receiver: int) -> Any:
        """A group for each direction, since NCCL runs a group's messages in turn, and two ranks may both send."""
        return process_group((sender, receiver), self.device.torch, "messages")

    def _message(self, start: Any, array: torch.Tensor, position: int, peer: int) -> Wait:
        watched = functools.partial(join().wait, (peer,))
        with self.device.plain_errors():
            work = watched(start, [as_bytes(array)], position, 0)

        def wait() -> None:
            with self.device.plain_errors(), torch.profiler.record_function(MESSAGE):
                watched(work.wait)

        return wait


def create(device: DeviceChoice) -> TorchBackend:
    return TorchBackend(device)
