"""What the generators need to know of a CPU."""

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    """Code for any Target runs on any CPU, since LLVM splits or widens vectors. It is fastest on its own."""

    vector_bytes: int
    registers: int
    block_bytes: int
    """How much of a product's operand to keep in the second-level cache."""


AVX512 = Target(vector_bytes=64, registers=32, block_bytes=512 << 10)
AVX2 = Target(vector_bytes=32, registers=16, block_bytes=256 << 10)
NEON = Target(vector_bytes=16, registers=32, block_bytes=256 << 10)
SSE = Target(vector_bytes=16, registers=16, block_bytes=128 << 10)


@functools.cache
def host() -> Target:
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return NEON
    features = llvm.get_host_cpu_features()
    return AVX512 if features.get("avx512f") else AVX2 if features.get("avx2") else SSE
