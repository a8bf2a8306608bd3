"""Print how a trained or pretrained model goes on from a prompt."""

import argparse
import itertools
import sys
from pathlib import Path

import msgspec

from ...engine.util.toml import convert
from ...models import from_pretrained
from ...models.pretrained import locate
from ..config import Sample, Train
from ..data.sampling import Draw
from ..data.tokenizer import Subwords, Tokenizer
from ..devices import add_device_argument, use_device
from ..errors import CommandError
from ..training.build import language_model
from ..training.load import add_step_argument, trained_model
from ..training.progress import encodable, printable
from ..training.run_folder import RunFolder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s DIR [--prompt TEXT] [--chat] [--length N] [--temperature T] [--top-k K] [OPTIONS]"
    )
    parser.add_argument("model", metavar="DIR", help="a run's folder, or a pretrained model's folder or name")
    parser.add_argument(
        "--prompt", metavar="TEXT", help="this and the next four default to the run's [sample]"
    )
    parser.add_argument(
        "--chat", action=argparse.BooleanOptionalAction, help="answer the prompt as a user's message"
    )
    parser.add_argument("--length", type=int, metavar="N", help="the most tokens to write")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 always takes the likeliest token")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw among the K likeliest; 0 is among all")
    parser.add_argument("--seed", type=int, metavar="N", help="default: the run's train.seed, or 0")
    add_step_argument(parser)
    add_device_argument(parser)


def execute(arguments: argparse.Namespace) -> int:
    given = {key: value for key in Sample.__struct_fields__ if (value := getattr(arguments, key)) is not None}
    try:
        given.get("prompt", "").encode()
    except UnicodeEncodeError:
        raise CommandError("--prompt isn't UTF-8 text") from None
    convert(given, Sample, "the flags")
    if arguments.seed is not None:
        convert({"seed": arguments.seed}, Train, "the flags")

    device = use_device(arguments.device)
    tokenizer: Tokenizer
    if (folder := RunFolder(Path(arguments.model))).config.exists():
        job, model, _ = trained_model(folder, choice=arguments.step)
        tokenizer, sample, seed = folder.tokenizer(job), job.sample, job.train.seed
    elif arguments.step:
        raise CommandError(f"--step: {arguments.model} is no folder of `autopar train`")
    else:
        source = locate(arguments.model)
        model = language_model(from_pretrained(source), arguments.model)
        tokenizer, sample, seed = Subwords(source), Sample(), 0
    sample = msgspec.structs.replace(sample, **given)
    draw = Draw.of(sample, tokenizer)  # if it is refused, nothing is printed
    print(device, file=sys.stderr)
    tokens = draw.tokens(model, sample, seed if arguments.seed is None else arguments.seed)
    for chunk in itertools.chain([sample.prompt], draw.text(tokens, sample, tokenizer), "\n"):
        print(
            encodable(printable(chunk) if sys.stdout.isatty() else chunk, sys.stdout.encoding),
            end="",
            flush=True,
        )
    return 0
