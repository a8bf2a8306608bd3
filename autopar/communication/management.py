"""Joining a job, and asking about it."""

import warnings

from .. import context
from ..engine.runtime import endings, world
from ..engine.runtime.launch import LAUNCH, Launch

__all__ = ["GlobalComm", "get_group_size", "get_rank", "init", "release"]

_BACKENDS = ("mpi", "mccl", "nccl", "hccl")


class GlobalComm:
    BACKEND = "mpi"
    WORLD_COMM_GROUP = "world_group"
    INITED = False


def init(backend_name: str | None = None) -> None:
    """Join the other ranks, if there are any. In a plain process there is one rank, and MPI isn't loaded."""
    if not isinstance(backend_name, str | None):
        raise TypeError(f"For 'init', 'backend_name' should be a string, but got {backend_name!r}")
    if backend_name not in (None, *_BACKENDS):
        raise ValueError(f"For 'init', 'backend_name' should be one of {_BACKENDS}, but got {backend_name!r}")
    if backend_name not in (None, GlobalComm.BACKEND):
        warnings.warn(f"init('{backend_name}') is accepted, but autopar communicates by MPI", stacklevel=2)
    if LAUNCH.ranks > 1 and not context.get_context("precompile_only"):
        endings.leave_together()
        world.join()
    GlobalComm.INITED = True


def release() -> None:
    """Undo `init`. MPI itself stays loaded until the process exits."""
    GlobalComm.INITED = False


def get_rank(group: str = GlobalComm.WORLD_COMM_GROUP) -> int:
    """This process's rank. With `precompile_only`, that of the rank that is compiled for."""
    return _place_in(group).rank


def get_group_size(group: str = GlobalComm.WORLD_COMM_GROUP) -> int:
    """The number of ranks. With `precompile_only`, that of the job that is compiled for."""
    return _place_in(group).ranks


def _place_in(group: str) -> Launch:
    if group != GlobalComm.WORLD_COMM_GROUP:
        raise ValueError(f"there is no group {group!r}: the only one is GlobalComm.WORLD_COMM_GROUP")
    if context.get_context("precompile_only"):
        return Launch(*map(context.get_auto_parallel_context, ("global_rank", "device_num")))
    return LAUNCH
