"""A compiled interpreter for the min-plus matrix-vector product, the one operation of message passing.

    result[i] = keep * result[i] + weight * min(matrix[i, j] - vector[j] for j in range(len(vector)))

Each product needs the one before and has a few hundred entries, so NumPy would spend its time on call overhead.
docs/performance.md has the measured gain.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class MinPlusOp(NamedTuple):
    """One product. Its operands are blocks of a Workspace, by their numbers."""

    result: int
    matrix: int
    vector: int
    keep: float = 0.0
    weight: float = 1.0


class Workspace:
    def __init__(self, contents: Sequence[np.ndarray], scratch: np.ndarray) -> None:
        """The blocks are the `contents`, and then zeros of the sizes in `scratch`."""
        self._sizes = np.concatenate([[block.size for block in contents], scratch]).astype(np.int64)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._data = np.concatenate([*contents, np.zeros(scratch.sum())], axis=None, dtype=np.float64)

    def __getitem__(self, block: int) -> np.ndarray:
        return self._data[self._starts[block] :][: self._sizes[block]]

    def entries(self, blocks: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return self._data[self._starts[blocks] + indices]

    def bind(self, program: np.ndarray) -> Callable[[], None]:
        """A function that runs `program`, which has a MinPlusOp in each row."""
        blocks = program[:, :3].astype(np.int64)
        results, matrices, vectors = self._sizes[blocks].T
        assert (results * vectors == matrices).all() and matrices.all()
        rows = np.column_stack([self._starts[blocks], results, vectors, program[:, 3:].view(np.int64)])
        return functools.partial(_compiled()[0], self._data, np.ascontiguousarray(rows), len(rows))


_SOURCE = """
%Row = type {i64, i64, i64, i64, i64, double, double}

define void @run(ptr %data, ptr %rows, i64 %count) {
entry:
  br label %fetch
fetch:
  %n = phi i64 [0, %entry], [%n.next, %done]
  %row.at = getelementptr %Row, ptr %rows, i64 %n
  %row = load %Row, ptr %row.at
  %result = extractvalue %Row %row, 0
  %matrix = extractvalue %Row %row, 1
  %vector = extractvalue %Row %row, 2
  %height = extractvalue %Row %row, 3
  %width = extractvalue %Row %row, 4
  %keep = extractvalue %Row %row, 5
  %weight = extractvalue %Row %row, 6
  %vector.at = getelementptr double, ptr %data, i64 %vector
  %result.at = getelementptr double, ptr %data, i64 %result
  br label %line
line:
  %i = phi i64 [0, %fetch], [%i.next, %store]
  %start = phi i64 [%matrix, %fetch], [%start.next, %store]
  %line.at = getelementptr double, ptr %data, i64 %start
  br label %element
element:
  %j = phi i64 [0, %line], [%j.next, %element]
  %least = phi double [0x7FF0000000000000, %line], [%least.next, %element]
  %a.at = getelementptr double, ptr %line.at, i64 %j
  %b.at = getelementptr double, ptr %vector.at, i64 %j
  %a = load double, ptr %a.at
  %b = load double, ptr %b.at
  %difference = fsub double %a, %b
  %stays = fcmp olt double %least, %difference
  %least.next = select i1 %stays, double %least, double %difference
  %j.next = add i64 %j, 1
  %j.more = icmp slt i64 %j.next, %width
  br i1 %j.more, label %element, label %store
store:
  %old.at = getelementptr double, ptr %result.at, i64 %i
  %old = load double, ptr %old.at
  %kept = fmul double %keep, %old
  %added = fmul double %weight, %least.next
  %new = fadd double %kept, %added
  store double %new, ptr %old.at
  %start.next = add i64 %start, %width
  %i.next = add i64 %i, 1
  %i.more = icmp slt i64 %i.next, %height
  br i1 %i.more, label %line, label %done
done:
  %n.next = add i64 %n, 1
  %n.more = icmp slt i64 %n.next, %count
  br i1 %n.more, label %fetch, label %exit
exit:
  ret void
}
"""


@functools.cache
def _compiled() -> tuple[Callable[..., None], Any]:
    """The function, which runs at least one row, and the engine that owns its code."""
    import llvmlite.binding as llvm  # slow to load, and one device needs no search

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_SOURCE, llvm.create_context()), machine)
    engine.finalize_object()
    array = np.ctypeslib.ndpointer(flags="C_CONTIGUOUS")
    return ctypes.CFUNCTYPE(None, array, array, ctypes.c_int64)(engine.get_function_address("run")), engine
