"""LoRA on tool-calling chats, beside the same steps in transformers and PEFT: `python -m benchmarks.finetuning_parity`.

`autopar train` reads a Parquet file and packs its chats, on two ranks. transformers tokenizes the chats itself, and
takes each one alone. Both start from one adapter of PEFT's. Then PEFT loads the adapter that `autopar export` wrote.
"""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import pyarrow.parquet
import torch
import transformers

from autopar.cli import main as autopar
from autopar.cli.config import load_job
from autopar.cli.training.preparation import PreparedData
from autopar.cli.training.run_folder import RunFolder

RATE, BETAS, CLIP_NORM, WEIGHT_DECAY = 1e-3, (0.9, 0.95), 1.0, 0.1

TEMPLATE = """\
{% if tools %}{{ '<|im_start|>system\\nTools: ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{% for message in messages %}
{{ '<|im_start|>' + message.role + '\\n' -}}
{% if message.role == 'assistant' %}
{% generation %}
{{ (message.tool_calls[0].function | tojson if message.tool_calls else message.content) + '<|im_end|>' -}}
{% endgeneration %}
{% else %}
{{ message.content + '<|im_end|>' -}}
{% endif %}
{{ '\\n' -}}
{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
"""ChatML with tools, which SmolLM2's own template leaves out."""


class Example(NamedTuple):
    ids: list[int]
    counts: list[int]


class Comparison(NamedTuple):
    """Each pair is autopar's figures, and then those of transformers and PEFT."""

    run: RunFolder
    losses: tuple[list[float], list[float]]
    gradient_norms: tuple[list[float], list[float]]
    held_out_losses: tuple[float, float]
    exported_loss: float
    """The held-out loss in PEFT, with the adapter that autopar exported."""
    most_chats_in_a_step: int


def chats() -> list[dict[str, Any]]:
    def chat(city: str, degrees: int) -> dict[str, Any]:
        call = {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
        messages = [
            {"role": "user", "content": f"Is it warm in {city}?"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": f"{degrees} °C"},
            {"role": "assistant", "content": f"{'Yes' if degrees > 18 else 'No'}, it is {degrees} °C."},
        ]
        return {"messages": messages[: 2 if degrees % 3 else 4], "tools": [{"name": "weather"}]}

    cities = ["Zürich", "São Paulo", "Xi'an", "Oslo", "Kraków", "<unknown>", "Quito"]
    return [chat(city, degrees) for city, degrees in zip(itertools.cycle(cities), range(-4, 32))]


def examples_in(batch: tuple[np.ndarray, ...], known: list[Example]) -> Iterator[Example]:
    """The chats of autopar's packed rows, as transformers tokenized them."""
    for ids, labels, segments in zip(*batch, strict=True):
        for segment in np.unique(segments[labels >= 0]):
            end = np.flatnonzero((segments == segment) & (labels >= 0))[-1]
            tokens = [*ids[np.argmax(segments == segment) : end + 1], labels[end]]
            yield next(
                example
                for example in known
                if example.ids[: np.flatnonzero(example.counts)[-1] + 1] == tokens
            )


def mean_loss(model: Any, examples: list[Example]) -> float:
    """The mean over the assistant's tokens. Its gradient is added up too, unless that is turned off."""
    total, count = 0.0, sum(sum(example.counts) for example in examples)
    for example in examples:
        ids = torch.tensor([example.ids])
        labels = ids.where(torch.tensor([example.counts]).bool(), -100)
        loss = model(input_ids=ids, labels=labels, num_items_in_batch=count).loss
        if loss.requires_grad:
            loss.backward()
        total += loss.item()
    return total


def _require(status: int | None) -> None:
    if status:
        sys.exit(status)


def compare(name: str, folder: Path, steps: int, context: int, changes: tuple[str, ...] = ()) -> Comparison:
    def load() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    torch.manual_seed(0)
    model = peft.get_peft_model(load(), peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    model.save_pretrained(folder / "start")
    training, held_out = chats()[:-4], chats()[-4:]
    for file, records in (("train", training), ("held-out", held_out)):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / f"{file}.parquet")
    (folder / "tools.jinja").write_text(TEMPLATE)
    (folder / "job.toml").write_text(f"""
        version = 2
        model = {{pretrained = {json.dumps(name)}, context = {context}, dtype = "float32"}}
        lora.adapter = "start"
        data = {{path = "train.parquet", eval_path = "held-out.parquet", chat_template = "tools.jinja"}}
        sample.length = 0
        [train]
        steps = {steps}
        batch = 2
        learning_rate = {RATE}
        warmup_steps = 0
        decay = "none"
        beta1 = {BETAS[0]}
        beta2 = {BETAS[1]}
        clip_norm = {CLIP_NORM}
        weight_decay = {WEIGHT_DECAY}
    """)
    run = RunFolder(folder / "run")
    _require(
        autopar(
            ["train", str(folder / "job.toml"), "--out", str(run.path), "--set", "parallel.ranks=2", *changes]
        )
    )
    _require(autopar(["export", str(run.path), str(folder / "adapter"), "--adapter", "--step", "last"]))

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def tokenized(chat: dict[str, Any]) -> Example:
        options = {"chat_template": TEMPLATE, "return_dict": True, "return_assistant_tokens_mask": True}
        encoded = tokenizer.apply_chat_template(chat["messages"], chat["tools"], **options)
        return Example(encoded["input_ids"], encoded["assistant_masks"])

    (folder / "order").mkdir()
    order, known = (
        PreparedData(load_job(run.config), RunFolder(folder / "order")).data,
        list(map(tokenized, training)),
    )
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, losses, norms = torch.optim.AdamW(weights, RATE, BETAS, weight_decay=WEIGHT_DECAY), [], []
    batches = [list(examples_in(order.training_batch(step), known)) for step in range(1, steps + 1)]
    for batch in batches:
        optimizer.zero_grad()
        losses.append(mean_loss(model, batch))
        norms.append(torch.nn.utils.clip_grad_norm_(weights, CLIP_NORM).item())
        optimizer.step()
    with torch.no_grad():
        exported = peft.PeftModel.from_pretrained(load(), folder / "adapter")
        theirs, exported_loss = (
            mean_loss(each, list(map(tokenized, held_out))) for each in (model, exported)
        )
    ours = [json.loads(line) for line in run.metrics.read_text().splitlines()]
    return Comparison(
        run,
        ([line["loss"] for line in ours], losses),
        ([line["gradient_norm"] for line in ours], norms),
        (ours[-1]["eval_loss"], theirs),
        exported_loss,
        max(map(len, batches)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetuning_parity", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--context", type=int, default=128)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        found = compare(arguments.model, Path(folder), arguments.steps, arguments.context)
    rows = [
        *((f"step {step}", *pair) for step, pair in enumerate(zip(*found.losses, strict=True), 1)),
        ("held out", *found.held_out_losses),
        ("held out, autopar's adapter in PEFT", found.held_out_losses[0], found.exported_loss),
    ]
    print("| loss | autopar | transformers and PEFT |\n|---|--:|--:|")
    print(*(f"| {name} | {ours:.6f} | {theirs:.6f} |" for name, ours, theirs in rows), sep="\n")
    if not np.allclose(*np.transpose([row[1:] for row in rows]), rtol=1e-4):
        sys.exit("the losses differ")


if __name__ == "__main__":
    main()
