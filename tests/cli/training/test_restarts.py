"""Ranks are killed at random moments, and the run ends as if they hadn't been."""

import os
import random
import signal
import time
from pathlib import Path

import pytest

from autopar.cli.launch.launcher import EXIT_FATAL, Ranks
from tests.cli.commands.test_train import SMALL, losses_of, metrics_of
from tests.cli.helpers import command, finish, processes_naming, start, wait_until

STEPS, KILLS = 40, 2
JOB = [SMALL, "-n", 2, "--set", f"train.steps={STEPS}", "train.eval_every=20", "sample.length=1"]


def ranks_of(folder):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            words = file.read_bytes().split(b"\0")
        except OSError:  # it has just ended
            continue
        if b"autopar.cli.training.trainer" in words and os.fsencode(folder) in words:
            found.append(int(file.parent.name))
    return found


@pytest.mark.skipif(not os.path.isdir("/proc"), reason="it finds the ranks through /proc")
def test_killed_ranks_lose_no_work(tmp_path):
    calm, stormy, chance = tmp_path / "calm", tmp_path / "stormy", random.Random(0)
    command("train", *JOB, "--out", calm)
    # With a save after each step, most moments are in one. For the first kill, we make sure of it.
    process = start("train", *JOB, "checkpoint.every=1", "--out", stormy, "--max-restarts", KILLS)
    try:
        killed, step = set(), 0
        for kill in range(KILLS):
            step += chance.randint(2, 8)
            wait_until(lambda: len(set(ranks_of(stormy)) - killed) == 2)
            ranks = sorted(set(ranks_of(stormy)) - killed)
            saves = stormy / "checkpoints"
            while max((int(path.name[5:]) for path in saves.glob("step-*")), default=0) < step or not (
                kill or any(saves.glob(".step-*"))
            ):
                assert process.poll() is None, finish(process)
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 0.01) if kill else 0)
            os.kill(ranks[kill % 2], signal.SIGKILL)
            killed.update(ranks)
            step = max(int(path.name[5:]) for path in saves.glob("step-*"))
    except BaseException:
        process.kill()
        raise
    out, err = finish(process)
    assert f"Restart {KILLS} of {KILLS}" in out and "was killed by SIGKILL" in err
    assert [line["step"] for line in metrics_of(stormy)] == list(range(1, STEPS + 1))
    assert losses_of(stormy) == losses_of(calm)
    assert not processes_naming(stormy) and not list(stormy.glob("checkpoints/.*"))


@pytest.mark.parametrize(("status", "runs"), [(1, 3), (0, 1), (EXIT_FATAL, 1)])
def test_only_a_failure_that_may_pass_is_restarted(status, runs, capfd):
    with Ranks(["sh", "-c", f"echo ran; exit {status}"], restarts=2) as job:
        assert job.wait() == status
    assert capfd.readouterr().out.count("ran") == runs
