"""Show how a config's model would be sharded, and what a step would cost. Nothing runs."""

import argparse
import gc
import json
from pathlib import Path

from ... import parallel
from ...engine.planner.memory.fitted_plan import DoesNotFit
from ...engine.planner.pipeline.plan import Plan
from ...engine.planner.pipeline.stage_search import StageDoesNotFit
from ...engine.report.comparison import scaling
from ...engine.report.html import page
from ...engine.sharding.cluster import Cluster, load_cluster
from ...engine.util.formatting import table
from ...engine.util.gc import collector_paused
from ..config import JobConfig, best_dtype, with_dtype
from ..errors import CommandError
from ..launch.launcher import rank_count
from ..training.build import abstract_batch, build, description_of, use_devices
from ..training.resolving import completed
from .arguments import add_job_arguments, chosen_job

_MOST_COUNTS = 32


def _device_counts(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(parts):
        raise argparse.ArgumentTypeError(
            f"takes counts from 1 to 4096 with commas and no spaces, as in 8,64, but got {text!r}"
        )
    counts = list(dict.fromkeys(map(rank_count, parts)))
    if len(counts) > _MOST_COUNTS:
        raise argparse.ArgumentTypeError(f"takes at most {_MOST_COUNTS} counts, but got {len(counts)}")
    return counts


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s CONFIG [--devices N[,N...]] [--cluster FILE] [--set KEY=VALUE ...] [--json] [--html FILE]"
    )
    add_job_arguments(parser)
    parser.add_argument(
        "--devices",
        type=_device_counts,
        metavar="N[,N...]",
        help="how many to plan for; several counts show the scaling. Default: parallel.ranks in the config",
    )
    parser.add_argument(
        "--cluster",
        metavar="FILE",
        help="a TOML file, or a bundled one's name. Default: parallel.cluster in the config",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the plan as a page")


def _check_page(file: Path, sources: list[Path]) -> None:
    if file.is_dir() or not file.parent.is_dir():
        raise CommandError(f"--html {file}: give a file in a folder that exists")
    if file.exists() and any(map(file.samefile, sources)):
        raise CommandError(f"--html {file}: the page would overwrite a file that the plan is made from")


def _plans(job: JobConfig, counts: list[int]) -> list[parallel.Plan]:
    """A plan for each count: the minimum-memory one where none fits. Raises DoesNotFit if none fits at any count."""
    cluster = load_cluster(job.parallel.cluster) if job.parallel.cluster else Cluster()
    _, _, step = build(with_dtype(job, best_dtype(cluster.device)), description_of(job))
    plans, failures = [], {}
    for devices in counts:
        use_devices(job.parallel, devices, job.train.accumulate)
        try:
            plans.append(parallel.plan(step, *abstract_batch(job)))
            plans[-1].comparison()  # now, while the search still has its tables for this count
        except DoesNotFit as error:
            least = error.pipeline if isinstance(error, StageDoesNotFit) else Plan.unstaged(error.least)
            plans.append(parallel.Plan(least))
            failures[devices] = error
    if len(failures) == len(counts):
        raise failures[max(counts)]
    return plans


@collector_paused
def execute(arguments: argparse.Namespace) -> int:
    config, job = chosen_job(arguments, {"parallel.cluster": arguments.cluster})
    job = completed(job)
    if arguments.html:
        _check_page(arguments.html, [config, Path(job.parallel.cluster)])
    plans = _plans(job, arguments.devices or [job.parallel.ranks])
    comparisons = [plan._comparison for plan in plans]
    if arguments.html:
        arguments.html.write_text(page(config.stem, comparisons), encoding="utf-8", errors="replace")
    if arguments.json:
        found = [plan.to_dict() for plan in plans]
        print(json.dumps(found if len(found) > 1 else found[0]))
    else:
        parts = [f"{plan}\n\n{plan.comparison()}" for plan in plans]
        print(*parts, *([table(*scaling(comparisons))] if len(plans) > 1 else []), sep="\n\n\n")
    gc.freeze()  # or the interpreter would look through it all for garbage as it exits
    return 0
