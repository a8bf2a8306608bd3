"""What the launcher says of this process, without loading MPI."""

import os
import re
from dataclasses import dataclass

# For MPICH's launcher, Open MPI's and srun's two ways: this rank, the number of ranks, and those on this host.
_VARIABLES = [
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "SLURM_STEP_TASKS_PER_NODE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
    ("PMI_RANK", "PMI_SIZE", "PMI_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"),
]
RANK_VARIABLES = {names[0] for names in _VARIABLES}


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    ranks: int = 1
    on_this_host: int = 1


def _from_environment() -> Launch:
    for names in _VARIABLES:
        if all(name in os.environ for name in names):
            # Slurm lists every host's ranks, as in "4(x2),3", and the first has the most.
            return Launch(*(int(re.split(r"\D", os.environ[name])[0]) for name in names))
    return Launch()


LAUNCH = _from_environment()
