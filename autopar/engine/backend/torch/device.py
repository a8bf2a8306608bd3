"""A rank's device: which one it is, its memory, copies to and from it, and its errors."""

import contextlib
import functools
import importlib.util
import os
import re
import shutil
import socket
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from ...distributed.launch import LAUNCH
from ...distributed.resources import own_cores, own_memory
from ...distributed.world import ReportedElsewhere, has_joined, join
from ...ir.types import TensorType
from ...options import DeviceChoice
from ...util.formatting import size_text
from .dtypes import from_numpy, to_numpy, torch_dtype
from .index_errors import PendingFaults

_TRITON_CAPABILITY = 70
"""The least compute capability that Triton compiles for."""
_HEADROOM_SHARE = 0.08
"""Of a GPU's free memory, for the allocator's fragmentation and for the error of the prediction."""
_HEADROOM_BYTES = 1 << 30
"""For the buffers of NCCL and the workspaces of cuBLAS and cuDNN."""

_OUT_OF_MEMORY = """rank {rank} ran out of {kind} memory. Plans had a limit of {limit} by default, which is held \
against a prediction. Set a lower one, with set_auto_parallel_context(memory_limit=...) or parallel.memory_limit in a \
job config, and the plan will shard and recompute more. Or use more ranks, more micro-batches or a smaller batch."""

_SHARED = """{ranks} ranks share one GPU, which is slower than one rank alone on it. Start as many ranks on a host \
as it has GPUs."""


def why_no_gpu() -> str | None:
    """None if PyTorch can use a GPU."""
    if not torch.backends.cuda.is_built():
        return f"PyTorch {torch.__version__} was built without CUDA"
    with warnings.catch_warnings(record=True) as caught:  # such as of a driver that is too old
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return _why_no_kernels()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hint = "" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible!r}"
    return str(caught[0].message) if caught else f"PyTorch finds no GPU{hint}"


def _why_no_kernels() -> str | None:
    """None if this PyTorch has kernels for the GPU, and Triton has what it needs to compile more."""
    capability = int("".join(map(str, torch.cuda.get_device_capability(0))))
    built_for = [int(number) for number in re.findall(r"\d+", " ".join(torch.cuda.get_arch_list()))]
    if capability < max(_TRITON_CAPABILITY, min(built_for, default=0)):
        return f"the {torch.cuda.get_device_name(0)} is too old for PyTorch {torch.__version__}"
    needs = {
        "Triton": importlib.util.find_spec("triton"),
        "a C compiler": os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"),
        "Python's headers (python3-dev)": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    missing = [name for name, found in needs.items() if not found]
    return f"compiling for it needs {' and '.join(missing)}" if missing and compiles() else None


def compiles() -> bool:
    """Whether Inductor compiles the FX graphs. If not, they run op by op, which starts at once."""
    return os.environ.get("AUTOPAR_TORCH_COMPILE") != "0"


class TorchDevice:
    def __init__(self, choice: DeviceChoice) -> None:
        self.torch = _own_gpu(choice.gpu_index) if choice.is_gpu else torch.device("cpu")
        self.is_gpu, self._choice = choice.is_gpu, choice
        self.faults = PendingFaults()
        self.is_first_step = False
        """Whether the step that is running is its executable's first."""
        if not choice.is_gpu:
            torch.set_num_threads(own_cores())

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch) if self.is_gpu else "the CPU through PyTorch"

    @property
    def memory_limit(self) -> int:
        return _gpu_memory_limit(self.torch) if self.is_gpu else own_memory()

    def empty(self, type: TensorType) -> torch.Tensor:
        with self.plain_errors(), torch.inference_mode(False):
            return torch.empty(type.shape, dtype=torch_dtype(type.dtype), device=self.torch)

    def from_host(self, array: np.ndarray) -> torch.Tensor:
        if not self.is_gpu:
            return from_numpy(array)
        # A transfer from pinned memory doesn't wait for the queued steps. The caller may refill its array meanwhile.
        given = from_numpy(array)
        with self.plain_errors():
            return torch.empty_like(given, pin_memory=True).copy_(given).to(self.torch, non_blocking=True)

    def to_host(self, tensor: torch.Tensor, dtype: np.dtype) -> np.ndarray:
        self.synchronize()
        return to_numpy(tensor.cpu(), dtype)

    def synchronize(self) -> None:
        """Wait for the queued steps, and raise any index error of theirs."""
        if self.is_gpu:
            wait = torch.cuda.current_stream(self.torch).synchronize
            join().wait(join().ranks, wait) if has_joined() else wait()
            self.faults.raise_any()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """PyTorch's switches for compiling and running a step, whatever the script has set for its own tensors."""
        if self.is_gpu:
            torch.cuda.set_device(self.torch)
        _set_precision(self._choice)
        # Atomic additions, whose order varies, would let the replicas of a weight drift apart.
        mode, deterministic = torch.get_deterministic_debug_mode(), torch.utils.deterministic
        fills, deterministic.fill_uninitialized_memory = deterministic.fill_uninitialized_memory, False
        torch.set_deterministic_debug_mode("warn")
        try:
            with (
                self.plain_errors(),
                torch.autocast(self.torch.type, enabled=False),
                torch.inference_mode(False),
            ):
                yield
        finally:
            torch.set_deterministic_debug_mode(mode)
            deterministic.fill_uninitialized_memory = fills

    @contextlib.contextmanager
    def plain_errors(self) -> Iterator[None]:
        """Says what to do when memory runs out, and leaves a rank that has died to be named by the launcher."""
        try:
            yield
        except RuntimeError as error:
            # The CPU's allocator, NCCL's and Gloo raise no classes of their own.
            if re.search("out of memory|DefaultCPUAllocator", str(error)):
                kind, limit = "GPU" if self.is_gpu else "host", size_text(self.memory_limit)
                raise MemoryError(_OUT_OF_MEMORY.format(rank=LAUNCH.rank, kind=kind, limit=limit)) from error
            if isinstance(error, torch.distributed.DistError) or "gloo/transport" in str(error):
                raise ReportedElsewhere(f"the connection to another rank failed: {error}") from error
            raise


def _set_precision(choice: DeviceChoice) -> None:
    """Sets both generations of PyTorch's switches, since it reads either and refuses them if they disagree."""
    backends, convolutions = torch.backends, "tf32" if choice.tf32_convolutions else "ieee"
    torch.set_float32_matmul_precision("high" if choice.tf32_matmuls else "highest")
    backends.cudnn.allow_tf32 = choice.tf32_convolutions
    backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = convolutions
    backends.mkldnn.conv.fp32_precision = "ieee"
    backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False


@functools.cache
def _own_gpu(index: int | None) -> torch.device:
    """Unless the script names one, the visible GPUs go to the host's ranks in turn."""
    count = torch.cuda.device_count()
    if index is not None and index not in range(count):
        raise ValueError(
            f"device_id is {index}, but it should be from 0 to {count - 1}, to name a visible GPU"
        )
    gpu = torch.device("cuda", LAUNCH.local_rank % count if index is None else index)
    torch.cuda.set_device(gpu)
    if len(sharers := _sharers(gpu)) > 1:
        # NCCL refuses two ranks of a host on one GPU. Ranks that claim hosts of their own use its sockets.
        os.environ.setdefault("NCCL_HOSTID", f"{socket.gethostname()}-{LAUNCH.rank}")
        if sharers[0] == LAUNCH.rank:
            warnings.warn(_SHARED.format(ranks=len(sharers)), stacklevel=1)
    return gpu


@functools.cache
def _sharers(gpu: torch.device) -> list[int]:
    """The ranks on this GPU. They must ask each other, since a launcher may show each rank only its own."""
    identity = str(torch.cuda.get_device_properties(gpu).uuid)
    everyones = join().all_gather_object("chose a GPU", identity) if LAUNCH.ranks > 1 else [identity]
    return [rank for rank, other in enumerate(everyones) if other == identity]


@functools.cache
def _gpu_memory_limit(gpu: torch.device) -> int:
    free = torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu)
    share = free // len(_sharers(gpu))
    return max(share // 2, int(share * (1 - _HEADROOM_SHARE)) - _HEADROOM_BYTES)
