"""The record of what a run reads besides its checkpoints, by which a change to any of it is refused."""

import contextlib
import datetime
import zlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ...engine.util.toml import read_toml
from ...models.pretrained import locate, weight_files
from ..config import JobConfig, has_frozen_weights, paths_in
from ..data.files import evaluation_files, training_files
from ..data.token_file import VERSION as INDEX_VERSION
from ..data.token_file import Index, Part
from ..errors import CommandError
from .run_folder import RunFolder

VERSION = 2


class _Inputs(msgspec.Struct, omit_defaults=True):
    """For each, its size and CRC-32, or "" if the run has none. That of streamed data is added when it is known."""

    version: int
    data: str = ""
    tokens: str = ""
    """Only in version 1, when the token file had no index."""
    frozen_weights: str = ""


def _fingerprint(paths: Iterable[Path]) -> str:
    size = crc = 0
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return f"{size}:{crc:08x}" if size else ""


def _of_data(job: JobConfig) -> str:
    with contextlib.suppress(CommandError):  # the files are gone
        return _fingerprint(training_files(job.data) + evaluation_files(job.data))
    return ""


def _of_frozen_weights(job: JobConfig) -> str:
    model = job.model
    return _fingerprint(
        weight_files(locate(model.pretrained, model.revision or None)) if has_frozen_weights(job) else []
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
            f"{' or '.join(paths_in(job.data.path) + paths_in(job.data.eval_path))} has changed since the run in "
            f"{folder.path} began. Put the earlier data back, or start a new run."
        )


def has_data_checksum(folder: RunFolder) -> bool:
    return bool((recorded := _recorded(folder)) and recorded.data)


def record(job: JobConfig, folder: RunFolder, with_data: bool) -> None:
    """Write the record if the run has none, and `with_data`, add the data's checksum if it lacks that."""
    inputs = _recorded(folder) or _Inputs(VERSION, frozen_weights=_of_frozen_weights(job))
    inputs.data = inputs.data or (_of_data(job) if with_data else "")
    folder.write(folder.inputs, [msgspec.json.encode(inputs), b"\n"])


def index_of_old_run(folder: RunFolder) -> Index | None:
    """The index of a token file that was written whole, by a release that kept none."""
    if recorded := _recorded(folder):
        tokens = recorded.tokens
    else:
        is_old = folder.config.exists() and read_toml(folder.config).get("version") == 1
        tokens = _fingerprint([folder.tokens]) if folder.tokens.exists() and is_old else ""
    if not tokens:
        return None
    size, _, crc = tokens.partition(":")
    began = datetime.datetime.fromtimestamp(folder.config.stat().st_mtime)
    return Index(INDEX_VERSION, began, False, [Part(0, 0), Part(int(size), int(crc, 16))], is_complete=True)
