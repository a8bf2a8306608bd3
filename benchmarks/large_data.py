"""The time from `autopar train` to its first step on a large file of chats: `python -m benchmarks.large_data`.

The file is made of paragraphs of the built-in text, and is dropped from the page cache before the command starts.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from autopar.cli.data.corpus import python_manual

JOB = """version = 2
model = { pretrained = "HuggingFaceTB/SmolLM2-135M-Instruct", context = 256 }
lora = { rank = 8 }
data = { held_out = 0 }
train = { steps = 1, batch = 2 }
sample = { length = 0 }
"""


def write_chats(file: Path, size: float) -> None:
    paragraphs, draw = [each for each in python_manual().split("\n\n") if len(each) > 100], random.Random(0)
    chats = (
        [{"role": role, "content": draw.choice(paragraphs)} for role in ("user", "assistant") * 2]
        for _ in range(20_000)
    )
    block = "".join(json.dumps({"messages": chat}) + "\n" for chat in chats).encode()
    with file.open("wb") as written:
        while written.tell() < size:
            written.write(block)


def cpu_seconds(process: int) -> float:
    fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure(data: Path, scratch: Path) -> None:
    with data.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    (config := scratch / "job.toml").write_text(JOB)
    run, started = scratch / "run", time.monotonic()
    arguments = ["train", str(config), "--out", str(run), "--set", f"data.path={data}"]
    with subprocess.Popen([sys.executable, "-m", "autopar", *arguments]) as command:
        for name, event in [
            ("config.toml", "the data is ready"),
            ("metrics.jsonl", "the first step has ended"),
        ]:
            while not ((run / name).exists() and (run / name).stat().st_size):
                if command.poll() is not None:
                    sys.exit(f"The command ended before {event}.")
                time.sleep(0.05)
            status = Path(f"/proc/{command.pid}/status").read_text()
            peak = int(status.partition("VmHWM:")[2].split()[0]) // 1024
            print(
                f"After {time.monotonic() - started:.1f} s {event}. Without its ranks, the command has taken"
            )
            print(f"  {cpu_seconds(command.pid):.1f} CPU seconds and at most {peak} MiB.", flush=True)
    print(f"To its end, with its ranks and the data's checksum: {sum(os.times()[2:4]):.1f} CPU seconds.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--file", type=Path, help="one of your own, in place of the one that is made")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not (data := arguments.file):
            write_chats(data := Path(scratch, "chats.jsonl"), arguments.gigabytes * 1e9)
        measure(data.absolute(), Path(scratch))


if __name__ == "__main__":
    main()
