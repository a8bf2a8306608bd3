"""The JIT: compiles generated functions with LLVM, caches them on disk, and loads them into this process."""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable
from typing import NamedTuple

import llvmlite.binding as llvm

from ....util.disk_cache import PREFIX, cached
from ..lowering.kernel import Kernel
from .body import KernelFrame
from .conv import ConvGenerator
from .conv_weight_grad import ConvWeightGradGenerator
from .emitter import NAME, LLVMSource
from .flash_attention import AttentionGenerator
from .loop_nests import generate_loop_nest
from .matmul import MatmulGenerator
from .nesting import choose_nesting
from .runner import pool_runner_source, runner_source
from .target import Target, host_features

_RUNNER_ARGUMENTS = ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p

_KERNELS_AN_ENGINE = 1024
"""LLVM frees machine code only with its whole engine, so after this many kernels a new engine takes over."""


class MachineCode(NamedTuple):
    address: int
    scratch_bytes: int
    engine: llvm.ExecutionEngine
    """What keeps the code in memory."""


def generate(kernel: Kernel, target: Target) -> tuple[LLVMSource, int]:
    """The kernel's function, and how much scratch memory it needs."""
    frame = KernelFrame(kernel)
    if kernel.is_attention:
        AttentionGenerator(frame, target).generate()
    elif not (depth := kernel.matmul and kernel.matmul.depth):
        generate_loop_nest(frame, target)
    elif not depth.outer:
        MatmulGenerator(frame, target).generate()
    else:  # A convolution has many rows and a short K loop. Its weight gradient has few and a long one.
        nesting = choose_nesting(kernel, target)
        (ConvGenerator if nesting.gathers_rows else ConvWeightGradGenerator)(
            frame, target, nesting
        ).generate()
    return frame.function.finish(), frame.scratch_bytes


def compile_kernel(kernel: Kernel, target: Target) -> MachineCode:
    loader = _kernel_loader()
    if (code := loader.kernels.get((kernel, target))) is None:
        source, scratch_bytes = generate(kernel, target)
        code = loader.kernels[kernel, target] = MachineCode(
            loader.address(source), scratch_bytes, loader.engine
        )
        if len(loader.kernels) >= _KERNELS_AN_ENGINE:
            _kernel_loader.cache_clear()
    return code


@functools.cache
def compile_runner() -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *_RUNNER_ARGUMENTS)(load(runner_source()))


@functools.cache
def compile_pool_runner() -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *_RUNNER_ARGUMENTS, ctypes.c_void_p)(load(pool_runner_source()))


def load(source: LLVMSource) -> int:
    """Compile and load a function for the life of the process, and return its address."""
    return _lasting_loader().address(source)


def object_code(text: str, machine: llvm.TargetMachine) -> bytes:
    """Compile LLVM IR to an object file. The generators have optimized it, so only SROA and CFG cleanup run."""
    with llvm.parse_assembly(text) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return machine.emit_object(module)


class _Loader:
    """An engine, and the functions loaded into it. A function's name is the hash of its text and of the CPU."""

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        features = host_features().flatten()
        self._salt = f"{llvm.llvm_version_info} {triple} {cpu} {features}\n"
        self._machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, jit=True)
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine)
        self.kernels: dict[tuple[Kernel, Target], MachineCode] = {}
        self._names: dict[LLVMSource, str] = {}
        self._lock = threading.Lock()

    def address(self, source: LLVMSource) -> int:
        with self._lock:
            return self.engine.get_function_address(self._load(source))

    def _load(self, source: LLVMSource) -> str:
        if source not in self._names:
            text = source.text
            for number, callee in enumerate(source.callees):
                text = text.replace(f"@callee.{number}.", f"@{self._load(callee)}")
            name = PREFIX + hashlib.sha256((self._salt + text).encode()).hexdigest()[:32]
            code = cached(name, lambda: object_code(text.replace(NAME, f"@{name}"), self._machine))
            self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self.engine.finalize_object()
            self._names[source] = name
        return self._names[source]


_kernel_loader, _lasting_loader = functools.cache(_Loader), functools.cache(_Loader)
