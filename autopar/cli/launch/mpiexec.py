"""Finding the mpiexec that matches the library which mpi4py will load, and building its command line."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ..errors import CommandError
from .hosts import Hosts

_FORWARDED = ("AUTOPAR_", "HF_", "LD_LIBRARY_PATH", "MKL_", "MPI4PY_", "OMP_", "OPENBLAS_", "PATH", "PYTHON")
"""Prefixes of the environment variables that Open MPI is told to forward. MPICH forwards them all."""


def launcher_for(ranks: int, hosts: Hosts) -> list[str]:
    """The mpiexec command line, to be followed by the program that each rank runs."""
    mpiexec = _find_mpiexec()
    listed = ",".join(f"{name}:{count}" for name, count in hosts.items())
    if not _is_open_mpi(mpiexec):
        return [mpiexec, "-n", str(ranks), *(["-hosts", listed] if hosts else [])]
    forwarded = [word for name in os.environ if name.startswith(_FORWARDED) for word in ("-x", name)]
    # As MPICH does: each rank takes its own cores, there may be more ranks than cores, and root is a user.
    options = ["--bind-to", "none", "--oversubscribe", "--allow-run-as-root"]
    return [mpiexec, "-n", str(ranks), *options, *forwarded, *(["--host", listed] if hosts else [])]


def _find_mpiexec() -> str:
    """The mpiexec beside the library that mpi4py loads: MPI4PY_LIBMPI's, the Python environment's, or the site's."""
    library = os.environ.get("MPI4PY_LIBMPI")
    prefix = Path(library).parent.parent if library else Path(sys.prefix)
    if prefix.is_absolute() and (beside := shutil.which("mpiexec", path=prefix / "bin")):
        return beside
    for wheel in () if library else importlib.metadata.distributions(name="mpich"):  # such as `pip --user`'s
        for file in wheel.files or ():
            if file.name == "mpiexec":
                return str(Path(file.locate()).resolve())
    if found := shutil.which("mpiexec"):
        return found
    raise CommandError("there is no MPI here. Run `pip install mpich`, or put your site's mpiexec on PATH.")


def _is_open_mpi(mpiexec: str) -> bool:
    output = subprocess.run([mpiexec, "--version"], stdin=subprocess.DEVNULL, capture_output=True).stdout
    return b"Open MPI" in output or b"OpenRTE" in output
