import json
import subprocess
import sys

import pytest

from autopar.cli import main
from autopar.cli.config import find_config, load_job
from autopar.cli.training.build import build
from tests.cli.helpers import ROOT

SMALL = ["llama-7b", "--set", "model.layers=1", "train.batch=8"]


def plan(capsys, *args, status=0):
    try:
        ended = main(["plan", *map(str, args)])
    except SystemExit as exit:
        ended = exit.code
    out, err = capsys.readouterr()
    assert ended == status, err
    return out, err


@pytest.mark.parametrize(("name", "count"), [("llama-7b", 6_738_415_616), ("gpt3-175b", 174_604_259_328)])
def test_the_bundled_models_have_their_published_sizes(name, count):
    job = load_job(find_config(name))
    weights = build(job)[0].trainable_params()
    assert sum(weight.size for weight in weights) == count
    assert {str(weight.dtype).lower() for weight in weights} == {"bfloat16"}
    assert job.parallel.cluster.endswith("a100-80gb.toml")


def test_json_needs_no_mpi_and_no_weights():
    script = (
        "import resource, sys; from autopar.cli import main; assert main(sys.argv[1:]) == 0; "
        "assert 'mpi4py.MPI' not in sys.modules; "
        "assert int(open('/proc/self/statm').read().split()[1]) * resource.getpagesize() < 2**29"
    )
    command = [sys.executable, "-c", script, "plan", *SMALL, "--devices", "8", "--json"]
    found = json.loads(subprocess.check_output(command, cwd=ROOT))
    model = build(load_job(find_config(SMALL[0]), SMALL[2:]))[0]
    assert {name: len(slices) for name, slices in found["parameters"].items()} == {
        name: weight.ndim for name, weight in model.parameters_dict().items()
    }
    assert 0 < found["lower_bound_seconds"] <= found["step_seconds"] * (1 + 1e-9)
    assert 0 < found["peak_bytes"] <= found["memory_limit_bytes"] == 80 * 2**30
    assert found["comm_bytes"] > 0 and found["search_seconds"] > 0 and found["devices"] == 8
    assert found["step_seconds"] <= found["baselines"]["data_parallel"]["step_seconds"]


def test_several_counts_show_the_scaling(capsys, tmp_path):
    one, four = json.loads(plan(capsys, *SMALL, "--devices", "1,4", "--json")[0])
    out, _ = plan(capsys, *SMALL, "--devices", "1, 4", "--html", tmp_path / "page.html")
    speed_up = one["step_seconds"] / four["step_seconds"]
    assert (one["mesh"], one["comm_bytes"], four["devices"]) == ([1], 0, 4)
    assert 1 < speed_up <= 4
    assert {f"{speed_up:.2f}x", f"{speed_up / 4:.0%}"} <= set(out.splitlines()[-1].split())
    page = (tmp_path / "page.html").read_text()
    assert all(
        text in page for text in (f"{speed_up:.2f}x", "llama-7b on 1 device<", "llama-7b on 4 devices")
    )


def test_what_does_not_fit_is_marked(capsys):
    # The state alone is 4.3 GiB, so only plans that shard it fit.
    changes = ["model.context=16", "parallel.memory_limit=3GiB"]
    one, eight = json.loads(plan(capsys, *SMALL, *changes, "--devices", "1,8", "--json")[0])
    assert (one["fits"], eight["fits"], eight["baselines"]["data_parallel"]["fits"]) == (False, True, False)
    assert eight["peak_bytes"] <= eight["memory_limit_bytes"] == 3 * 2**30 < one["peak_bytes"]
    out, _ = plan(capsys, *SMALL, *changes, "--devices", 8)
    assert next(line for line in out.splitlines() if line.startswith("data_parallel")).endswith("doesn't fit")


def test_when_nothing_fits_the_command_fails(capsys):
    out, err = plan(capsys, *SMALL, "parallel.memory_limit=1GiB", "--devices", 2, "--json", status=1)
    assert not out and f"{2**30} bytes" in err and "embedding_table" in err


@pytest.mark.parametrize(
    ("cluster", "dtype"), [("a100-80gb", "bfloat16"), ("v100-32gb", "float32"), ("cpu-host", "float32")]
)
def test_auto_is_bfloat16_on_a_gpu_that_has_it(capsys, cluster, dtype):
    out, _ = plan(capsys, "gpt-tiny", "--set", "model.layers=1", "--devices", 1, "--cluster", cluster)
    assert f" {dtype}[" in next(line for line in out.splitlines() if line.startswith("head.weight"))
    assert ("master_weight" in out) == (dtype == "bfloat16")


def test_another_cluster_gives_another_time(capsys, tmp_path):
    (tmp_path / "slow.toml").write_text('version = 1\n[device]\ngflops = 1\nmemory = "1TiB"')
    fast, slow = (
        json.loads(plan(capsys, "gpt-tiny", "--set", "model.layers=1", "--json", "--cluster", cluster)[0])
        for cluster in ("cpu-host", tmp_path / "slow.toml")
    )
    assert slow["step_seconds"] > 10 * fast["step_seconds"] and slow["memory_limit_bytes"] == 2**40


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--devices", "0"], "from 1 to 4096"),
        (["--devices", "8,,64"], "from 1 to 4096"),
        (["--devices", "8192"], "from 1 to 4096"),
        (["--devices", ",".join(map(str, range(1, 40)))], "at most 32"),
        (["--cluster", "nowhere"], "a100-80gb"),
        (["--set", "parallel.memory_limit=lots"], "parallel.memory_limit"),
        (["--set", "model.dtype=int4"], "bfloat16"),
        (["--set", "model.family=llama", "model.kv_heads=3"], "model.kv_heads"),
        (["--set", "model.family=llama", "model.heads=128"], "even"),
        (["--set", "model.family=llama", "model.dropout=0.1"], "model.dropout"),
        (["--set", "model.kv_heads=2"], "model.kv_heads"),
        (["--html", "absent/page.html"], "folder that exists"),
        (["--html", "job.toml"], "overwrite"),
    ],
)
def test_a_bad_argument_is_refused(capsys, tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.toml").write_text("version = 1")
    out, err = plan(capsys, "job.toml", *args, status=2)
    assert message in err and not out
    assert (tmp_path / "job.toml").read_text() == "version = 1"
