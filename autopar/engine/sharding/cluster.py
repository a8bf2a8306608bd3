"""The cluster that a plan is made for, and the cluster file that describes it."""

import re
import warnings
from os import PathLike, fspath
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from ..util.toml import SettingsError, convert, find_config, read_toml

VERSION = 3
"""Each version added keys whose defaults give the one before.

Version 2 added the GPU kernel model. Version 3 added overlap, the host's dispatch, headroom and peak rates.
"""

# The upper bounds keep out infinity, which TOML allows.
Rate = Annotated[float, msgspec.Meta(ge=1e-6, le=1e12)]
Delay = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
HiddenShare = Annotated[float, msgspec.Meta(ge=0, lt=1)]
"""Below 1, since the first bucket or the last has nothing to hide behind, and needless collectives must lose."""

_UNITS = {"": 1} | {
    prefix + mark: base**power
    for power, prefix in enumerate("kmgt", 1)
    for mark, base in (("", 1000), ("i", 1024))
}


def parse_bytes(size: int | str) -> int:
    """A number of bytes, from itself or from text such as "80GiB" or "1.5 GB"."""
    found = re.fullmatch(r"\s*(\d{1,19}(?:\.\d+)?)\s*(?:([kmgt]i?)?b)?\s*", str(size).lower())
    if not found or (count := int(float(found[1]) * _UNITS[found[2] or ""])) < 1:
        raise ValueError(f'expected a positive number of bytes, or text such as "80GiB", but got {size!r}')
    return count


class NumPy(msgspec.Struct, frozen=True):
    """The time of an op that the CPU back end runs in NumPy, for lack of a generated kernel."""

    call_microseconds: Delay
    element_nanoseconds: Delay
    """The time for each element of its operands and results."""


class MatmulRates(msgspec.Struct, frozen=True):
    """GFLOP/s in large matmuls of dtypes other than float32. None stands for `gflops`, halved for float64."""

    bfloat16: Rate | None = None
    float16: Rate | None = None
    float64: Rate | None = None
    tfloat32: Rate | None = None
    """For float32, in a job that allows TF32."""


class PeakRates(MatmulRates, frozen=True):
    """The data sheet's GFLOP/s in dense matmuls. They give the MFU, and predict nothing."""

    float32: Rate | None = None


class Device(msgspec.Struct, frozen=True):
    """The processor and the memory of one rank."""

    gflops: Rate = 145.0
    """The rate of large float32 matmuls."""
    memory_gb_per_second: Rate = 13.0
    memory: int | str | None = None
    """Bytes, or text such as "80GiB". None stands for what a rank has on this machine."""
    vector_gflops: Rate | None = None
    """The rate of elementwise arithmetic on operands in the cache. None stands for 30% of `gflops`."""
    numpy: NumPy | None = None
    """The cost of NumPy ops. None stands for a device that has a kernel for every op."""
    kernels: Literal["cpu", "gpu"] = "cpu"
    """The kernel model that predicts time and memory."""
    matmul_gflops: MatmulRates | None = None
    launch_microseconds: Delay | None = None
    """The fixed time of each kernel. None stands for 0."""
    dispatch_microseconds: Delay = 0.0
    """The host's time to queue a kernel. The device waits if its kernels are shorter than this on average."""
    exposed_traffic: Share = 0.0
    """The share of a matmul's memory traffic that its arithmetic doesn't hide. It makes narrow matmuls slower."""
    reserved_memory: int | str | None = None
    """The part of `memory` that plans leave to the driver, the libraries and the allocator's fragmentation."""
    activation_overhead: Annotated[float, msgspec.Meta(ge=0, le=100)] = 0.0
    """The memory that activations take beyond their predicted bytes, as a share of those."""
    name: Annotated[str, msgspec.Meta(max_length=100)] | None = None
    peak_gflops: PeakRates | None = None

    def __post_init__(self) -> None:
        for key in ("memory", "reserved_memory"):
            try:
                _ = getattr(self, key) is None or parse_bytes(getattr(self, key))
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None
        if self.reserved_memory and (self.memory_bytes or 0) < 1:
            raise ValueError("reserved_memory is a part of 'memory', so set that too, and to more")

    @property
    def memory_bytes(self) -> int | None:
        """The memory that a plan may use."""
        reserved = parse_bytes(self.reserved_memory) if self.reserved_memory else 0
        return None if self.memory is None else parse_bytes(self.memory) - reserved

    @property
    def elementwise_gflops(self) -> float:
        return self.vector_gflops or 0.3 * self.gflops

    def with_tf32(self) -> "Device":
        """The device as a job sees it that allows TF32 in float32 matmuls."""
        if not (rate := self.matmul_gflops and self.matmul_gflops.tfloat32):
            return self
        peak = self.peak_gflops and replace(self.peak_gflops, float32=self.peak_gflops.tfloat32)
        return replace(self, gflops=rate, vector_gflops=self.elementwise_gflops, peak_gflops=peak)


class Link(msgspec.Struct, frozen=True):
    """The interconnect between ranks."""

    latency_microseconds: Delay = 8.0
    """The time of a collective that carries next to nothing."""
    gb_per_second: Rate = 3.0
    """How fast each rank sends, while all do."""
    hop_microseconds: Delay = 0.0
    """The latency that each step of a ring adds, which tells in large groups unless tensors share buckets."""


class Overlap(msgspec.Struct, frozen=True):
    """The most of each collective's time that hides behind compute, if it is of a weight or a weight's gradient."""

    all_gather: HiddenShare = 0.0
    reduce_scatter: HiddenShare = 0.0
    all_reduce: HiddenShare = 0.0
    outside_loop: bool = False
    """Whether those before and after a loop of micro-batches hide too, behind its first and last one."""


class Cluster(msgspec.Struct, frozen=True):
    """Devices and their links. The defaults describe ranks on one host that have a CPU core each."""

    device: Device = Device()
    link: Link = Link()
    """The link within a host."""
    network: Link | None = None
    """The link between hosts. None stands for the same as `link`."""
    devices_per_host: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] | None = None
    """The number of neighbouring ranks that share a host. None puts all devices on one."""
    overlap: Overlap = Overlap()
    packs_shards: bool = True
    """Whether collectives copy shards that aren't contiguous. A framework may keep the sharded dimension first."""
    version: int = VERSION

    def __post_init__(self) -> None:
        if self.network and not self.devices_per_host:
            raise ValueError("[network] joins hosts, so set 'devices_per_host' too, above the first table")


MODEL_OF_KEY = {"numpy": "cpu"} | dict.fromkeys(
    ("matmul_gflops", "launch_microseconds", "dispatch_microseconds", "exposed_traffic"), "gpu"
)
"""The keys of `[device]` that only one kernel model reads."""


def load_cluster(path: str | PathLike[str]) -> Cluster:
    """The cluster of a file, or of a bundled file's name."""
    table = read_toml(find_config(fspath(path), "clusters"))
    if "version" not in table:
        raise SettingsError(f"{path}: missing key 'version'; begin a cluster file with `version = {VERSION}`")
    if type(table["version"]) is int and not 1 <= table["version"] <= VERSION:
        raise SettingsError(
            f"{path}: version is {table['version']!r}, but this release of autopar reads versions 1 to {VERSION}"
        )
    cluster = convert(table, Cluster, str(path))
    for key in ("latency_microseconds", "gb_per_second") if cluster.network else ():
        if key not in table["network"]:
            taken = getattr(cluster.network, key)
            warnings.warn(
                f"{path}: [network] lacks '{key}', so it is {taken:g}, as on a CPU host", stacklevel=1
            )
    for key, kernels in MODEL_OF_KEY.items():
        if key in table.get("device", ()) and cluster.device.kernels != kernels:
            raise SettingsError(
                f'{path}: device.{key} needs device.kernels = "{kernels}"; set that, or remove it'
            )
    return replace(cluster, version=VERSION)
