"""Joining a job, and asking about it."""

import warnings
from collections.abc import Sequence

from .. import context
from ..engine.distributed import shutdown, world
from ..engine.distributed.launch import LAUNCH, Launch

__all__ = [
    "HCCL_WORLD_COMM_GROUP",
    "MCCL_WORLD_COMM_GROUP",
    "NCCL_WORLD_COMM_GROUP",
    "GlobalComm",
    "create_group",
    "destroy_group",
    "get_group_rank_from_world_rank",
    "get_group_size",
    "get_local_rank",
    "get_local_rank_size",
    "get_process_group_ranks",
    "get_rank",
    "get_world_rank_from_group_rank",
    "init",
    "release",
]

_BACKENDS = ("mpi", "mccl", "nccl", "hccl")


class GlobalComm:
    BACKEND = "mpi"
    WORLD_COMM_GROUP = "world_group"
    INITED = False


# MindSpore names the world after the backend.
HCCL_WORLD_COMM_GROUP, NCCL_WORLD_COMM_GROUP = "hccl_world_group", "nccl_world_group"
MCCL_WORLD_COMM_GROUP = "mccl_world_group"
_WORLD_NAMES = ("world_group", MCCL_WORLD_COMM_GROUP, HCCL_WORLD_COMM_GROUP, NCCL_WORLD_COMM_GROUP)

_groups: dict[str, tuple[int, ...]] = {}


def init(backend_name: str | None = None) -> None:
    """Join the other ranks, if there are any. In a plain process there is one rank, and MPI isn't loaded."""
    if not isinstance(backend_name, str | None):
        raise TypeError(f"For 'init', 'backend_name' should be a string, but got {backend_name!r}")
    if backend_name not in (None, *_BACKENDS):
        raise ValueError(f"For 'init', 'backend_name' should be one of {_BACKENDS}, but got {backend_name!r}")
    if backend_name not in (None, GlobalComm.BACKEND):
        warnings.warn(f"init('{backend_name}') is accepted, but autopar communicates by MPI", stacklevel=2)
    if _job().ranks > 1 and not context.get_context("precompile_only"):
        shutdown.install_exit_barrier()
        world.join()
    GlobalComm.INITED = True


def release() -> None:
    """Undo `init`. MPI itself stays loaded until the process exits."""
    GlobalComm.INITED = False


def get_rank(group: str = GlobalComm.WORLD_COMM_GROUP) -> int:
    """This process's rank within the group. With `precompile_only`, that of the rank that is compiled for."""
    return get_group_rank_from_world_rank(_job().rank, group)


def get_group_size(group: str = GlobalComm.WORLD_COMM_GROUP) -> int:
    """The number of ranks in the group. With `precompile_only`, the world is the job that is compiled for."""
    return len(_members(group, _job().ranks))


def get_local_rank(group: str = GlobalComm.WORLD_COMM_GROUP) -> int:
    """This process's rank among those on its host."""
    return _local(group).local_rank


def get_local_rank_size(group: str = GlobalComm.WORLD_COMM_GROUP) -> int:
    """The number of ranks on this host."""
    return _local(group).on_this_host


def _local(group: str) -> Launch:
    if not _is_world(group):
        raise ValueError(f"local ranks are known only for the world's group, not for {group!r}")
    return _job()


def get_process_group_ranks(group: str = GlobalComm.WORLD_COMM_GROUP) -> list[int]:
    return list(_members(group, _job().ranks))


def get_group_rank_from_world_rank(world_rank_id: int, group: str) -> int:
    members = _members(group, _job().ranks)
    if world_rank_id not in members:
        raise ValueError(f"rank {world_rank_id!r} is not in the group '{group}', of ranks {list(members)}")
    return members.index(world_rank_id)


def get_world_rank_from_group_rank(group: str, group_rank_id: int) -> int:
    members = _members(group, _job().ranks)
    if group_rank_id not in range(len(members)):
        raise ValueError(f"the group '{group}' has {len(members)} ranks, so it has no rank {group_rank_id!r}")
    return members[group_rank_id]


def create_group(group: str, rank_ids: Sequence[int]) -> None:
    """Name some ranks, in this order, for the `group` of the communication ops. Its members must all call it."""
    if not isinstance(group, str):
        raise TypeError(f"For 'create_group', 'group' should be a string, but got {group!r}")
    if not isinstance(rank_ids, list | tuple | range) or not all(type(rank) is int for rank in rank_ids):
        raise TypeError(f"For 'create_group', 'rank_ids' should be a list of ints, but got {rank_ids!r}")
    members, ranks = tuple(rank_ids), context._options().ranks
    if not members or len(set(members)) < len(members) or not set(members) <= set(range(ranks)):
        raise ValueError(
            f"For 'create_group', 'rank_ids' should be different ranks from 0 to {ranks - 1}, "
            f"but got {list(members)}"
        )
    if _is_world(group) or _groups.setdefault(group, members) != members:
        raise ValueError(
            f"For 'create_group', there is a group '{group}' already, of ranks {list(_members(group, ranks))}"
        )
    if ranks == LAUNCH.ranks and LAUNCH.rank in members:
        world.partners.update(set(members) - {LAUNCH.rank})


def destroy_group(group: str) -> None:
    """Free the name of a group that `create_group` made."""
    if group not in _groups:
        raise ValueError(f"For 'destroy_group', {group!r} is not a group that create_group made")
    del _groups[group]


def _is_world(group: str) -> bool:
    return group in (GlobalComm.WORLD_COMM_GROUP, *_WORLD_NAMES)


def _members(group: str, ranks: int) -> tuple[int, ...]:
    if not isinstance(group, str):
        raise TypeError(f"'group' should be a string, but got {group!r}")
    if _is_world(group):
        return tuple(range(ranks))
    if group not in _groups:
        raise ValueError(f"there is no group '{group}' on this rank: make it with create_group")
    return _groups[group]


def _job() -> Launch:
    if context.get_context("precompile_only"):
        return Launch(context._options().rank, context._options().ranks)
    world.require_one_job()
    return LAUNCH
