"""The planner's predictions beside measured GPU runs. It needs no GPU.

python -m benchmarks.gpu_predictions              the published runs below, with the bundled cluster files
python -m benchmarks.gpu_predictions RUNS.csv     runs of Hugging Face's Ultra-Scale Playbook, with h100-80gb-efa

The CSV's columns are model, layers, width, heads, mlp_width, tied, gpus, data, tensor, zero, micro_batch, accumulate,
step_seconds and memory_gb. Standard error gets each row with the predicted seconds and GiB.
"""

import argparse
import csv
import itertools
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from autopar import context, parallel
from autopar.cli.config import find_config, load_job
from autopar.cli.training.build import abstract_batch, build, use_devices
from autopar.engine.planner.cost.model_flops import model_flops
from autopar.engine.util.gc import collector_paused

from .tables import print_table

Settings = Mapping[str, Mapping[str, Any]]
"""Keys of a job's config, by section."""


class Published(NamedTuple):
    name: str
    settings: Settings
    seconds: float = 0.0
    tflops: float = 0.0
    """A device's model TFLOP/s, where the source gives no time."""


def _model(family: str, layers: int, width: int, heads: int, vocabulary: int, **more: Any) -> dict[str, Any]:
    sizes = {"layers": layers, "width": width, "heads": heads, "vocabulary": vocabulary}
    return {"family": family, "mlp_width": 0, "tie_embeddings": family == "gpt"} | sizes | more


def _job(
    model: Mapping[str, Any],
    cluster: str,
    ranks: int,
    batch: int,
    length: int,
    accumulate: int = 1,
    **layout: Any,
) -> Settings:
    """What the layout leaves out isn't used, and the rest of the ranks are data parallel."""
    layout = {"tensor": 1, "context": 1, "stages": 1, "zero": 0, "recompute": "none"} | layout
    layout["data"] = ranks // (layout["tensor"] * layout["context"] * layout["stages"])
    return {
        "model": {**model, "context": length},
        "train": {"batch": batch, "accumulate": accumulate},
        # With room to spare, so that a run whose memory is overestimated still has a time.
        "parallel": {"cluster": cluster, "ranks": ranks, "memory_limit": "1TiB"} | layout,
    }


_A100, _H100 = "a100-80gb", "h100-80gb"
_8B = _model("llama", 32, 4096, 32, 128_256, kv_heads=8, mlp_width=14336)
_70B = _model("llama", 80, 8192, 64, 128_256, kv_heads=8, mlp_width=28672)
_405B = _model("llama", 126, 16384, 128, 128_256, kv_heads=8, mlp_width=53248)
_MPT_1B, _MPT_7B = _model("gpt", 24, 2048, 16, 50_368), _model("gpt", 32, 4096, 32, 50_368)
_1_7B, _22B, _175B = (
    _model("gpt", *sizes, 51_200) for sizes in ((24, 2304, 24), (48, 6144, 64), (96, 12288, 96))
)
_MEGATRON = {"tensor": 8, "stages": 8, "schedule": "interleaved", "chunks": 3}
_META = {"tensor": 8, "stages": 16, "zero": 1, "schedule": "interleaved", "chunks": 8}

PUBLISHED = (
    # torchtitan, docs/performance.md
    Published("Llama 3 8B", _job(_8B, _A100, 64, 64, 8192, zero=3, recompute="selective"), 2.76),
    Published("Llama 3 70B", _job(_70B, _A100, 64, 64, 8192, zero=3, recompute="full"), 24.7),
    # MosaicML, llm-foundry's training benchmarks
    Published("MPT-7B", _job(_MPT_7B, _H100, 8, 48, 2048, zero=3), 1.155),
    Published("MPT-1B", _job(_MPT_1B, _H100, 8, 112, 2048, zero=3), 0.631),
    Published("MPT-7B, 64k tokens", _job(_MPT_7B, _A100, 8, 16, 65536, 2, zero=3, recompute="full"), 129.3),
    # Korthikanti et al. 2022, table 5
    Published("GPT 22B", _job(_22B, _A100, 8, 4, 2048, tensor=8, recompute="selective"), 1.10),
    Published("GPT 175B, full", _job(_175B, _A100, 64, 64, 2048, 64, recompute="full", **_MEGATRON), 18.13),
    Published(
        "GPT 175B, selective", _job(_175B, _A100, 64, 64, 2048, 64, recompute="selective", **_MEGATRON), 13.75
    ),
    # Narayanan et al. 2021, table 1
    Published("GPT 1.7B", _job(_1_7B, _A100, 32, 512, 2048, recompute="full"), 3.53),
    # The Llama 3 paper, table 4
    Published("Llama 3 405B, 8,192 GPUs", _job(_405B, _H100, 8192, 2048, 8192, 32, **_META), tflops=430),
    Published("Llama 3 405B, 16,384 GPUs", _job(_405B, _H100, 16384, 2048, 8192, 16, **_META), tflops=400),
    Published(
        "Llama 3 405B, 128k tokens",
        _job(_405B, _H100, 16384, 128, 131072, 16, context=16, **_META),
        tflops=380,
    ),
)


class Outcome(NamedTuple):
    """A run of the CSV. The pairs are of what was predicted and what was measured."""

    job: tuple[str, int]
    """Its model and number of GPUs."""
    seconds: tuple[float, float]
    gib: tuple[float, float]


@collector_paused
def plan_of(settings: Settings) -> parallel.Plan:
    """The plan that `autopar plan llama-7b --set ...` prints, without its baselines."""
    changes = [
        f"{section}.{key}={str(value).lower() if isinstance(value, bool) else value}"
        for section, keys in settings.items()
        for key, value in keys.items()
    ]
    job = load_job(find_config("llama-7b"), changes)
    context.reset_auto_parallel_context()
    step = build(job)[2]
    use_devices(job.parallel, job.parallel.ranks, job.train.accumulate)
    return parallel.plan(step, *abstract_batch(job))


def settings_of(row: Mapping[str, str]) -> Settings:
    layers, width, heads, mlp_width, gpus, tensor, zero, accumulate = (
        int(row[key])
        for key in ("layers", "width", "heads", "mlp_width", "gpus", "tensor", "zero", "accumulate")
    )
    model = _model(
        "llama", layers, width, heads, 131_072, mlp_width=mlp_width, tie_embeddings=row["tied"] == "1"
    )
    batch = int(row["data"]) * int(row["micro_batch"]) * accumulate
    return _job(model, "h100-80gb-efa", gpus, batch, 4096, accumulate, tensor=tensor, zero=zero)


def outcome_of(row: Mapping[str, str]) -> Outcome:
    found = plan_of(settings_of(row)).to_dict(baselines=False)
    seconds, gib = found["step_seconds"], found["peak_bytes"] / 2**30
    print(*row.values(), f"{seconds:.4f}", f"{gib:.1f}", sep=",", file=sys.stderr)
    job = row["model"], int(row["gpus"])
    return Outcome(job, (seconds, float(row["step_seconds"])), (gib, float(row["memory_gb"])))


def summary(outcomes: Sequence[Outcome]) -> list[list[str]]:
    """For each job, each model and all: the median errors, and how much slower the predicted fastest layout ran."""

    def line(name: str, own: Sequence[Outcome], lost: str = "") -> list[str]:
        pairs = [each.seconds for each in own], [each.gib for each in own]
        errors = [statistics.median(abs(ours / theirs - 1) for ours, theirs in each) for each in pairs]
        return [name, str(len(own)), *(f"{error:.1%}" for error in errors), lost]

    rows = [["", "runs", "error in time", "in memory", "predicted fastest"]]
    for model, group in itertools.groupby(sorted(outcomes), lambda each: each.job[0]):
        of_model = list(group)
        for (_, gpus), runs in itertools.groupby(of_model, lambda each: each.job):
            own = list(runs)
            chosen, fastest = min(each.seconds for each in own)[1], min(each.seconds[1] for each in own)
            rows.append(line(f"{model} on {gpus}", own, f"{chosen / fastest - 1:+.1%}"))
        rows.append(line(model, of_model))
    return [*rows, line("all", outcomes)]


def compared(run: Published) -> list[str]:
    plan = plan_of(run.settings)
    found = plan.to_dict(baselines=False)
    measured = run.seconds or model_flops(plan._chosen.graph) / found["devices"] / (1e12 * run.tflops)
    predicted = found["step_seconds"]
    print(run.name, f"{measured:.4f}", f"{predicted:.4f}", sep=",", file=sys.stderr)
    return [run.name, f"{measured:.3g}", f"{predicted:.3g}", f"{predicted / measured - 1:+.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="?", type=Path, metavar="RUNS.csv")
    if path := parser.parse_args().runs:
        with path.open(encoding="utf-8-sig", newline="") as file:
            print_table(summary(list(map(outcome_of, csv.DictReader(file)))))
    else:
        print_table([["run", "measured s", "predicted s", "error"], *map(compared, PUBLISHED)])


if __name__ == "__main__":
    main()
