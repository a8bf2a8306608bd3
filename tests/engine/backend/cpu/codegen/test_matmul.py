import random
from dataclasses import replace

import numpy as np
import pytest

from autopar.engine.backend.cpu.codegen.target import AVX2, AVX512, NEON, SSE, host
from autopar.engine.backend.cpu.executable import CpuExecutable
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.ir.builder import trace
from autopar.engine.ir.primitives.contraction import Contract, contract
from autopar.engine.ir.primitives.elementwise import maximum
from autopar.engine.ir.primitives.reduction import reduce
from autopar.engine.ir.primitives.shape import broadcast
from autopar.engine.ir.types import BFLOAT16, FLOAT16, TensorType


@pytest.mark.parametrize("seed", range(40))
def test_products_of_many_blocks_with_steps_after_them(seed):
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    sizes = {letter: choose.choice([2, 7, 45, 64, 100, 128, 131, 256, 300, 530]) for letter in "mnk"} | {
        "b": 2
    }
    left, right = choose.choice(["mk", "km", "bmk", "kbm"]), choose.choice(["nk", "kn", "bkn", "nbk"])
    result = "b" * ("b" in left + right) + choose.choice(["mn", "nm"])
    loops, dtype = f"{left},{right}->{result}", choose.choice([np.float32, np.float32, np.float64])
    a, b, bias = (
        numbers.integers(-2, 3, [sizes[letter] for letter in letters]).astype(dtype)
        for letters in (left, right, result[-1])
    )

    def layer(a, b, bias):
        y = maximum(contract(loops, a, b) + bias, 0)
        return [y, reduce("sum", y, range(y.ndim - 1))]

    program = lower(trace(layer, [TensorType(x.shape, x.dtype) for x in (a, b, bias)]))
    target = replace(choose.choice([AVX512, AVX2, NEON, SSE]), block_bytes=choose.choice([1 << 15, 1 << 19]))
    y, totals = CpuExecutable(program, None, target).run([a, b, bias], [])
    expected = np.maximum(np.einsum(loops, a, b, optimize=True) + bias, 0)
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(totals.ravel(), expected.reshape(-1, len(bias)).sum(0))


@pytest.mark.parametrize("seed", range(24))
def test_products_of_16_bit_floats_are_summed_in_float32_without_a_copy(seed):
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    sizes = {letter: choose.choice([3, 45, 64, 130, 257, 600]) for letter in "mnk"} | {"b": 2}
    left, right = choose.choice(["mk", "km", "bmk", "mkb"]), choose.choice(["nk", "kn", "bkn", "knb"])
    result = "b" * ("b" in left + right) + "mn"
    dtype = choose.choice([BFLOAT16, BFLOAT16, BFLOAT16, FLOAT16])
    a, b = (numbers.integers(-40, 41, [sizes[x] for x in letters]).astype(dtype) for letters in (left, right))
    a.flat[-1] = b.flat[a.size % b.size] = np.nan  # which must reach no other row or column

    types = [TensorType(x.shape, x.dtype) for x in (a, b)]
    program = lower(trace(lambda a, b: [Contract(left, right, result).unrounded(a, b)], types))
    target = replace(choose.choice([host(), host(), AVX2]), block_bytes=choose.choice([1 << 15, 1 << 19]))
    (found,) = CpuExecutable(program, None, target).run([a, b], [])
    expected = np.einsum(f"{left},{right}->{result}", a.astype(float), b.astype(float), optimize=True)
    np.testing.assert_array_equal(found, expected)
    assert program.arena_bytes == 0


@pytest.mark.parametrize("loops", ["ik,kj->ij", "kj,ik->ij"])
def test_an_operand_that_is_one_number_broadcast(loops):
    b = np.arange(15, dtype=np.float32).reshape(3, 5)

    def product(one, b):
        operands = [broadcast(one, (40, 3)), b]
        return [contract(loops, *(operands if loops.startswith("ik") else operands[::-1]))]

    program = lower(trace(product, [TensorType((), b.dtype), TensorType(b.shape, b.dtype)]))
    (found,) = CpuExecutable(program, None).run([np.array(1, np.float32), b], [])
    np.testing.assert_array_equal(found, np.ones((40, 3)) @ b)


def test_small_terms_of_a_long_sum_survive_a_large_one():
    """As in the gradient of a language model's last layer, where one word has nearly all the weight."""
    a, b = np.full((40, 50257), 3e-8, np.float32), np.ones((50257, 80), np.float32)
    a[:, 0] = 1
    types = [TensorType(x.shape, x.dtype) for x in (a, b)]
    (found,) = CpuExecutable(lower(trace(lambda *x: [contract("ik,kj->ij", *x)], types)), None).run(
        [a, b], []
    )
    np.testing.assert_allclose(found - 1, 50256 * 3e-8, rtol=0.06)
