import re
from pathlib import Path

import pytest

from tests.mpi import run_ranks

JOB = Path(__file__).with_name("jobs") / "checkpoints.py"
ALL = re.findall(r"^def (check_\w+)", JOB.read_text(), re.MULTILINE)
CHECKS = {2: ALL, 3: ALL[:3], None: ALL[:3]}
"""By the number of ranks. The first three checks save, and load what the jobs before have saved."""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return {ranks: run_ranks(ranks, JOB, folder, *checks, check=False) for ranks, checks in CHECKS.items()}


@pytest.mark.parametrize(("ranks", "check"), [(ranks, check) for ranks in CHECKS for check in CHECKS[ranks]])
def test_check_passes_on_every_rank(outcomes, ranks, check):
    result = outcomes[ranks]
    assert result.stdout.splitlines().count(f"passed {check}") == (ranks or 1), result.stderr


def test_saving_on_one_rank_alone_is_an_error_and_no_hang(tmp_path):
    script = """
        import sys, autopar
        from autopar.communication import get_rank, init
        init()
        autopar.set_auto_parallel_context(parallel_mode="auto_parallel")
        if get_rank() == 0:
            autopar.save_checkpoint(autopar.nn.Dense(2, 2), sys.argv[1])
    """
    result = run_ranks(2, script, tmp_path / "net", check=False)
    assert result.returncode and not list(tmp_path.iterdir())
    assert "rank 0 began to save a checkpoint" in result.stderr and "rank 1 finished" in result.stderr
