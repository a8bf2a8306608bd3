"""Write a run's model as a folder in Hugging Face's format, with any LoRA merged, or the adapter alone."""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from ...models import GPT, Llama, save_adapter
from ...models.adapters import ADAPTER_CONFIG
from ...models.exporting import config_of, stored_weights, write_config, write_weights
from ...models.lora import merged_weights
from ...models.pretrained import read_json
from ..config import JobConfig
from ..data.tokenizer import Bytes
from ..errors import CommandError
from ..training.load import add_step_argument, trained_model
from ..training.run_folder import RunFolder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DIR OUT [--adapter] [--dtype DTYPE] [--step N|best|last]"
    parser.add_argument("run", type=Path, metavar="DIR", help="a folder of `autopar train`")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    add_step_argument(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--adapter", action="store_true", help="write only the LoRA adapter, for PEFT")
    form.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="default: float32. 16 bits halve the files, but round small updates away",
    )


def _write_json(file: Path, table: dict[str, Any]) -> None:
    file.write_text(json.dumps(table, indent=2) + "\n")


def _write_byte_tokenizer(folder: Path) -> None:
    """Write a tokenizer whose token ids are the bytes. The format spells each byte as a visible character."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or chr(byte) == " "]
    spellings = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    by_byte = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    model = {"type": "BPE", "vocab": spellings, "merges": []}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": by_byte,
        "decoder": by_byte,
        "model": model,
    }
    _write_json(folder / "tokenizer.json", tokenizer)
    _write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})


def _write_model(job: JobConfig, model: GPT | Llama, run: RunFolder, folder: Path) -> None:
    if job.model.pretrained:
        shutil.copytree(run.pretrained, folder)
        config, weights = read_json(folder / "config.json"), merged_weights(model)
    else:
        folder.mkdir()
        _write_byte_tokenizer(folder)
        config = config_of(model) | {"bos_token_id": None, "eos_token_id": Bytes.end}
        weights = stored_weights(model)
    write_config(folder, config, job.model.dtype)
    write_weights(folder, weights)


def _write_adapter(job: JobConfig, model: GPT | Llama, run: RunFolder, folder: Path) -> None:
    if not job.lora.rank:
        raise CommandError(f"--adapter: the run in {run.path} trained every weight, so it has no adapter")
    # Beside a config.json, transformers would look for the base model's weights too.
    shutil.copytree(run.pretrained, folder, ignore=shutil.ignore_patterns("config.json"))
    save_adapter(model, folder, job.model.pretrained, job.model.revision or None)


def execute(arguments: argparse.Namespace) -> int:
    run, out = RunFolder(arguments.run), arguments.out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CommandError(f"{arguments.out} exists, and nothing is overwritten. Give a new or empty folder.")
    job, model, step = trained_model(run, arguments.dtype or "float32", arguments.step)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        folder = Path(scratch, "model")
        (_write_adapter if arguments.adapter else _write_model)(job, model, run, folder)
        if out.exists():  # it may be someone's working directory, so it stays
            for file in sorted(
                folder.iterdir(), key=lambda file: file.name in ("config.json", ADAPTER_CONFIG)
            ):
                shutil.move(file, out)
        else:
            os.rename(folder, out)
    print(f"Wrote the {'adapter' if arguments.adapter else 'model'} after step {step} to {arguments.out}")
    return 0
