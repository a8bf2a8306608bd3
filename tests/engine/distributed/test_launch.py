import pytest

from autopar.engine.distributed.launch import Launch, read_launch
from tests.mpi import run_ranks

PMI = {"PMI_RANK": "6", "PMI_SIZE": "11"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "6", "OMPI_COMM_WORLD_SIZE": "11"}
SRUN = {"SLURM_STEP_NUM_TASKS": "11", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_LOCALID": "1"}
DAEMONS_STEP = {"SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_TASKS_PER_NODE": "1(x3)", "SLURM_LOCALID": "0"}


@pytest.mark.parametrize(
    ("environment", "on_this_host", "local_rank"),
    [
        (PMI | {"MPI_LOCALNRANKS": "4", "MPI_LOCALRANKID": "3"} | DAEMONS_STEP, 4, 3),
        (
            OPEN_MPI
            | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "3", "PMIX_RANK": "6"}
            | DAEMONS_STEP,
            4,
            3,
        ),
        (PMI | SRUN, 4, 1),
        ({"PMIX_RANK": "6"} | SRUN, 4, 1),
        (PMI | {"MPI_LOCALNRANKS": "4"}, 4, 2),
        (PMI, 11, 6),
        (OPEN_MPI, 11, 6),
    ],
)
def test_each_launchers_variables(environment, on_this_host, local_rank):
    assert read_launch(environment) == Launch(6, 11, on_this_host, local_rank)


def test_a_slurm_step_without_mpi_is_one_rank():
    assert read_launch(SRUN) == read_launch({}) == Launch(rank=0, ranks=1, on_this_host=1, local_rank=0)


def test_the_installed_launcher():
    script = "from autopar.engine.distributed.launch import LAUNCH; print('%d %d %d %d\\n' % LAUNCH, end='')"
    assert sorted(run_ranks(2, script).stdout.splitlines()) == ["0 2 2 0", "1 2 2 1"]
