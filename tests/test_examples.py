import runpy

import pytest

from tests.backends import EXHAUSTIVE
from tests.mpi import ROOT, run_ranks


def last_number(name):
    return float(run_ranks(2, ROOT / "examples" / name).stdout.split()[-1])


def test_lenet_reads_held_out_digits():
    assert last_number("lenet.py") >= 0.95


def test_physics_informed_net_finds_the_closed_form():
    assert last_number("physics_informed.py") < 0.005


def test_the_pipeline_has_the_losses_of_one_rank(capsys):
    script = ROOT / "examples/pipeline.py"
    runpy.run_path(str(script), run_name="__main__")
    outputs = capsys.readouterr().out, run_ranks(8 if EXHAUSTIVE else 4, script).stdout
    alone, together = ([float(line.split()[-1]) for line in text.splitlines()] for text in outputs)
    assert together == pytest.approx(alone, rel=1e-4)
    assert alone[-1] < 0.75 * alone[0]
