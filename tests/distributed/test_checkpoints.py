import re
from pathlib import Path

import pytest

from tests.mpi import run_ranks

JOB = Path(__file__).with_name("jobs") / "checkpoints.py"
RANK_COUNTS = (2, 3, None)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Each job also loads what those before it saved."""
    folder = tmp_path_factory.mktemp("checkpoints")
    return {ranks: run_ranks(ranks, JOB, folder, check=False) for ranks in RANK_COUNTS}


@pytest.mark.parametrize("ranks", RANK_COUNTS)
@pytest.mark.parametrize("check", re.findall(r"^def (check_\w+)", JOB.read_text(), re.MULTILINE))
def test_check_passes_on_every_rank(outcomes, ranks, check):
    assert outcomes[ranks].stdout.splitlines().count(f"passed {check}") == (ranks or 1), outcomes[
        ranks
    ].stderr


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
