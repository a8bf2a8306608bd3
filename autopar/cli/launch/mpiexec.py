"""Which MPI's launcher belongs to the library that mpi4py will load, and how to call it."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ..errors import CommandError
from .hosts import Hosts

_PASSED_ON = ("AUTOPAR_", "HF_", "LD_LIBRARY_PATH", "MKL_", "MPI4PY_", "OMP_", "OPENBLAS_", "PATH", "PYTHON")
"""How the variables begin that Open MPI is told to give other hosts. MPICH gives them all."""


def launcher_for(ranks: int, hosts: Hosts) -> list[str]:
    """The words that start what follows them on each rank."""
    mpiexec = _find_mpiexec()
    listed = ",".join(f"{name}:{count}" for name, count in hosts.items())
    if not _is_open_mpi(mpiexec):
        return [mpiexec, "-n", str(ranks), *(["-hosts", listed] if hosts else [])]
    passed_on = [word for name in os.environ if name.startswith(_PASSED_ON) for word in ("-x", name)]
    # As MPICH does: each rank takes its own cores, there may be more ranks than cores, and root is a user.
    manners = ["--bind-to", "none", "--oversubscribe", "--allow-run-as-root"]
    return [mpiexec, "-n", str(ranks), *manners, *passed_on, *(["--host", listed] if hosts else [])]


def _find_mpiexec() -> str:
    """mpi4py loads the library that its variable names, or else one in Python's environment, or the site's."""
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
    said = subprocess.run([mpiexec, "--version"], stdin=subprocess.DEVNULL, capture_output=True).stdout
    return b"Open MPI" in said or b"OpenRTE" in said
