"""The machines that a plan is made for."""

import re
import warnings
from os import PathLike, fspath
from typing import Annotated

import msgspec

from ..util.toml import SettingsError, convert, find_config, read_toml

VERSION = 1

# The upper bounds keep out infinity, which TOML allows.
Rate = Annotated[float, msgspec.Meta(ge=1e-6, le=1e12)]
Delay = Annotated[float, msgspec.Meta(ge=0, le=1e12)]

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
    """The time of an op that has no generated kernel."""

    call_microseconds: Delay
    element_nanoseconds: Delay
    """For each element of its operands and results."""


class Device(msgspec.Struct, frozen=True):
    """What one rank computes on."""

    gflops: Rate = 145.0
    """Its rate in large matrix products."""
    memory_gb_per_second: Rate = 13.0
    memory: int | str | None = None
    """Bytes, or text such as "80GiB". None stands for what a rank has on this machine."""
    vector_gflops: Rate | None = None
    """Its rate in elementwise arithmetic on operands in the cache. None stands for 30% of `gflops`."""
    numpy: NumPy | None = None
    """None stands for a device that has a kernel for every op."""

    def __post_init__(self) -> None:
        try:
            _ = self.memory_bytes
        except ValueError as error:
            raise ValueError(f"memory: {error}") from None

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else parse_bytes(self.memory)


class Link(msgspec.Struct, frozen=True):
    """What joins the ranks."""

    latency_microseconds: Delay = 8.0
    """The time of a collective that carries next to nothing."""
    gb_per_second: Rate = 3.0
    """How fast each rank sends, while all do."""


class Cluster(msgspec.Struct, frozen=True):
    """The defaults describe ranks on one host that have a CPU core each."""

    device: Device = Device()
    link: Link = Link()
    """Within a host."""
    network: Link | None = None
    """Between hosts. None stands for the same as `link`."""
    devices_per_host: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] | None = None
    """None puts them all on one."""
    version: int = VERSION

    def __post_init__(self) -> None:
        if self.network and not self.devices_per_host:
            raise ValueError("[network] joins hosts, so set 'devices_per_host' too, above the first table")


def load_cluster(path: str | PathLike[str]) -> Cluster:
    """From a file, or from a bundled one's name."""
    table = read_toml(find_config(fspath(path), "clusters"))
    if "version" not in table:
        raise SettingsError(f"{path}: missing key 'version'; begin a cluster file with `version = {VERSION}`")
    if type(table["version"]) is int and table["version"] != VERSION:
        raise SettingsError(
            f"{path}: version is {table['version']!r}, but this release of autopar reads version {VERSION}"
        )
    cluster = convert(table, Cluster, str(path))
    for key in Link.__struct_fields__ if cluster.network else ():
        if key not in table["network"]:
            taken = getattr(cluster.network, key)
            warnings.warn(
                f"{path}: [network] lacks '{key}', so it is {taken:g}, as on a CPU host", stacklevel=1
            )
    return cluster
