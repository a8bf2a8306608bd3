"""Write-then-rename, so that a reader sees the old file or the whole new one."""

import contextlib
import functools
import os
import secrets
from collections.abc import Iterable
from pathlib import Path


def write_atomically(
    path: Path,
    chunks: Iterable[bytes | memoryview],
    *,
    draft: Path | None = None,
    fsync: bool = False,
    mode: int = 0o666,
) -> None:
    """Replace `path` by a file of these chunks, creating its folder if needed. A failure leaves no temporary file.

    `draft` names the temporary file, for callers that clean up after killed processes.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft or path.with_name(f".autopar-{secrets.token_hex(8)}.part")
    try:
        with open(draft, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            file.writelines(chunks)
            if fsync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
