"""The record of what a run reads besides its checkpoints, by which a change to any of it is refused."""

import zlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ...models.pretrained import locate, weight_files
from ..config import JobConfig
from ..errors import CommandError
from .run_folder import RunFolder

VERSION = 1


class _Inputs(msgspec.Struct):
    """For each, its size and CRC-32, or "" if the run has none."""

    version: int
    data: str = ""
    tokens: str = ""
    frozen_weights: str = ""


def _fingerprint(paths: Iterable[Path]) -> str:
    size = crc = 0
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return f"{size}:{crc:08x}" if size else ""


def _of_data(job: JobConfig) -> str:
    return _fingerprint(filter(Path.is_file, [Path(job.data.path)]))


def _of_frozen_weights(job: JobConfig) -> str:
    """With LoRA the checkpoints lack the pretrained weights."""
    model = job.model
    return _fingerprint(
        weight_files(locate(model.pretrained, model.revision or None)) if job.lora.rank else []
    )


def _recorded(folder: RunFolder) -> _Inputs | None:
    if not folder.inputs.exists():
        return None
    try:
        inputs = msgspec.json.decode(folder.inputs.read_bytes(), type=_Inputs)
    except msgspec.DecodeError as error:
        raise CommandError(f"{folder.inputs} is damaged: {error}. Copy it again, or remove it.") from None
    if inputs.version > VERSION:
        raise CommandError(
            f"{folder.inputs}: version {inputs.version} is newer than this release reads. Upgrade autopar."
        )
    return inputs


def require_same_weights(job: JobConfig, folder: RunFolder) -> None:
    if (recorded := _recorded(folder)) and recorded.frozen_weights != _of_frozen_weights(job):
        raise CommandError(
            f"model.pretrained: the weights in {job.model.pretrained} aren't those that the run in "
            f"{folder.path} adapted. Put those back."
        )


def require_same_data(job: JobConfig, folder: RunFolder) -> None:
    """The file may be gone, since a stopped run has its tokens."""
    if (recorded := _recorded(folder)) and recorded.data and _of_data(job) not in ("", recorded.data):
        raise CommandError(
            f"data.path: {job.data.path} has changed since the run in {folder.path} began. "
            "Put the earlier file back, or start a new run."
        )


def record_or_check_tokens(job: JobConfig, folder: RunFolder, are_new: bool) -> None:
    """Write the record if the run has none, and otherwise compare the token file with it."""
    tokens = _fingerprint([folder.tokens])
    if not (recorded := _recorded(folder)):
        inputs = _Inputs(VERSION, _of_data(job), tokens, _of_frozen_weights(job))
        folder.write(folder.inputs, [msgspec.json.encode(inputs), b"\n"])
    elif recorded.tokens != tokens and are_new:
        folder.tokens.unlink()
        raise CommandError(
            f"data.path: {job.data.path or 'the built-in text'} no longer gives the tokens of the run in "
            f"{folder.path}. Use the versions of Python and of the tokenizer that it began with."
        )
    elif recorded.tokens != tokens:
        raise CommandError(
            f"{folder.tokens} is damaged or cut short. Remove it, and --resume makes it again."
        )
