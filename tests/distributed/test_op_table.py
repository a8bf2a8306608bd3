"""The whole op table in one job on three ranks: sharded values and gradients against one rank's."""

import json
from pathlib import Path

import pytest

from tests.backends import BACKENDS, ENVIRONMENTS
from tests.mpi import run_ranks
from tests.ops.table import all_cases

RANKS = 3
SLOW_DEVICES_AND_FREE_LINKS = """
version = 1
device = { gflops = 1e-6, memory_gb_per_second = 1e-4 }
link = { latency_microseconds = 0, gb_per_second = 1e6 }
"""


@pytest.fixture(scope="module", params=BACKENDS)
def reports(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("op_table")
    cluster = folder / "cluster.toml"
    cluster.write_text(SLOW_DEVICES_AND_FREE_LINKS)
    run_ranks(
        RANKS,
        Path(__file__).with_name("jobs") / "op_table.py",
        cluster,
        folder,
        timeout=600,
        env=ENVIRONMENTS[request.param],
    )
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("name", all_cases())
def test_sharded_equals_unsharded(reports, name):
    for report in (by_name[name] for by_name in reports):
        assert "error" not in report, report["error"]
        assert report["cut"] or not report["nodes"], "none of the op's nodes was sharded"


def test_most_of_the_work_was_shared(reports):
    cases = [report for report in reports[0].values() if "error" not in report]
    assert sum(case["cut"] for case in cases) > 0.8 * sum(case["nodes"] for case in cases)
    assert sum(case["cut"] > 0 for case in cases) > 0.95 * len(cases)
