"""This process's rank and the job's size, read from the launcher's environment variables without loading MPI.

This module imports nothing of autopar, so that `cli/launch/rank_entry.py` can load it before NumPy.
"""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple


class Launcher(NamedTuple):
    """The environment variable in which a launcher gives each field of `Launch`."""

    rank: str
    ranks: str
    on_this_host: str
    local_rank: str


MPICH = Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "MPI_LOCALRANKID")
OPEN_MPI = Launcher(
    "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"
)
# The first match counts: inside a Slurm job, mpiexec's ranks also inherit the variables of its daemon's step.
_LAUNCHERS = (
    MPICH,
    OPEN_MPI,
    Launcher("PMI_RANK", "PMI_SIZE", "SLURM_STEP_TASKS_PER_NODE", "SLURM_LOCALID"),  # srun --mpi=pmi2
    Launcher("PMIX_RANK", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", "SLURM_LOCALID"),  # --mpi=pmix
    # A launcher that says nothing of hosts is assumed to use one.
    *(Launcher(each.rank, each.ranks, each.ranks, each.rank) for each in (MPICH, OPEN_MPI)),
)
RANK_VARIABLES = {launcher.rank for launcher in _LAUNCHERS}


class Launch(NamedTuple):
    rank: int = 0
    ranks: int = 1
    on_this_host: int = 1
    """The number of ranks on this host. Under srun, the largest number on any host."""
    local_rank: int = 0
    """This rank's index among those on its host."""


def find_launcher(environment: Mapping[str, str]) -> Launcher | None:
    for launcher in _LAUNCHERS:
        if {launcher.rank, launcher.ranks, launcher.on_this_host} <= environment.keys():
            return launcher
    return None


def read_launch(environment: Mapping[str, str]) -> Launch:
    if (launcher := find_launcher(environment)) is None:
        return Launch()
    rank, ranks = int(environment[launcher.rank]), int(environment[launcher.ranks])
    # Slurm lists every host's ranks, as in "4(x2),3", and the first has the most.
    on_this_host = int(re.split(r"\D", environment[launcher.on_this_host])[0])
    # By default, launchers fill one host before the next.
    local_rank = int(environment.get(launcher.local_rank, rank % on_this_host))
    return Launch(rank, ranks, on_this_host, local_rank)


def why_not_one_job(environment: Mapping[str, str]) -> str | None:
    """The refusal for one of several processes whose launcher gives them no way to find each other."""
    if find_launcher(environment):
        return None
    if "PMI_PORT" in environment:
        launcher, remedy = "mpiexec -pmi-port", "Leave out -pmi-port, or under Slurm use srun --mpi=pmi2"
    elif int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in environment:
        launcher, remedy = "srun without MPI", "Use srun --mpi=pmi2, or `autopar run` in place of srun"
    elif "TORCHELASTIC_RUN_ID" in environment and int(environment.get("WORLD_SIZE", 1)) > 1:
        launcher, remedy = "torchrun", "Use `autopar run -n RANKS`"
    elif "MS_ROLE" in environment and int(environment.get("MS_WORKER_NUM", 1)) > 1:
        launcher, remedy = "msrun", "Use `autopar run -n RANKS`"
    else:
        return None
    return f"each process that {launcher} starts would be a job of its own, as rank 0 of 1. {remedy}."


LAUNCHER = find_launcher(os.environ)
LAUNCH = read_launch(os.environ)
