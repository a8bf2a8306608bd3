"""The op table in one job on three ranks: sharded values and gradients against one rank's."""

import functools
import json
import tempfile
from pathlib import Path

import pytest

from tests.backends import ENVIRONMENTS, EXHAUSTIVE
from tests.mpi import run_ranks
from tests.ops.table import all_cases

RANKS = 3
STRIDES = {"cpu": 1, "torch": 1 if EXHAUSTIVE else 5}
"""On one rank, `tests/ops/test_table.py` runs every case on both back ends."""
SLOW_DEVICES_AND_FREE_LINKS = """
version = 1
device = { gflops = 1e-6, memory_gb_per_second = 1e-4 }
link = { latency_microseconds = 0, gb_per_second = 1e6 }
"""


@functools.cache
def reports(backend):
    with tempfile.TemporaryDirectory() as folder:
        cluster, job = Path(folder, "cluster.toml"), Path(__file__).with_name("jobs") / "op_table.py"
        cluster.write_text(SLOW_DEVICES_AND_FREE_LINKS)
        env = ENVIRONMENTS[backend]
        result = run_ranks(RANKS, job, cluster, folder, STRIDES[backend], check=False, timeout=600, env=env)
        if result.returncode:  # cached too, so that the job isn't run again for each case
            return [{name: {"error": result.stderr} for name in all_cases()}]
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize(
    ("backend", "name"),
    [(backend, name) for backend, stride in STRIDES.items() for name in list(all_cases())[::stride]],
)
def test_sharded_equals_unsharded(backend, name):
    for report in (by_name[name] for by_name in reports(backend)):
        assert "error" not in report, report["error"]
        assert report["cut"] or not report["nodes"], "none of the op's nodes was sharded"


@pytest.mark.parametrize("backend", STRIDES)
def test_most_of_the_work_was_shared(backend):
    cases = [report for report in reports(backend)[0].values() if "error" not in report]
    assert sum(case["cut"] for case in cases) > 0.8 * sum(case["nodes"] for case in cases)
    assert sum(case["cut"] > 0 for case in cases) > 0.95 * len(cases)
