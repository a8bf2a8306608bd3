"""Data that is tokenized by parts while a job trains, here with parts of 8 records."""

import numpy as np
import pytest
from msgspec.structs import replace

from autopar.cli.config import Data, JobConfig, Model, Train
from autopar.cli.data import corpus, token_file
from autopar.cli.data.batches import NoMoreData
from autopar.cli.errors import CommandError
from autopar.cli.training.checkpointer import newest
from autopar.cli.training.inputs import require_same_data
from autopar.cli.training.preparation import PreparedData
from autopar.cli.training.run_folder import RunFolder
from tests.backends import EXHAUSTIVE
from tests.cli.data.helpers import json_lines
from tests.cli.helpers import command

COUNT = 62


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(token_file, "STREAMED_ABOVE", 1000)
    monkeypatch.setattr(token_file, "PART_SIZE", 8 * 512)
    monkeypatch.setattr(corpus, "_SHARD_BYTES", 100)
    (tmp_path / "a.jsonl").write_bytes(json_lines(*({"text": f"{n:02}"} for n in range(COUNT))) + b" " * 99)
    data = Data(path=str(tmp_path / "a.jsonl"), pack=False, held_out=0.25)
    return JobConfig(model=Model(context=3), data=data, train=Train(batch=4, steps=30))


def run(job, folder, steps):
    """The numbers in the examples that these steps train on."""
    job = replace(job, train=replace(job.train, steps=steps[-1]))
    prepared = PreparedData(job, folder)
    with prepared.streaming(print):
        inputs = np.concatenate([prepared.data.training_batch(step)[0] for step in steps])
    return [int(bytes(row[:2].tolist())) for row in inputs]


def folder_at(path):
    path.mkdir()
    return RunFolder(path)


def test_each_pass_has_every_example_once_from_all_over_the_file(job, tmp_path):
    folder = folder_at(tmp_path / "run")
    data = PreparedData(job, folder).data
    assert data.rows == 6 and "so far" in data.describe("byte")
    held_out = [int(bytes(row[:2].tolist())) for row in next(data.held_out_batches())[0][:2]]
    seen = run(job, folder, range(1, 31))
    assert sorted(seen[:60] + held_out) == sorted(seen[60:] + held_out) == list(range(COUNT))
    assert seen[:60] != seen[60:] and max(seen[:6]) - min(seen[:6]) > COUNT // 2


def test_only_what_the_steps_need_is_tokenized_but_epochs_need_all(job, tmp_path):
    run(job, short := folder_at(tmp_path / "short"), range(1, 4))
    assert len(token_file.read_index(short.tokens).parts) == 3
    job = replace(job, data=replace(job.data, stream="always"), train=replace(job.train, epochs=1.5))
    assert PreparedData(job, folder_at(tmp_path / "whole")).job.train.steps == 23


@pytest.mark.parametrize("mishap", ["none", "half a part", "no tokens", "no checksum"])
def test_a_resumed_run_gets_the_same_batches(job, tmp_path, mishap):
    expected, folder = run(job, folder_at(tmp_path / "whole"), range(1, 31)), folder_at(tmp_path / "run")
    first = run(job, folder, range(1, 6))
    if mishap == "half a part":
        folder.tokens.write_bytes(folder.tokens.read_bytes() + b"abc")
    elif mishap != "none":
        (folder.tokens if mishap == "no tokens" else folder.inputs).unlink()
    assert first + run(job, folder, range(6, 31)) == expected


def test_changed_data_is_noticed_even_before_its_checksum_is_known(job, tmp_path):
    first, *_ = run(job, folder := folder_at(tmp_path / "run"), range(1, 3))
    file = tmp_path / "a.jsonl"
    file.write_text(file.read_text().replace(f"{first:02}", "99"))
    with pytest.raises(CommandError, match=r"a\.jsonl has changed"):
        require_same_data(job, folder)
    folder.inputs.unlink()
    with pytest.raises(CommandError, match="no longer gives the tokens"):
        PreparedData(job, folder)


def test_a_late_bad_record_stops_the_run_and_can_be_skipped(job, tmp_path, capsys):
    last, file = run(job, folder_at(tmp_path / "clean"), range(1, 16))[-1], tmp_path / "a.jsonl"
    file.write_text(file.read_text().replace(f'text": "{last:02}', f'body": "{last:02}'))
    with pytest.raises(NoMoreData, match=f"line {last + 1}, has no text"):
        run(job, folder := folder_at(tmp_path / "run"), range(1, 16))
    seen = run(replace(job, data=replace(job.data, skip_invalid=True)), folder, range(1, 31))
    assert len(set(seen)) == 59 and last not in seen
    assert "invalid records that were skipped: 1\n" in capsys.readouterr().out


@pytest.mark.skipif(not EXHAUSTIVE, reason="three jobs")
def test_ranks_wait_for_parts_save_before_a_bad_record_and_resume_on_another_count(tmp_path):
    lines = json_lines(*({"text": str(n)} for n in range(36_000)))
    (tmp_path / "a.jsonl").write_bytes(lines + b"{}")
    (config := tmp_path / "job.toml").write_text(
        """version = 2
        model = { layers = 1, width = 8, heads = 1, context = 7 }
        data = { path = "a.jsonl", stream = "always", held_out_tokens = 64 }
        train = { steps = 30, batch = 1024 }
        sample.length = 0"""
    )
    whole, run = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "run")
    command("train", config, "-n", 1, "--out", whole.path, "--set", "data.skip_invalid=true")
    _, said = command("train", config, "-n", 2, "--out", run.path, status=1)
    assert "line 36001, has no text" in said and newest(run.path)[0] == len(run.history()) > 12
    command("train", "--resume", run.path, "-n", 1, "--set", "data.skip_invalid=true")
    np.testing.assert_allclose(
        *([metrics.loss for metrics in each.history()] for each in (run, whole)), rtol=1e-4
    )
