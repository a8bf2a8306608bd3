import tomllib
from pathlib import Path

import pytest

from autopar.cli.config import as_toml, find_config, load_job
from autopar.engine.util.toml import SettingsError

V1 = Path(__file__).parent / "fixtures/job-v1.toml"


@pytest.mark.parametrize("file", [V1, V1.with_name("job-v2.toml")])
def test_each_version_is_read_whole(file):
    written, read = tomllib.loads(file.read_text()), tomllib.loads(as_toml(load_job(file)))
    del written["version"]
    assert {
        section: {key: read[section][key] for key in keys} for section, keys in written.items()
    } == written


@pytest.mark.parametrize("version", ["", "version = 1"])
def test_version_1_keeps_its_defaults(tmp_path, version):
    (tmp_path / "job.toml").write_text(f'{version}\nmodel.pretrained = "org/base"')
    with pytest.warns(UserWarning, match="model.context is 64.*version = 2"):
        job = load_job(tmp_path / "job.toml")
    assert (job.model.context, job.train.clip_norm) == (64, 0)
    (tmp_path / "job.toml").write_text(as_toml(job))
    assert load_job(tmp_path / "job.toml") == job
    (tmp_path / "job.toml").write_text('version = 2\nmodel.pretrained = "org/base"')
    job = load_job(tmp_path / "job.toml")
    assert (job.model.context, job.train.clip_norm) == (0, 1)


@pytest.mark.parametrize(
    ("lines", "changes", "expected"),
    [
        ("epochs = 2", [], (0, 2, 0.1, 0)),
        ("epochs = 2", ["train.steps=5"], (5, 0, 0.1, 0)),
        ("epochs = 0", [], (800, 0, 0.1, 0)),
        ("steps = 5\nwarmup = 0.5", ["train.epochs=2", "train.warmup_steps=3"], (0, 2, 0, 3)),
        ("steps = 5", ["train.epochs=0"], (5, 0, 0.1, 0)),
        ("warmup_steps = 0", [], (800, 0, 0, 0)),
    ],
)
def test_a_key_replaces_its_alternative(tmp_path, lines, changes, expected):
    (tmp_path / "job.toml").write_text(f"[train]\n{lines}")
    train = load_job(tmp_path / "job.toml", changes).train
    assert (train.steps, train.epochs, train.warmup, train.warmup_steps) == expected


def test_a_file_saved_on_windows_is_the_same_job(tmp_path):
    (tmp_path / "job.toml").write_text(V1.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_job(tmp_path / "job.toml") == load_job(V1)


@pytest.mark.parametrize("name", ["gpt-tiny", "gpt-tiny.toml", "configs/gpt-tiny.toml"])
def test_bundled_configs_are_found_from_anywhere(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt-tiny").mkdir()  # an earlier --out, say
    assert load_job(find_config(name)).parallel.ranks == 2


@pytest.mark.parametrize("name", ["gpt-tinny", "elsewhere/gpt-tiny.toml"])
def test_an_unknown_config_lists_the_bundled_ones(name):
    with pytest.raises(SettingsError, match=r"bundled .*gpt-tiny"):
        find_config(name)


def test_changes_take_the_type_of_their_key():
    changes = [
        "train.steps=9",
        "train.learning_rate = 1",
        "sample.prompt=1 = 2",
        'parallel.strategy="data_parallel"',
    ]
    job = load_job(V1, changes)
    assert (job.train.steps, job.train.learning_rate) == (9, 1.0)
    assert (job.sample.prompt, job.parallel.strategy) == ("1 = 2", "data_parallel")
    assert load_job(V1, ["sample.prompt=12"]).sample.prompt == "12"


def test_numbers_are_read_as_people_type_them():
    train = load_job(V1, ["train.learning_rate=.001", "train.weight_decay=1.", "train.seed=07"]).train
    assert (train.learning_rate, train.weight_decay, train.seed) == (0.001, 1.0, 7)


def test_a_path_is_relative_to_where_it_was_written(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/job.toml").write_text('[data]\npath = "a.txt"')
    monkeypatch.chdir(tmp_path)
    assert load_job(Path("jobs/job.toml")).data.path == str(tmp_path / "jobs/a.txt")
    assert load_job(Path("jobs/job.toml"), ["data.path=b.txt"]).data.path == str(tmp_path / "b.txt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("train.stpes=3", r"--set.*'train.stpes'.*'train.steps'"),
        ("trian.steps=3", r"'trian.*'train"),
        ("steps=3", r"'steps'.*'train.steps'"),
        ("train.steps.x=3", "train.steps"),
        ("train=3", "train"),
        ("train.steps=many", "train.steps"),
        ("train.steps=2.5", "train.steps"),
        ("train.steps=true", "train.steps"),
        ("train.steps=0", "train.steps"),
        ("train.steps", "KEY=VALUE"),
        ("sample.prompt=caf\udce9", "sample.prompt.*UTF-8"),
        ("train.beta2=1", "train.beta2"),
        ("train.min_learning_rate=9", "at most train.learning_rate"),
        ("train.objective=dpo", "for a pretrained model"),
        ("lora.adapter=mine", "for a pretrained model"),
        ("train.seed=-1", "train.seed"),
        ("train.learning_rate=nan", "train.learning_rate"),
        ("train.learning_rate=inf", "train.learning_rate"),
        ("model.dropout=1", "model.dropout"),
        ("model.heads=3", "model.width .* multiple of model.heads"),
        ("parallel.strategy=fastest", "parallel.strategy.*data_parallel"),
        ("parallel.cluster=nowhere", "nowhere"),
    ],
)
def test_a_bad_change_is_refused_by_its_key(change, message):
    with pytest.raises(SettingsError, match=message):
        load_job(V1, [change])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[train]\nstpes = 3", r"job.toml.*'train.stpes'.*'train.steps'"),
        (b'[train]\nsteps = "3"', r"job.toml.*train.steps"),
        (b"[train]\nsteps = 3\nepochs = 1", "train.steps and train.epochs are alternatives"),
        (b"[checkpoint]\nkeep_best = true\n[data]\nheld_out = 0", "needs a held-out loss"),
        (b"[train]\nsteps 3", r"job.toml.*line 2"),
        (b"version = 3\n[new]\nkey = 1", "version 3.*newer"),
        ("version = 1".encode("utf-16"), r"job.toml.*UTF-8"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    (tmp_path / "job.toml").write_bytes(content)
    with pytest.raises(SettingsError, match=message):
        load_job(tmp_path / "job.toml")


def test_a_bundled_cluster_is_found_by_name():
    cluster = Path(load_job(V1, ["parallel.cluster=cpu-ethernet"]).parallel.cluster)
    assert cluster.samefile(Path(__file__).parents[2] / "configs/clusters/cpu-ethernet.toml")
