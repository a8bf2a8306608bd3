"""A product of 16-bit operands with a float32 result."""

import numpy as np
import pytest

from autopar.engine.autodiff.backward import through
from autopar.engine.backend.cpu.executable import CpuExecutable
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.ir.builder import evaluate, trace
from autopar.engine.ir.primitives.contraction import Contract
from autopar.engine.ir.primitives.shape import transpose
from autopar.engine.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, TensorType
from autopar.engine.passes.simplify import simplify
from tests.backends import run_in_torch


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
@pytest.mark.parametrize("equation", ["ik,kj->ij", "bik,bkj->bij", "ik,kj->ikj"])
def test_a_float32_result_is_not_rounded_and_its_gradient_is_narrow(dtype, equation):
    left, right, result = equation.replace("->", ",").split(",")
    sizes, random = {"b": 2, "i": 5, "k": 33, "j": 7}, np.random.default_rng(0)
    a, b, d = (
        random.normal(size=[sizes[x] for x in term]).astype(dtype) for term in (left[::-1], right, result)
    )

    def product(a, b):
        return [Contract(left, right, result).unrounded(transpose(a, range(a.ndim)[::-1]), b)]

    def both(a, b, d):
        return [*product(a, b), through(product, [a, b], [d], [False, True])[1]]

    arrays = [a, b, d.astype(FLOAT32)]
    graph = simplify(trace(both, [TensorType(x.shape, x.dtype) for x in arrays]))
    a, b, d = (x.astype(FLOAT64) for x in (a.T, b, d))
    on_cpu = CpuExecutable(lower(graph), None).run(arrays, [])
    for found, d_b in (evaluate(graph, arrays), on_cpu, run_in_torch(graph, arrays)):
        assert (found.dtype, d_b.dtype) == (FLOAT32, dtype)
        np.testing.assert_allclose(found, np.einsum(equation, a, b), atol=1e-5)
        expected = np.einsum(f"{left},{result}->{right}", a, d)
        np.testing.assert_allclose(d_b.astype(FLOAT64), expected, rtol=0.02, atol=0.02)


def test_a_result_has_the_dtype_of_the_operands_or_of_their_sums():
    with pytest.raises(TypeError, match="can't be summed in float16"):
        trace(lambda a: [Contract("i", "i", "", FLOAT16)(a, a)], [TensorType((3,), BFLOAT16)])
