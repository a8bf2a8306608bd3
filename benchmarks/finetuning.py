"""Fine-tuning distilgpt2 on two cores, beside transformers with PyTorch: `python -m benchmarks.finetuning`.

The job is configs/finetune-gpt2.toml at a constant rate: float32, every weight trained, clipping, AdamW, no dropout.
`--set` changes it, as to another model or, with `lora.rank=8`, to LoRA beside PEFT's. With
`model.dtype=bfloat16` PyTorch runs under autocast.
All contenders get the same batches, must give the same losses, and take turns. A turn is two steps, of which the
second is timed: the first refills the caches, while the previous contender's threads fall asleep.
"""

import argparse
import contextlib
import json
import sys

import numpy as np

from .contenders import AUTOPAR, COMPILED, EAGER, TWO_RANKS, Contender
from .jobs import serving

CONTENDERS = [
    TWO_RANKS,
    AUTOPAR._replace(name="autopar, 2 threads", threads=2),
    EAGER._replace(name="transformers, 2 threads, tuned malloc", threads=2),
    EAGER._replace(name="transformers, 2 threads", threads=2, tunes_malloc=False),
    COMPILED._replace(name="transformers, 2 threads, compiled", threads=2),
]


def compare(contenders: list[Contender], changes: list[str], turns: int) -> None:
    with contextlib.ExitStack() as stack:
        players = []
        for contender in contenders:
            arguments = ["benchmarks.finetuning_rank", json.dumps(contender), json.dumps(changes)]
            players.append(
                stack.enter_context(
                    serving(arguments, contender.ranks, contender.threads, contender.variables)
                )
            )
        reports = []
        for step in range(1, 2 * turns, 2):
            reports.append([np.transpose([ask("step", step - 1), ask("step", step)][-1]) for ask in players])
            losses = [report[0].mean() for report in reports[-1]]
            if not np.allclose(losses, losses[0], rtol=1e-2 if "model.dtype=bfloat16" in changes else 1e-3):
                sys.exit(f"the losses of step {step + 1} differ: {losses}")
    print(f"| {'contender':37} | tokens/s | of the first's | peak MiB, all ranks |\n|{'-' * 39}|--:|--:|--:|")
    rates = np.median([[report[1].min() for report in step] for step in reports], axis=0)
    for contender, rate, last in zip(contenders, rates, reports[-1], strict=True):
        print(f"| {contender.name:37} | {rate:8.0f} | {rate / rates[0]:14.2f} | {last[2].sum():19.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetuning", description=__doc__)
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="as in train.batch=8")
    parser.add_argument("--only", nargs="+", type=int, choices=range(len(CONTENDERS)), help="rows, from 0")
    arguments = parser.parse_args()
    chosen = [CONTENDERS[row] for row in arguments.only or range(len(CONTENDERS))]
    compare(chosen, arguments.set, arguments.turns)


if __name__ == "__main__":
    main()
