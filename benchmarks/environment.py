"""The environment variables that put the peers at their best, and that hold every side to AVX2."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

AVX2 = {
    "AUTOPAR_MAX_ISA": "avx2",  # the peak's loop too
    "ATEN_CPU_CAPABILITY": "avx2",  # Inductor's vectors too
    "TORCHINDUCTOR_CPP_MARCH": "haswell",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip(),
}

_TUNED_MALLOC = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={16 << 30}"
"""Keeps freed memory, on huge pages. Without it, PyTorch spends much of a step on page faults."""

_INTEL_VENDOR = """
int mkl_serv_intel_cpu(void) { return 1; }
int mkl_serv_intel_cpu_true(void) { return 1; }
int mkl_serv_cpuiszen(void) { return 0; }
"""


def for_peer(tunes_malloc: bool = True) -> dict[str, str]:
    return _fastest_mkl() | ({"GLIBC_TUNABLES": _TUNED_MALLOC} if tunes_malloc else {})


@functools.cache
def _fastest_mkl() -> dict[str, str]:
    """On AMD's CPUs, preloads a library that has MKL choose its kernels by instruction set, and not by vendor.

    PyTorch's float32 matmuls otherwise run at under half their speed on a Zen 5.
    """
    described = Path("/proc/cpuinfo")
    if not described.exists() or "AuthenticAMD" not in described.read_text():
        return {}
    library = Path(tempfile.mkdtemp(), "intel_vendor.so")
    atexit.register(shutil.rmtree, library.parent)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=_INTEL_VENDOR, text=True, check=True
    )
    return {"LD_PRELOAD": f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()}
