"""Runs each script of `jobs/` once for each rank count, and reports every check in it as a test."""

import functools
import re
import tempfile
from pathlib import Path

import pytest

from tests.backends import ENVIRONMENTS, EXHAUSTIVE
from tests.mpi import run_ranks

JOBS = Path(__file__).with_name("jobs")
RANK_COUNTS = {
    "training": (2, 3, 4) if EXHAUSTIVE else (3, 4),
    "layouts": (2, 3, 4) if EXHAUSTIVE else (3, 4),
    "parameters": (3,),
    "own_rows": (3,),
    "same_as_one_rank": (3,),
    "collectives": (3,),
    "replicas": (3,),
    "script_api": (3,),
    "half_precision": (2,),
    "steering": (4,),
    "pipelines": (2, 3),
    "pipeline_uses": (4,),
    "schedules": (4,),
    "communication": (3,),
    "reshape_matmul": (8,),
    "ring": (4,),
    "experts": (4,),
    "pinned": (4,),
}


SLOW_IN_PYTORCH = {
    "experts",
    "schedules",
    "parameters",
    "own_rows",
    "pinned",
    "pipeline_uses",
    "ring",
    "same_as_one_rank",
    "script_api",
    "steering",
}
# Each rank takes seconds to import PyTorch, so that back end runs a job on one count of ranks.
RUNS = [
    (job, ranks, backend)
    for job, counts in RANK_COUNTS.items()
    for ranks, backend in [*((count, "cpu") for count in counts), (3 if 3 in counts else counts[0], "torch")]
    if backend == "cpu" or (ranks <= 4 and (EXHAUSTIVE or job not in SLOW_IN_PYTORCH))
]


@functools.cache
def outcome(job, ranks, backend):
    with tempfile.TemporaryDirectory() as folder:
        # With this threshold malloc keeps no large block that is freed, so resident memory is live memory.
        env = ENVIRONMENTS[backend] | {"MALLOC_MMAP_THRESHOLD_": str(2**20)}
        return run_ranks(ranks, JOBS / f"{job}.py", folder, check=False, timeout=400, env=env)


@pytest.mark.parametrize(
    ("job", "ranks", "kind", "check"),
    [
        (job, ranks, kind, check)
        for job, ranks, kind in RUNS
        for check in re.findall(
            r"^(?:def| +) ?(check_\w+)[(,]", (JOBS / f"{job}.py").read_text(), re.MULTILINE
        )
    ],
)
def test_check_passes_on_every_rank(job, ranks, kind, check):
    result = outcome(job, ranks, kind)
    assert result.stdout.splitlines().count(f"passed {check}") == ranks, result.stderr


@pytest.mark.parametrize(("job", "ranks", "kind"), RUNS)
def test_job_ends_well(job, ranks, kind):
    result = outcome(job, ranks, kind)
    assert (result.returncode, result.stderr) == (0, "")
