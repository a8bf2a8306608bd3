import contextlib
import json
import math
import os
import pty
import signal
from pathlib import Path

import numpy as np
import pytest

from autopar import Tensor
from autopar.cli.config import Train
from autopar.cli.training.step import WarmUpAndDecay
from tests.backends import EXHAUSTIVE
from tests.cli.helpers import autopar, command, finish, processes_naming, start, wait_until

SMALL = Path(__file__).parents[1] / "fixtures/job-v1.toml"


def metrics_of(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def losses_of(folder):
    return [line[key] for line in metrics_of(folder) for key in ("loss", "eval_loss") if key in line]


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    """The folder and the output of a run with no --out."""
    place = tmp_path_factory.mktemp("one rank")
    prompt = "sample.prompt=[red]:smile:\x1b[2J[/x]"
    out, _ = autopar("train", "--set", prompt, SMALL, "-n", 1, cwd=place)
    (folder,) = (place / "runs").iterdir()
    return folder, out


def test_a_run_records_each_step_and_reports_the_result(one_rank):
    folder, out = one_rank
    metrics = metrics_of(folder)
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5, 6]
    assert [line["step"] for line in metrics if "eval_loss" in line] == [4, 6]
    assert all(line["step_seconds"] > 0 for line in metrics)
    assert metrics[0]["loss"] == pytest.approx(math.log(256), abs=0.2)
    assert f"Held-out loss: {metrics[-1]['eval_loss']:.3f}" in out
    assert (folder / "plan.txt").read_text().splitlines()[0] in out


def test_the_sample_stays_text(one_rank):
    folder, out = one_rank
    assert r"[red]:smile:\x1b[2J[/x]" in out
    assert "\x1b" not in out
    assert (folder / "sample.txt").read_text().startswith("[red]:smile:\x1b[2J[/x]")


@pytest.mark.parametrize(
    ("ranks", "strategy"), [(3, "auto"), (3, "data_parallel")] + [(2, "auto")] * EXHAUSTIVE
)
def test_losses_do_not_depend_on_the_ranks(one_rank, tmp_path, ranks, strategy):
    folder, _ = one_rank
    change = f"parallel.strategy={strategy}"
    out, _ = command("train", folder / "config.toml", "-n", ranks, "--out", tmp_path, "--set", change)
    assert f"on {ranks} ranks" in out
    np.testing.assert_allclose(losses_of(tmp_path), losses_of(folder), rtol=2e-5)


def test_a_llama_trains_alike_on_one_rank_and_two(tmp_path):
    changes = ["model.family=llama", "model.dropout=0", "model.kv_heads=1", "model.tie_embeddings=true"]
    for ranks in (1, 2):
        command("train", SMALL, "-n", ranks, "--out", tmp_path / str(ranks), "--set", *changes)
    losses = losses_of(tmp_path / "1")
    assert losses[-1] < losses[0] - 0.2
    np.testing.assert_allclose(losses_of(tmp_path / "2"), losses, rtol=2e-5)


def test_the_model_learns_what_can_be_learnt_and_no_more(tmp_path):
    # Each letter is one of 4, drawn anew, and is then repeated: ln(4) / 2 nats a byte.
    letters = np.random.default_rng(0).choice(list("abcd"), 10_000)
    (tmp_path / "my text").write_text("".join(letter + letter.upper() for letter in letters))
    changes = ["data.path=my text", "data.held_out=0.1", "train.steps=150", "train.eval_every=150"]
    command("train", SMALL, "--out", "out", "--set", *changes, cwd=tmp_path)
    assert metrics_of(tmp_path / "out")[-1]["eval_loss"] == pytest.approx(math.log(4) / 2, abs=0.04)


def test_the_learning_rate_rises_and_falls():
    rate = WarmUpAndDecay(Train(steps=5, warmup=0.4, learning_rate=4.0))
    assert rate(Tensor(np.arange(5))).tolist() == pytest.approx([2, 4, 3, 2, 1])


def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    process = start("train", SMALL, "-n", 1, "--out", tmp_path, stdout=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as screen:  # how Linux tells of the end
        while more := screen.read(4096):
            shown += more
    finish(process)
    assert "━" in shown.decode()
    assert b"tokens/s" in shown


def test_a_loss_that_is_not_finite_ends_the_job(tmp_path):
    _, err = command("train", SMALL, "--out", tmp_path, "--set", "train.learning_rate=1e30", status=1)
    *earlier, last = losses_of(tmp_path)
    assert last is None and None not in earlier
    assert err.count("no longer finite") == 1
    assert "Traceback" not in err


def test_ctrl_c_leaves_no_process(tmp_path):
    process = start("train", SMALL, "--out", tmp_path, "--set", "train.steps=10_000_000")
    metrics = tmp_path / "metrics.jsonl"
    wait_until(lambda: process.poll() is not None or (metrics.exists() and metrics.stat().st_size))
    process.send_signal(signal.SIGINT)
    _, err = finish(process, 130)
    assert f"stopped after step {metrics_of(tmp_path)[-1]['step']}." in err
    assert "Traceback" not in err
    wait_until(lambda: not processes_naming(tmp_path), 10)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("train.stpes=1", "train.steps"),
        ("data.path=absent.txt", "there is no file"),
        ("model.vocabulary=100", "at least 256"),
        ("model.width=1048576", "too large to train here"),
    ],
)
def test_a_refused_job_leaves_nothing(tmp_path, change, message):
    _, err = command("train", "gpt-tiny", "--set", change, cwd=tmp_path, status=2)
    assert message in err and "Traceback" not in err
    assert not list(tmp_path.iterdir())


def test_a_job_that_does_not_fit_says_so(tmp_path):
    _, err = command("train", SMALL, "--out", tmp_path, "--set", "parallel.memory_limit=1000", status=1)
    assert err.count("no plan for 2 devices fits") == 1 and "Traceback" not in err


def test_an_earlier_run_is_kept(one_rank):
    folder, _ = one_rank
    before = {file: file.read_bytes() for file in folder.rglob("*.*")}
    assert "Give another --out" in command("train", SMALL, "--out", folder, status=2)[1]
    assert {file: file.read_bytes() for file in folder.rglob("*.*")} == before
