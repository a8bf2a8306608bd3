"""Random graphs run on threads in `runtime/test_random_graphs.py`. Here: what is cut, and real sizes."""

import numpy as np
import pytest

from autopar.engine.backend.cpu.executable import CpuExecutable
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.backend.cpu.lowering.threads import parallelize
from autopar.engine.ir.builder import evaluate, trace
from autopar.engine.ir.primitives.contraction import Contract
from autopar.engine.ir.primitives.indexing import Scatter
from autopar.engine.ir.primitives.reduction import reduce
from autopar.engine.ir.types import TensorType


def task_shapes(function, shapes, threads):
    """The loops of each piece of each phase of the first kernel. Also checks the result, many times over."""
    random = np.random.default_rng(0)
    arrays = [
        random.integers(0, 3, shape).astype(np.float32 if len(shape) > 1 else np.int64) for shape in shapes
    ]
    graph = trace(lambda *values: [function(*values)], [TensorType(x.shape, x.dtype) for x in arrays])
    program = lower(graph)
    executable, expected = CpuExecutable(program, None, threads=threads), evaluate(graph, arrays)
    for _ in range(20):
        np.testing.assert_array_equal(executable.run(arrays, []), expected)
    return [[task.kernel.loops for task in region] for region in parallelize(program.calls[0], threads)]


def test_small_kernels_stay_whole():
    assert task_shapes(lambda x: x + x, [(32, 32)], 8) == [[(1024,)]]


@pytest.mark.parametrize(("rows", "columns", "task"), [(1024, 16, (512, 16)), (16, 1024, (16, 512))])
def test_a_product_is_cut_along_its_larger_operand(rows, columns, task):
    assert task_shapes(Contract("ik", "kj", "ij"), [(rows, 256), (256, columns)], 2) == [[task] * 2]


def test_many_threads_cut_two_loops():
    assert task_shapes(Contract("ik", "kj", "ij"), [(512, 512)] * 2, 16) == [[(128, 128)] * 16]


def test_rows_that_are_reduced_stay_whole():
    assert task_shapes(lambda x: reduce("max", x, [1]), [(3, 200_000)], 8) == [[(1, 200_000)] * 3]


def test_pieces_that_add_into_the_same_elements_get_copies():
    assert task_shapes(lambda x: reduce("sum", x, [0]), [(60_000, 8)], 3) == [
        [(24,)],
        [(20_000, 8)] * 3,
        [(3, 8)],
    ]


def test_a_scatter_into_a_large_table_is_cut_by_columns():
    *_, tasks = task_shapes(Scatter(5000, 0, "sum"), [(1000, 256), (1000,)], 2)
    assert tasks == [(1000, 128)] * 2
