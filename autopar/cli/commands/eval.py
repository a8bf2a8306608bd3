"""Measure the loss of a trained or pretrained model on held-out data."""

import argparse
import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from ...models.pretrained import locate
from ..config import JobConfig, default_job, with_changes
from ..data.batches import Batch, evaluation_batches
from ..data.files import are_records, evaluation_files
from ..data.token_file import read_index, write_index
from ..data.tokenizer import Subwords
from ..devices import add_device_argument, use_device
from ..errors import CommandError
from ..training.build import model_of, objective_of
from ..training.evaluation import evaluate
from ..training.inputs import require_same_data
from ..training.load import add_step_argument, job_of, trained_objective
from ..training.preparation import PreparedData
from ..training.progress import printable
from ..training.resolving import with_context
from ..training.run_folder import RunFolder

_FREE = ("model.dtype", "train.batch", "train.accumulate")
_DATA_KEYS = (
    "subset",
    "eval_split",
    "format",
    "pack",
    "chat",
    "ignore",
    "skip_invalid",
    "text",
    "prompt",
    "answer",
)
_FREE_WITH_DATA = (
    "model.context",
    "model.revision",
    "train.objective",
    *(f"data.{key}" for key in _DATA_KEYS),
)
"""On a run's own held-out part these would move its bounds, into what was trained on."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s DIR [--data PATH] [--step N|best|last] [--set KEY=VALUE ...] [--json] [--device D]"
    )
    parser.add_argument("model", metavar="DIR", help="a run's folder, or a pretrained model's folder or name")
    parser.add_argument("--data", metavar="PATH", help="as data.eval_path. Default: the run's held-out data")
    add_step_argument(parser)
    parser.add_argument(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="how to read and batch the data, as in --set model.context=256",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the line")
    add_device_argument(parser)


def _changes(arguments: argparse.Namespace) -> list[str]:
    for change in arguments.set:
        if change.partition("=")[0].strip() not in _FREE + _FREE_WITH_DATA * bool(arguments.data):
            raise CommandError(
                f"--set {change}: evaluation takes {', '.join(_FREE)}, and with --data also "
                f"{', '.join(_FREE_WITH_DATA)}"
            )
    return ["data.format=auto", f"data.eval_path={arguments.data}"] * bool(arguments.data) + arguments.set


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _with_format(job: JobConfig) -> JobConfig:
    """The job with `data.format` as the files of `data.eval_path` have it, whatever those of `data.path` are."""
    if job.data.format != "auto":
        return job
    kind = "records" if are_records(evaluation_files(job.data), job.data) else "text"
    return replace(job, data=replace(job.data, format=kind))


def _held_out_part(job: JobConfig, run: RunFolder) -> Iterator[Batch]:
    """The batches that the run held out of `data.path`. They are tokenized anew, outside its folder."""
    if not job.data.held_out:
        raise CommandError(f"the run in {run.path} held nothing out. Give --data.")
    require_same_data(job, run)
    with tempfile.TemporaryDirectory() as scratch:
        copy = RunFolder(Path(scratch))
        shutil.copyfile(run.config, copy.config)
        if job.model.pretrained:
            shutil.copytree(run.pretrained, copy.pretrained)
        if run.token_index.exists():  # for the date in a chat template, and to check the tokens
            index = read_index(run.tokens)
            write_index(copy.tokens, replace(index, parts=index.parts[:2], is_complete=False))
        yield from PreparedData(job, copy).data.held_out_batches()


def _of_run(run: RunFolder, arguments: argparse.Namespace) -> tuple[dict[str, float], int, int | None]:
    job = with_changes(job_of(run), _changes(arguments))
    if job.data.eval_path:
        job = _with_format(job)
        batches = evaluation_batches(job, run.tokenizer(job), _say)
    else:
        batches = _held_out_part(job, run)
    objective, step = trained_objective(run, job, arguments.step)
    return *evaluate(objective, batches), step


def _of_pretrained(arguments: argparse.Namespace) -> tuple[dict[str, float], int, int | None]:
    if arguments.step or not arguments.data:
        raise CommandError(
            f"{arguments.model} is no folder of `autopar train`, so give --data, and no --step"
        )
    job = default_job([f"model.pretrained={arguments.model}", "train.batch=1", *_changes(arguments)])
    if job.train.objective == "dpo":
        raise CommandError(
            "DPO's loss compares a run with the model that it began from. Give the run's folder."
        )
    model = model_of(job)
    job, folder = _with_format(with_context(job, model)), locate(arguments.model, job.model.revision or None)
    return *evaluate(objective_of(job, model), evaluation_batches(job, Subwords(folder), _say)), None


def execute(arguments: argparse.Namespace) -> int:
    device, run = use_device(arguments.device), RunFolder(Path(arguments.model).expanduser())
    with contextlib.redirect_stdout(sys.stderr):
        means, count, step = _of_run(run, arguments) if run.config.exists() else _of_pretrained(arguments)
    if not count:
        raise CommandError("the data has nothing to score")
    _say(device)
    found: dict[str, float] = {"step": step} if step else {}
    found |= means
    if "reward_margin" in means:
        found["pairs"] = count
    else:
        with np.errstate(over="ignore"):
            found["perplexity"] = float(np.exp(means["loss"]))
        found["tokens"] = count
    if arguments.json:
        print(msgspec.json.encode(found).decode())
    else:
        shown = (
            f"{name} {value:{',' if isinstance(value, int) else '.4f'}}" for name, value in found.items()
        )
        print(*shown, sep="  ")
    return 0
