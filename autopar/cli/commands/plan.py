"""Show how a config's model would be sharded, and what a step would cost. Nothing runs."""

import argparse
import gc
import json
import re
from pathlib import Path

from ... import parallel
from ...engine.planner.memory.fitted_plan import DoesNotFit
from ...engine.planner.pipeline.plan import Plan
from ...engine.planner.pipeline.stage_search import StageDoesNotFit
from ...engine.report.comparison import Comparison, scaling
from ...engine.report.html import page
from ...engine.report.overview import DEFAULT_TOKENS, MAX_TOKENS
from ...engine.sharding.cluster import Cluster, load_cluster
from ...engine.sharding.layout import FRAMEWORKS, MAX_DEVICES
from ...engine.util.formatting import table
from ...engine.util.gc import collector_paused
from ..config import JobConfig, best_dtype, with_dtype
from ..errors import CommandError
from ..training.build import abstract_batch, build, description_of, use_devices
from ..training.resolving import completed
from .arguments import add_job_arguments, chosen_job

_MOST_COUNTS = 32


def _device_counts(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch(r"[0-9]{1,9}", part) and 1 <= int(part) <= MAX_DEVICES for part in parts):
        raise argparse.ArgumentTypeError(
            f"takes counts from 1 to {MAX_DEVICES} with commas and no spaces, as in 8,64, but got {text!r}"
        )
    counts = list(dict.fromkeys(map(int, parts)))
    if len(counts) > _MOST_COUNTS:
        raise argparse.ArgumentTypeError(f"takes at most {_MOST_COUNTS} counts, but got {len(counts)}")
    return counts


def _token_count(text: str) -> int:
    found = re.fullmatch(
        r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?) ?([kmbt]?)", re.sub(r"_|,(?=\d{3})", "", text.strip().lower())
    )
    count = float(found[1]) * 1000 ** " kmbt".index(found[2] or " ") if found else 0
    if not 1 <= count <= MAX_TOKENS:
        raise argparse.ArgumentTypeError(
            f"takes a count up to {MAX_TOKENS:.0e}, as in 300B, 15T or 2e12, but got {text!r}"
        )
    return round(count)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s CONFIG [--devices N[,N...]] [--set KEY=VALUE ...] [options]"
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
    parser.add_argument(
        "--for",
        dest="framework",
        choices=FRAMEWORKS,
        help="search only what it can run, and print its settings",
    )
    parser.add_argument(
        "--tokens",
        type=_token_count,
        default=DEFAULT_TOKENS,
        metavar="N",
        help="the run's length, for its GPU-hours. Default: 1T",
    )
    parser.add_argument(
        "--presets",
        action=argparse.BooleanOptionalAction,
        help="compare with the presets. Default: unless a degree is pinned or a framework is named",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the plan as a page")


def _check_page(file: Path, sources: list[Path]) -> None:
    if file.is_dir() or not file.parent.is_dir():
        raise CommandError(f"--html {file}: give a file in a folder that exists")
    if file.exists() and any(map(file.samefile, sources)):
        raise CommandError(f"--html {file}: the page would overwrite a file that the plan is made from")


def _plans(job: JobConfig, counts: list[int], tokens: int, presets: bool) -> list[Comparison]:
    """A plan for each count: the minimum-memory one where none fits. Raises DoesNotFit if none fits at any count."""
    cluster = load_cluster(job.parallel.cluster) if job.parallel.cluster else Cluster()
    _, _, step = build(with_dtype(job, best_dtype(cluster.device)), description_of(job))
    plans, failures = [], {}
    for devices in counts:
        use_devices(job.parallel, devices, job.train.accumulate)
        try:
            plan = parallel.plan(step, *abstract_batch(job), tokens=tokens)
        except DoesNotFit as error:
            least = error.pipeline if isinstance(error, StageDoesNotFit) else Plan.unstaged(error.least)
            plan, failures[devices] = parallel.Plan(least, (), tokens), error
            if len(failures) == len(counts):
                raise failures[max(counts)] from None
        # Now, while the search still has its tables for this count.
        plans.append(plan._comparison if presets else Comparison(plan._report, (), presets=()))
    return plans


@collector_paused
def execute(arguments: argparse.Namespace) -> int:
    config, job = chosen_job(
        arguments, {"parallel.cluster": arguments.cluster, "parallel.framework": arguments.framework}
    )
    job = completed(job)
    if arguments.html:
        _check_page(arguments.html, [config, Path(job.parallel.cluster)])
    pins = job.parallel
    is_pinned = any((pins.data, pins.tensor, pins.context, pins.expert, pins.framework != "any"))
    presets = not is_pinned if arguments.presets is None else arguments.presets
    comparisons = _plans(job, arguments.devices or [pins.ranks], arguments.tokens, presets)
    if arguments.html:
        arguments.html.write_text(page(config.stem, comparisons), encoding="utf-8", errors="replace")
    if arguments.json:
        found = [each.chosen.to_dict() | each.to_dict() for each in comparisons]
        print(json.dumps(found if len(found) > 1 else found[0]))
    else:
        parts = [f"{each.chosen}\n\n{each}" if presets else str(each.chosen) for each in comparisons]
        print(*parts, *([table(*scaling(comparisons))] if len(parts) > 1 else []), sep="\n\n\n")
    gc.freeze()  # or the interpreter would look through it all for garbage as it exits
    return 0
