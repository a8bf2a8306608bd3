"""The target CPU, as the generators see it: vector width, registers and cache size."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import llvmlite.binding as llvm

_L2_SIZE_FILE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")


@dataclass(frozen=True)
class Target:
    """A CPU to tune for. Code for any Target runs on any CPU, since LLVM splits or widens vectors."""

    vector_bytes: int
    registers: int
    block_bytes: int
    """How much of a matmul's operand to keep in the L2 cache."""


AVX512 = Target(vector_bytes=64, registers=32, block_bytes=512 << 10)
AVX2 = Target(vector_bytes=32, registers=16, block_bytes=256 << 10)
NEON = Target(vector_bytes=16, registers=32, block_bytes=256 << 10)
SSE = Target(vector_bytes=16, registers=16, block_bytes=128 << 10)


@functools.cache
def host() -> Target:
    target = _by_instructions()
    try:
        cache_bytes = int(_L2_SIZE_FILE.read_text().rstrip("K\n")) << 10
    except (OSError, ValueError):  # Only Linux tells.
        return target
    half = 1 << max(cache_bytes.bit_length() - 2, 0)
    return replace(target, block_bytes=min(max(half, SSE.block_bytes), AVX512.block_bytes))


def _by_instructions() -> Target:
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return NEON
    features = llvm.get_host_cpu_features()
    return AVX512 if features.get("avx512f") else AVX2 if features.get("avx2") else SSE
