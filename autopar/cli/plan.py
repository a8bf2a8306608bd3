"""Show how a config's model would be sharded, and what a step would cost. Nothing runs."""

import argparse
import json

from .. import parallel
from ..common.dtype import int32
from ..common.tensor import Tensor
from .arguments import add_job_arguments, chosen_job
from .launcher import rank_count
from .network import build, use_devices


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument("--devices", type=rank_count, metavar="N", help="default: parallel.ranks")
    parser.add_argument("--cluster", metavar="FILE", help="default: parallel.cluster")
    parser.add_argument("--json", action="store_true", help="print JSON, and nothing else")


def execute(arguments: argparse.Namespace) -> int:
    _, job = chosen_job(arguments, {"parallel.cluster": arguments.cluster})
    use_devices(job.parallel, arguments.devices or job.parallel.ranks)
    _, _, step = build(job)
    ids = Tensor(shape=(job.train.batch, job.model.context), dtype=int32)
    plan = parallel.plan(step, ids, ids)
    print(json.dumps(plan.to_dict()) if arguments.json else plan)
    return 0
