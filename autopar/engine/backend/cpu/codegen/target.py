"""The target CPU, as the generators see it: vector width, registers, cache size and instructions."""

import functools
import os
from dataclasses import dataclass, replace
from pathlib import Path

import llvmlite.binding as llvm

_L2_SIZE_FILE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")

_WIDER_FEATURES = {"avx2": ("amx", "avx512", "avx10", "evex512")}
"""For each value of AUTOPAR_MAX_ISA, the prefixes of the x86 features that it rules out."""


@dataclass(frozen=True)
class Target:
    """A CPU to tune for. Code for any Target runs on any CPU, since LLVM splits or widens vectors."""

    vector_bytes: int
    registers: int
    block_bytes: int
    """How much of a matmul's operand to keep in the L2 cache."""
    multiplies_pairs: bool = False
    """Whether to use AVX-512's dot product of bfloat16 pairs. Code for such a Target runs only on a CPU that has it."""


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


@functools.cache
def host_features() -> llvm.FeatureMap:
    """This CPU's instruction sets, less those that AUTOPAR_MAX_ISA rules out."""
    features, limit = llvm.get_host_cpu_features(), os.environ.get("AUTOPAR_MAX_ISA", "").lower()
    if limit and limit not in _WIDER_FEATURES:
        raise ValueError(
            f"AUTOPAR_MAX_ISA is '{limit}': set it to {' or '.join(_WIDER_FEATURES)}, or unset it"
        )
    features.update(
        (name, False) for name in list(features) if name.startswith(_WIDER_FEATURES.get(limit, ()))
    )
    return features


def _by_instructions() -> Target:
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return NEON
    features = host_features()
    if features.get("avx512f"):
        # The Xeons that have AMX split that dot product into four operations, which gains nothing over FMAs.
        has_pairs = features.get("avx512bf16") and not llvm.get_host_cpu_features().get("amx-bf16")
        return replace(AVX512, multiplies_pairs=bool(has_pairs))
    return AVX2 if features.get("avx2") else SSE
