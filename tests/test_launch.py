"""The launch scripts, with a stand-in for Python that records what it is asked, so that nothing is installed."""

import argparse
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from autopar.cli.commands import train
from autopar.cli.launch.hosts import chosen_hosts

ROOT = Path(__file__).parents[1]

PYTHON = """#!/bin/bash
case "$1 $2" in
    "-c "*) exit "${TOO_OLD:-0}" ;;
    "-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
    "-m pip") [[ $3 == --version ]] && exit ; echo "pip ${*:6}" >>"$CALLS"; exit "${PIP_STATUS:-0}" ;;
    *) printf '%s\\n' "$PWD" "$@" ;;
esac
"""


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "my checkout"
    shutil.copytree(ROOT / "launch", folder / "launch")
    shutil.copy(ROOT / "pyproject.toml", folder)
    return folder


@pytest.fixture
def launch(checkout, tmp_path):
    python, calls = tmp_path / "python", tmp_path / "calls"
    python.write_text(PYTHON)
    python.chmod(0o755)

    def run(script, *args, **variables):
        """The finished script, and the installs that it asked for."""
        calls.write_text("")
        environment = {"PATH": os.environ["PATH"], "PYTHON": str(python), "CALLS": str(calls), **variables}
        command = [checkout / "launch" / script, *args]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60
        )
        return result, calls.read_text().splitlines()

    return run


def test_training_stays_in_the_callers_folder_and_gets_its_arguments(launch, tmp_path):
    result, installs = launch("train.sh", "my job.toml", "--set", "a=b c")
    assert installs == ["pip --editable ."]
    folder, *args = result.stdout.splitlines()
    assert tmp_path.samefile(folder)
    assert args[-5:] == ["autopar", "train", "my job.toml", "--set", "a=b c"]


def test_the_set_up_is_redone_only_when_the_project_changes(launch, checkout):
    assert launch("test.sh")[1] == ["pip --editable .[dev]"]
    assert launch("test.sh")[1] == launch("train.sh")[1] == []
    (checkout / "pyproject.toml").write_text("# changed")
    assert launch("train.sh")[1] == ["pip --editable ."]
    assert launch("test.sh")[1] == ["pip --editable .[dev]"]


def test_an_interrupted_set_up_is_mended(launch):
    result, _ = launch("train.sh", PIP_STATUS="130")
    assert (result.returncode, result.stdout) == (130, "")
    assert launch("train.sh")[1] == ["pip --force-reinstall --editable ."]


def test_an_old_python_is_refused(launch):
    result, installs = launch("train.sh", TOO_OLD="1")
    assert (result.returncode, installs) == (1, [])
    assert "needs Python 3.11 or later" in result.stderr


@pytest.mark.parametrize(
    "tasks",
    [
        {"NTASKS": "16"},
        {"TASKS_PER_NODE": "8(x2)"},
        {"TASKS_PER_NODE": "8,8"},
        {"NTASKS_PER_NODE": "8", "JOB_NUM_NODES": "2"},
    ],
)
def test_slurm_gives_the_hosts_and_the_ranks(launch, checkout, tmp_path, tasks):
    (scontrol := tmp_path / "scontrol").write_text('#!/bin/sh\n[ "$3" = "n[1-2]" ] && printf "n1\\nn2\\n"')
    scontrol.chmod(0o755)
    job = {"SUBMIT_DIR": str(checkout), "JOB_NODELIST": "n[1-2]", "JOB_ID": "7", **tasks}
    variables = {f"SLURM_{name}": value for name, value in job.items()}
    result, _ = launch("slurm.sh", "my job.toml", PATH=f"{tmp_path}:{os.environ['PATH']}", **variables)
    train.configure(parser := argparse.ArgumentParser())
    arguments = parser.parse_args(result.stdout.splitlines()[5:])
    assert chosen_hosts(arguments, arguments.ranks) == {"n1": 8, "n2": 8}
    assert (arguments.config, str(arguments.out), arguments.resume) == ("my job.toml", "runs/slurm-7", True)


@pytest.mark.parametrize(("status", "extra"), [(0, "[gpu]"), (9, "")])
def test_training_installs_the_gpu_extra_on_a_host_with_a_gpu(launch, tmp_path, status, extra):
    (tool := tmp_path / "tools/nvidia-smi").parent.mkdir()
    tool.write_text(f"#!/bin/bash\nexit {status}\n")
    tool.chmod(0o755)
    _, installs = launch("train.sh", PATH=f"{tool.parent}:{os.environ['PATH']}")
    assert installs == [f"pip --editable .{extra}"]
