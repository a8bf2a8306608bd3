import gc
import os
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest

from autopar.engine.backend.cpu.codegen import jit
from autopar.engine.backend.cpu.codegen.target import AVX2, AVX512, NEON
from autopar.engine.backend.cpu.executable import CpuExecutable
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.ir.builder import trace
from autopar.engine.ir.primitives.composite import Softmax
from autopar.engine.ir.primitives.contraction import contract
from autopar.engine.ir.primitives.elementwise import cast
from autopar.engine.ir.types import BFLOAT16, FLOAT32, TensorType
from autopar.engine.passes.simplify import simplify
from autopar.engine.util import disk_cache


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPAR_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_code_is_compiled_once(cache_folder):
    assert disk_cache.cached("kernel", lambda: b"first") == b"first"
    assert disk_cache.cached("kernel", lambda: b"second") == b"first"
    assert [path.name for path in (cache_folder / "kernels").iterdir()] == ["kernel"]


def test_a_damaged_file_is_compiled_again(cache_folder):
    disk_cache.cached("kernel", lambda: b"first")
    path = cache_folder / "kernels" / "kernel"
    path.write_bytes(path.read_bytes()[:-1])
    assert disk_cache.cached("kernel", lambda: b"second") == b"second"
    assert disk_cache.cached("kernel", lambda: b"third") == b"second"


def test_writers_that_race_leave_one_whole_file(cache_folder):
    code = bytes(range(256)) * 4096

    def write_and_read(turn):
        return disk_cache.cached(f"kernel{turn // 8}", lambda: code)

    with ThreadPoolExecutor(8) as writers:
        assert set(writers.map(write_and_read, range(80))) == {code}
    assert len(os.listdir(cache_folder / "kernels")) == 10
    assert {disk_cache.cached(f"kernel{number}", pytest.fail) for number in range(10)} == {code}


def test_a_full_cache_drops_what_was_used_longest_ago(cache_folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MAX_FILES", 4)
    folder, names = cache_folder / "kernels", [f"{disk_cache.PREFIX}{number}" for number in range(5)]
    for time, name in enumerate(["the user's own", *names[:4]]):
        disk_cache.cached(name, lambda: b"code")
        os.utime(folder / name, (time, time))
    disk_cache._evict.cache_clear()  # as in a later run
    disk_cache.cached(names[0], pytest.fail)
    disk_cache.cached(names[4], lambda: b"code")
    assert sorted(os.listdir(folder)) == [names[0], names[3], names[4], "the user's own"]


def test_a_cache_that_cannot_be_written_is_done_without(cache_folder):
    (cache_folder / "kernels").write_text("not a folder")
    assert disk_cache.cached("kernel", lambda: b"code") == b"code"


def test_machine_code_lasts_as_long_as_a_program_that_uses_it(monkeypatch):
    def doubling(size):
        return CpuExecutable(lower(trace(lambda x: [x + x], [TensorType((size,), FLOAT32)])), None)

    monkeypatch.setattr(jit, "_KERNELS_AN_ENGINE", 1)
    jit._kernel_loader.cache_clear()
    engine, first = weakref.ref(jit._kernel_loader().engine), doubling(3)
    doubling(4)
    gc.collect()
    assert first.run([np.arange(3, dtype=np.float32)], [])[0].tolist() == [0, 2, 4]
    del first
    gc.collect()
    assert engine() is None


@pytest.mark.parametrize(
    ("target", "triple", "cpu", "multiply_add"),
    [
        (AVX512, "x86_64-linux-gnu", "skylake-avx512", r"vfmadd\w+\s.*%zmm"),
        (AVX2, "x86_64-linux-gnu", "haswell", r"vfmadd\w+\s.*%ymm"),
        (NEON, "aarch64-linux-gnu", "neoverse-n1", r"fmla\s.*\.4s"),
    ],
)
def test_each_cpu_gets_its_own_vector_instructions(target, triple, cpu, multiply_add):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(cpu)
    except RuntimeError:
        pytest.skip(f"this build of LLVM doesn't know {triple}")
    types = [TensorType((70, 33), FLOAT32)] * 2

    def attention(a, b):
        weights = Softmax((1,))(contract("ik,jk->ij", a, b))
        return [cast(contract("ij,jk->ik", weights, b), BFLOAT16)]

    graph = trace(attention, types)
    for call in (*lower(graph).calls, lower(simplify(graph)).calls[0]):
        source, _ = jit.generate(call.kernel, target)
        code = [machine.emit_assembly(llvm.parse_assembly(each.text)) for each in (source, *source.callees)]
        assert re.search(multiply_add, "".join(code))
