import signal

import pytest

from autopar.engine.sharding.cluster import Cluster, Link, load_cluster
from tests.cli.helpers import autopar, command, finish, processes_naming, start, wait_until


def test_two_ranks_write_a_cluster_file(tmp_path):
    file = tmp_path / "new folder" / "here.toml"
    out, err = autopar("calibrate", "-n", 2, "--out", file, "--seconds", 0)
    cluster = load_cluster(file)
    assert cluster.device.vector_gflops and cluster.device.numpy and "[link]" in file.read_text()
    assert f"Wrote {file}" in out and not err
    assert list(file.parent.iterdir()) == [file]


def test_the_pytorch_back_end_is_measured_for_the_gpu_model(tmp_path):
    (file := tmp_path / "c.toml").write_text("version = 3\ndevice.kernels = 'gpu'\noverlap.all_reduce = 0.5")
    out, _ = autopar("calibrate", "--out", file, "--seconds", 0, env={"AUTOPAR_BACKEND": "torch"})
    cluster = load_cluster(file)
    assert "Device: the CPU through PyTorch" in out and cluster.link != Link()
    assert cluster.device.matmul_gflops.bfloat16 and cluster.device.dispatch_microseconds
    assert cluster.overlap.all_reduce == 0.5


def test_a_file_of_gpus_is_not_given_a_cpus_rates(tmp_path):
    (file := tmp_path / "c.toml").write_text(text := "version = 2\ndevice.kernels = 'gpu'")
    _, err = command(
        "calibrate", "-n", 1, "--out", file, "--seconds", 0, env={"AUTOPAR_BACKEND": "cpu"}, status=2
    )
    assert "another kind of device" in err and file.read_text() == text


def test_one_rank_keeps_what_it_does_not_measure(tmp_path):
    file = tmp_path / "c.toml"
    file.write_text(
        'version = 1\ndevices_per_host = 4\ndevice = {gflops = 1e9, memory = "3GiB"}\n'
        "link.gb_per_second = 7\nnetwork.gb_per_second = 1"
    )
    out, _ = command("calibrate", "-n", 1, "--out", file, "--seconds", 0)
    found = load_cluster(file)
    assert found == Cluster(found.device, Link(gb_per_second=7), Link(gb_per_second=1), devices_per_host=4)
    assert found.device.memory == "3GiB" and found.device.gflops < 1e5
    assert "Replaced the measured rates" in out and "no link to measure" in out


@pytest.mark.parametrize("text", ["my notes", "version = 1\n[model]\nlayers = 2", "version = 4"])
def test_another_kind_of_file_is_left_alone(tmp_path, text):
    (file := tmp_path / "c.toml").write_text(text)
    _, err = command("calibrate", "--out", file, status=2)
    assert "isn't a cluster file" in err and file.read_text() == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--out", "."], "isn't a cluster file"), (["--out", "c.toml", "--seconds", "nan"], "a number from 0")],
)
def test_bad_arguments_are_refused(tmp_path, arguments, message):
    assert message in command("calibrate", *arguments, status=2, cwd=tmp_path)[1]
    assert not list(tmp_path.iterdir())


def test_stopping_leaves_the_earlier_file(tmp_path):
    (file := tmp_path / "c.toml").write_text("version = 1")
    process = start("calibrate", "-n", 1, "--out", file, "--seconds", 100)
    wait_until(lambda: processes_naming(tmp_path / ".autopar-"))
    process.send_signal(signal.SIGTERM)
    finish(process, 128 + signal.SIGTERM)
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "version = 1"
