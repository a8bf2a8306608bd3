"""The machines that a plan is made for."""

from os import PathLike
from typing import Annotated

import msgspec

from ..settings import SettingsError, convert, read_toml

VERSION = 1

# The upper bounds keep out infinity, which TOML allows.
Rate = Annotated[float, msgspec.Meta(ge=1e-6, le=1e12)]
Delay = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class Device(msgspec.Struct, frozen=True):
    """What one rank computes on."""

    gflops: Rate = 85.0
    """Its rate in large matrix products."""
    memory_gb_per_second: Rate = 15.0


class Link(msgspec.Struct, frozen=True):
    """What joins the ranks."""

    latency_microseconds: Delay = 20.0
    """The time of a collective that carries next to nothing."""
    gb_per_second: Rate = 4.0
    """How fast each rank sends, while all do."""


class Cluster(msgspec.Struct, frozen=True):
    """The defaults describe ranks on one host that have a CPU core each."""

    device: Device = Device()
    link: Link = Link()
    version: int = VERSION


def load_cluster(path: str | PathLike[str]) -> Cluster:
    table = read_toml(path)
    if "version" not in table:
        raise SettingsError(f"{path}: missing key 'version'; begin a cluster file with `version = {VERSION}`")
    if table["version"] != VERSION:
        raise SettingsError(
            f"{path}: version is {table['version']!r}, but this release of autopar reads version {VERSION}"
        )
    return convert(table, Cluster, str(path))
