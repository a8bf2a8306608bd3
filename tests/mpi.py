"""Runs scripts under a real `mpirun`. MPI stays out of pytest's own process, which one abort would end."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]

# So that the tests also run in an environment that has Open MPI in place of MPICH.
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def run_ranks(ranks, script, *args, timeout=120, check=True, env=None, prefix=()):
    """Run `script`, a Path or source text, on so many ranks; with None, in one plain process.

    Gives a CompletedProcess with text output. A job that outlasts `timeout` is ended and fails the test, as
    does, with `check`, a status other than 0. `prefix` is a command that runs the launcher.
    """
    program = [str(script)] if isinstance(script, Path) else ["-c", textwrap.dedent(script)]
    launcher = [] if ranks is None else ["mpirun", "-n", str(ranks)]
    environment = {
        **os.environ,
        **_OPEN_MPI,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
        **(env or {}),
    }
    command = [*prefix, *launcher, sys.executable, *program, *map(str, args)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes) as job:
        try:
            out, err = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGKILL)
            out, err = job.communicate()
            raise AssertionError(f"the job still ran after {timeout} s\n{out}\n{err}") from None
    assert not check or job.returncode == 0, f"status {job.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(command, job.returncode, out, err)
