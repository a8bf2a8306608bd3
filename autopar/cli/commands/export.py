"""Write a run's model as a folder in Hugging Face's format, with any LoRA merged into the weights."""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from ...models.exporting import config_of, stored_weights, write_weights
from ...models.lora import merged_weights
from ...models.pretrained import read_json
from ..data.tokenizer import Bytes
from ..errors import CommandError
from ..training.load import trained_model
from ..training.run_folder import RunFolder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DIR OUT [--dtype DTYPE]"
    parser.add_argument("run", type=Path, metavar="DIR", help="a folder of `autopar train`")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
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


def execute(arguments: argparse.Namespace) -> int:
    run, out = RunFolder(arguments.run), arguments.out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CommandError(f"{arguments.out} exists, and nothing is overwritten. Give a new or empty folder.")
    job, model, step = trained_model(run, arguments.dtype)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        folder = Path(scratch, "model")
        if job.model.pretrained:
            shutil.copytree(run.pretrained, folder)
            config, weights = read_json(folder / "config.json"), merged_weights(model)
        else:
            folder.mkdir()
            _write_byte_tokenizer(folder)
            config = config_of(model) | {"bos_token_id": None, "eos_token_id": Bytes.end}
            weights = stored_weights(model)
        # Readers take their precision from here, under one name or the other.
        _write_json(folder / "config.json", config | dict.fromkeys(["dtype", "torch_dtype"], job.model.dtype))
        write_weights(folder, weights)
        if out.exists():  # it may be someone's working directory, so it stays
            for file in sorted(folder.iterdir(), key=lambda file: file.name == "config.json"):
                shutil.move(file, out)
        else:
            os.rename(folder, out)
    print(f"Wrote the model after step {step} to {arguments.out}")
    return 0
