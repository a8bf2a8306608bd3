import json
import subprocess
import sys
import tomllib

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


@pytest.mark.parametrize(
    ("name", "count"),
    [("llama-7b", 6_738_415_616), ("gpt3-175b", 174_604_259_328), ("llama3-405b", 405_853_388_800)],
)
def test_the_bundled_models_have_their_published_sizes(name, count):
    job = load_job(find_config(name))
    weights = build(job)[0].trainable_params()
    assert sum(weight.size for weight in weights) == count
    assert {str(weight.dtype).lower() for weight in weights} == {"bfloat16"}
    assert job.parallel.cluster.endswith("100-80gb.toml")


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
    assert 0 < found["peak_bytes"] <= found["memory_limit_bytes"] == 72 * 2**30
    assert found["comm_bytes"] > 0 and found["search_seconds"] > 0 and found["devices"] == 8
    assert found["step_seconds"] <= found["baselines"]["data_parallel"]["step_seconds"]


def test_the_overview_has_the_closed_form_figures(capsys, tmp_path):
    pinned = [*SMALL, "parallel.data=4", "parallel.tensor=2", "parallel.zero=1", "parallel.recompute=none"]
    pinned += "--devices", 8, "--tokens", "300B"
    found = json.loads(plan(capsys, *pinned, "--json")[0])
    tokens, width, seconds = 8 * 2048, 4096, found["step_seconds"]
    in_matmuls = 4 * width**2 + 3 * width * 11008 + 32000 * width
    flops = tokens * (6 * in_matmuls + 12 * width * 2048)  # as in the PaLM paper
    assert found["tokens_per_second"] == pytest.approx(tokens / seconds)
    assert found["mfu"] == pytest.approx(flops / (8 * 312e12 * seconds), rel=1e-3)
    assert found["device_hours"] == pytest.approx(300e9 / tokens * seconds * 8 / 3600)
    memory, weights = found["memory_bytes"], in_matmuls + 32000 * width
    assert sum(memory.values()) == found["peak_bytes"] and not found["baselines"]
    assert memory["weights"] == pytest.approx(2 * weights / 2, rel=0.01)
    assert memory["optimizer"] == pytest.approx(12 * weights / 8, rel=0.01)
    out, _ = plan(capsys, *pinned, "--html", page := tmp_path / "page.html")
    layout = "TP 2 \N{MULTIPLICATION SIGN} DP 4, ZeRO-1, no recomputation"
    for text in ("A100", "8 sequences of 2,048 tokens", layout, "for 300 billion tokens", "MFU"):
        assert text in out[: out.index("\n\n")] and text in page.read_text()


def test_a_framework_gets_its_own_settings(capsys):
    job = ["gpt-tiny", "--cluster", "a100-80gb", "--devices", 8, "--json", "--set", "model.layers=5"]
    job += "train.batch=16", "train.accumulate=4", "parallel.recompute=full", "parallel.schedule=1f1b"
    job += "parallel.data=2", "parallel.tensor=2", "parallel.stages=2"
    found = json.loads(plan(capsys, *job, "parallel.zero=1", "--for", "torchtitan")[0])
    titan = tomllib.loads(found["framework_settings"])
    assert titan["training"] == {"local_batch_size": 8, "global_batch_size": 16, "seq_len": 64}
    assert titan["activation_checkpoint"] == {"mode": "full"}
    parallelism = titan["parallelism"]
    degrees = [
        parallelism[f"{name}_degree"]
        for name in ("data_parallel_shard", "tensor_parallel", "pipeline_parallel")
    ]
    assert (degrees, parallelism["pipeline_parallel_microbatch_size"]) == ([2, 2, 2], 2)
    for modules, stage in zip(parallelism["module_fqns_per_model_part"], found["stages"], strict=True):
        own = {f"layers.{name.split('.')[1]}" for name in stage["parameters"] if name.startswith("blocks.")}
        assert {name for name in modules if name.startswith("layers.")} == own

    found = json.loads(plan(capsys, *job, "parallel.zero=1", "--for", "megatron")[0])
    arguments = found["framework_settings"].split(" \\\n")
    assert {"--tensor-model-parallel-size 2", "--use-distributed-optimizer", "--micro-batch-size 2"} < {
        *arguments
    }
    assert {f"--pipeline-model-parallel-layout 'Et*{first}|t*{5 - first}L'" for first in (2, 3)} & {
        *arguments
    }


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
        (["--devices", "0"], "from 1 to 1048576"),
        (["--devices", "8,,64"], "from 1 to 1048576"),
        (["--devices", "2000000"], "from 1 to 1048576"),
        (["--devices", ",".join(map(str, range(1, 40)))], "at most 32"),
        (["--tokens", "many"], "300B"),
        (["--tokens", "1,5T"], "300B"),
        (["--tokens", "0"], "300B"),
        (["--for", "deepspeed"], "torchtitan"),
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
