"""The checkpoint of the lowest held-out loss is kept, and is the one that the other commands take."""

import json
from pathlib import Path

import pytest

from autopar.cli import main
from autopar.cli.training.checkpointer import saved_steps
from autopar.cli.training.run_folder import RunFolder
from tests.cli.helpers import command

SMALL = Path(__file__).parents[1] / "fixtures/job-v1.toml"


def test_a_run_that_overfits_keeps_its_best_step(tmp_path, capsys):
    # What is held out has the same letters, in the other order. So its loss falls, and then rises.
    (tmp_path / "text").write_text("abcd" * 300 + "dcba" * 100)
    changes = [f"data.path={tmp_path / 'text'}", "data.held_out=0.25", "train.steps=42", "train.eval_every=3"]
    changes += ["checkpoint.every=21", "checkpoint.keep=1", "checkpoint.keep_best=true", "sample.length=0"]
    run = RunFolder(tmp_path / "run")
    out, _ = command("train", SMALL, "-n", 1, "--out", run.path, "--set", *changes)
    losses = {each.step: each.eval_loss for each in run.history() if isinstance(each.eval_loss, float)}
    best = min(losses, key=losses.get)
    assert 3 < best < 42 and best != 21 and list(saved_steps(run.path)) == [best, 42]
    assert f"best checkpoint is that of step {best}" in out
    for flags, step in [([], best), (["--step", "last"], 42)]:
        assert main(["eval", str(run.path), "--json", *flags]) == 0
        found = json.loads(capsys.readouterr().out)
        assert (found["step"], found["loss"]) == (step, pytest.approx(losses[step], rel=1e-5))
    assert main(["export", str(run.path), str(tmp_path / "model")]) == 0
    assert f"after step {best}" in capsys.readouterr().out
    assert main(["export", str(run.path), str(tmp_path / "adapter"), "--adapter"]) == 2
    assert "has no adapter" in capsys.readouterr().err and not (tmp_path / "adapter").exists()
