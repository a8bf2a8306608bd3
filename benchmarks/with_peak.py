"""The core's arithmetic peak: a "step" is as many multiply-adds as a workload has, all in registers."""

import ctypes
from collections.abc import Callable
from pathlib import Path

import numpy as np

from autopar.engine.backend.cpu.codegen import host
from autopar.engine.backend.cpu.codegen.emitter import Index, LLVMFunction
from autopar.engine.backend.cpu.codegen.jit import load
from autopar.engine.backend.cpu.codegen.pointers import Pointer
from autopar.engine.backend.cpu.codegen.vectors import VectorVariable

from .contenders import Contender
from .workloads import GIGAFLOPS, Workload

_SUMS = 12
"""Enough independent ones to hide a multiply-add's latency."""


def make_step(workload: Workload, contender: Contender, folder: Path) -> Callable[[], float]:
    lanes = host().vector_bytes // 4
    numbers = np.zeros((_SUMS + 1, lanes), np.float32)
    function = LLVMFunction(numbers="ptr", turns="i64")
    factor, *places = (Pointer(function, "%numbers", numbers.dtype) + row * lanes for row in range(_SUMS + 1))
    x, sums = factor.load(lanes), [VectorVariable(place.load(lanes)) for place in places]
    with function.loop(Index(function, "%turns")):
        for total in sums:
            total.set(x.fma(x, total.get()))
    for place, total in zip(places, sums, strict=True):
        place.store(total.get())
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(load(function.finish()))
    turns = round(GIGAFLOPS[workload.name] * 1e9 / (2 * lanes * _SUMS))
    return lambda: run(numbers.ctypes.data, turns) or 0.0
