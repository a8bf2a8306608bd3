"""`test_restarts.py` shows that on the same ranks a run goes on bit for bit."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from autopar import load_checkpoint, save_checkpoint
from autopar.cli import main
from autopar.cli.training.checkpointer import Checkpointer, CheckpointError, newest, saved_steps
from tests.cli.helpers import command, finish, start, wait_until

SMALL = Path(__file__).parents[1] / "fixtures/job-v1.toml"
SETTINGS = [
    "train.steps=7",
    "train.eval_every=2",
    "checkpoint.every=3",
    "sample.length=0",
]
JOB = [SMALL, *(word for setting in SETTINGS for word in ("--set", setting))]


def losses_of(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["loss"], line.get("eval_loss", 0)) for line in lines]


def state_of(run):
    return {name: value.asnumpy() for name, value in load_checkpoint(newest(run)[1]).items()}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    run = tmp_path_factory.mktemp("undisturbed")
    command("train", *JOB, "--set", "checkpoint.keep=0", "-n", 2, "--out", run)
    assert list(saved_steps(run)) == [3, 6, 7]
    return run


@pytest.fixture
def killed(undisturbed, tmp_path):
    """As a kill leaves it in the middle of saving step 6, with half a line of metrics after that step's."""
    run = shutil.copytree(undisturbed, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/step-7")
    (run / "checkpoints/step-6").rename(run / "checkpoints/.step-6.r0-0.part")
    os.truncate(run / "metrics.jsonl", (run / "metrics.jsonl").stat().st_size - 20)
    return run


def test_on_other_ranks_a_run_goes_on_to_rounding(undisturbed, killed):
    command("train", "--resume", killed, "-n", 1, "--set", "checkpoint.keep=2")
    np.testing.assert_allclose(losses_of(killed), losses_of(undisturbed), rtol=1e-5)
    got, expected = state_of(killed), state_of(undisturbed)
    assert got.keys() == expected.keys()
    assert 'dtype = "auto"' not in (undisturbed / "config.toml").read_text()
    assert [got[name] == expected[name] for name in ("global_step", "random_key")] == [True, True]
    assert sorted(path.name for path in (killed / "checkpoints").iterdir()) == ["step-6", "step-7"]


def test_a_run_that_release_0_1_wrote_goes_on(tmp_path):
    run = shutil.copytree(SMALL.with_name("run-v0"), tmp_path / "run")
    before = losses_of(run)
    command("train", "--resume", run, "--set", "train.steps=3")
    assert losses_of(run)[:2] == before and state_of(run)["global_step"] == 3
    for name, version in [("inputs", 2), ("tokens", 1)]:
        written, kept = (
            json.loads(file.read_text())
            for file in (run / f"{name}.json", SMALL.with_name(f"{name}-v{version}.json"))
        )
        assert written | {"began": ""} == kept | {"began": ""}


def half_precision_run(tmp_path, dtype):
    """A run of release 0.1, whose checkpoint has 16-bit weights and no loss scale."""
    shutil.copytree(SMALL.with_name("run-v0"), tmp_path / "run-v0")  # for its text
    return shutil.copytree(SMALL.with_name(f"run-v0-{dtype}"), tmp_path / "run")


def test_an_old_bfloat16_run_goes_on_with_master_weights_and_in_its_own_dtype(tmp_path):
    run = half_precision_run(tmp_path, "bfloat16")
    before = state_of(run)
    command("train", "--resume", run, "--set", "train.steps=3", "model.dtype=auto")
    after = state_of(run)
    assert after.keys() == before.keys() and 'dtype = "bfloat16"' in (run / "config.toml").read_text()
    old, new = before["norm.gamma"], after["norm.gamma"]
    assert (old.dtype.name, new.dtype.name) == ("bfloat16", "float32")
    # The last step's rate is less than half of bfloat16's last place at 1.
    assert abs(new - old).min() > 0 and abs(new - old).max() < 0.002
    for name, flags, dtype in [("half", ["--dtype", "bfloat16"], old.dtype), ("whole", [], new.dtype)]:
        assert main(["export", str(run), str(tmp_path / name), *flags]) == 0
        exported = load_checkpoint(tmp_path / name / "model.safetensors")["transformer.ln_f.weight"]
        np.testing.assert_array_equal(exported.asnumpy(), new.astype(dtype), strict=True)


def test_an_old_float16_run_skips_its_overflows_and_resumes_exactly(tmp_path):
    run = half_precision_run(tmp_path, "float16")
    checkpoint = run / "checkpoints/step-2"
    save_checkpoint(load_checkpoint(checkpoint), checkpoint, append_dict={"scale_sense": 2.0**21})
    command(
        "train",
        "--resume",
        run,
        "--verify",
        "--set",
        "train.steps=9",
        "checkpoint.every=1",
        "checkpoint.keep=0",
    )
    skipped = [line.count("skipped") for line in (run / "metrics.jsonl").read_text().splitlines()]
    losses, state = losses_of(run), state_of(run)
    assert skipped[2] and not skipped[-1]
    assert (state["global_step"], state["scale_sense"]) == (9 - sum(skipped), 2 ** (21 - sum(skipped)))
    for step in range(4, 10):
        shutil.rmtree(run / f"checkpoints/step-{step}")
    command("train", "--resume", run)
    assert losses_of(run) == losses
    np.testing.assert_equal(state_of(run), state)


def test_changed_data_and_damaged_tokens_are_refused(tmp_path, capsys):
    run = shutil.copytree(SMALL.with_name("run-v0"), tmp_path / "run")
    shutil.copyfile(SMALL.with_name("inputs-v1.json"), run / "inputs.json")
    text = (run / "text.txt").read_bytes()
    tokens = np.frombuffer(text, np.uint8).astype("<i2").tobytes()
    for name, content, said in [
        ("tokens.bin", tokens[: len(tokens) // 2], "tokens.bin is damaged or cut short"),
        ("tokens.bin", b"\x01" + tokens[1:], "tokens.bin is damaged or cut short"),
        ("text.txt", text.upper(), "text.txt has changed"),
    ]:
        (run / name).write_bytes(content)
        assert main(["train", "--resume", str(run), "--set", "train.steps=3"]) == 2
        assert said in capsys.readouterr().err


def test_a_batch_that_no_memory_holds_is_refused(tmp_path, capsys):
    sizes = ["train.batch=1048576", "model.context=1048576"]
    assert main(["train", str(SMALL), "--out", str(tmp_path / "run"), "--set", *sizes]) == 2
    assert "train.batch = 1048576 rows" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_damaged_shard_is_named_with_the_way_out(undisturbed, tmp_path):
    run = shutil.copytree(undisturbed, tmp_path / "run")
    os.truncate(shard := max((run / "checkpoints/step-7").glob("*.safetensors")), 10)
    with pytest.raises(CheckpointError, match=f"{shard} is cut short.*To go on from step 6, remove"):
        Checkpointer(run, [], keep=1).restore()


def test_a_signal_saves_the_last_step_taken(tmp_path):
    endless = [
        "--set",
        *(f"{key}=1000000" for key in ("train.steps", "train.eval_every", "checkpoint.every")),
    ]
    process = start("train", *JOB, *endless, "-n", 2, "--out", tmp_path)
    wait_until(lambda: (tmp_path / "metrics.jsonl").exists() and (tmp_path / "metrics.jsonl").stat().st_size)
    process.send_signal(signal.SIGTERM)
    finish(process, 128 + signal.SIGTERM)
    assert newest(tmp_path)[0] == losses_of(tmp_path)[-1][0] == state_of(tmp_path)["global_step"]
