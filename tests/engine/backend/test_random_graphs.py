"""Compiled graphs against the reference kernels, on graphs drawn at random."""

import math
import os
import random
from dataclasses import replace

import numpy as np
import pytest

from autopar.engine.backend.cpu.codegen.target import AVX2, AVX512, NEON
from autopar.engine.backend.cpu.executable import CpuExecutable
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.ir.builder import Builder, evaluate
from autopar.engine.ir.graph import constant
from autopar.engine.ir.primitives import elementwise as ew
from autopar.engine.ir.primitives.contraction import Contract
from autopar.engine.ir.primitives.creation import iota
from autopar.engine.ir.primitives.indexing import Gather, Scatter
from autopar.engine.ir.primitives.reduction import CumulativeSum, reduce
from autopar.engine.ir.primitives.shape import broadcast, concat, pad, reshape, slice_axis, transpose
from autopar.engine.ir.types import BFLOAT16, TensorType
from tests.backends import run_in_torch

GRAPHS = int(os.environ.get("AUTOPAR_RANDOM_GRAPHS", 90))
SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 16, 17, 32, 37]
DTYPES = [*map(np.dtype, ["f4"] * 6 + ["f8", "f8", "int32", "int64", "int8", "float16"]), BFLOAT16]


class RandomGraph:
    """All its numbers are small integers, so that every order of summation gives the same bits."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = self.random.choice(DTYPES)
        self.arrays, self.values = {}, []
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        moves += [self.move_binary, self.move_reduce_and_use, self.move_contract] * 2
        with Builder() as self.builder:
            self.values.append(self.fresh(self.shape(self.random.randint(0, 4))))
            for _ in range(self.random.randint(2, 14)):
                result = self.random.choice(moves)(self.pick())
                if result is not None and result.type.size < 20_000:
                    self.values.append(result)
            state = [value for value in self.arrays if self.random.random() < 0.5]
            inputs = [value for value in self.arrays if value not in state]
            updates = [self.random.choice(self.of_type(value.type)) for value in state]
            outputs = [self.values[-1], *self.random.choices(self.values, k=self.random.randint(0, 2))]
            self.graph = self.builder.finish(inputs, outputs, state, updates)
        self.inputs, self.state = ([self.arrays[value] for value in group] for group in (inputs, state))

    def size(self):
        return 0 if self.random.random() < 0.015 else self.random.choice(SIZES)

    def shape(self, ndim):
        while math.prod(shape := tuple(self.size() for _ in range(ndim))) > 3000:
            pass
        return shape

    def fresh(self, shape, dtype=None, low=-2, high=3):
        array = np.asarray(self.numbers.integers(low, high, shape)).astype(dtype or self.dtype)
        if self.random.random() < 0.15:
            return constant(array)
        value = self.builder.input(TensorType(array.shape, array.dtype))
        self.arrays[value] = array
        return value

    def strided(self, shape):
        """A new tensor, often as a view of another."""
        kind = self.random.choice(["plain", "transposed", "broadcast", "sliced"]) if shape else "plain"
        if kind == "transposed":
            order = self.random.sample(range(len(shape)), len(shape))
            return transpose(self.strided([shape[axis] for axis in order]), np.argsort(order).tolist())
        if kind == "broadcast":
            return broadcast(self.fresh([self.random.choice([size, 1]) for size in shape]), shape)
        if kind == "sliced":
            axis, step = self.random.randrange(len(shape)), self.random.choice([1, 2, -1])
            longer = [2 * size if other == axis else size for other, size in enumerate(shape)]
            return slice_axis(self.fresh(longer), axis, range(longer[axis])[::step][: shape[axis]])
        return self.fresh(shape)

    def pick(self):
        return self.values[-1] if self.random.random() < 0.7 else self.random.choice(self.values)

    def of_type(self, type):
        return [value for value in (*self.arrays, *self.values, *self.values) if value.type == type]

    def partner(self, x):
        if self.random.random() < 0.5:
            return self.random.choice(self.of_type(x.type))
        shape = [size if self.random.random() < 0.7 else 1 for size in x.shape]
        return self.strided(shape[self.random.randint(0, x.ndim // 2) :])

    def axes(self, x):
        return [axis for axis in range(x.ndim) if self.random.random() < 0.5]

    def span(self, size):
        start, stop = sorted(self.random.sample(range(size + 1), 2)) if size else (0, 0)
        return range(start, stop)[:: self.random.choice([1, 1, 1, 2, 3, -1, -2])]

    @staticmethod
    def small(x):
        return ew.minimum(ew.maximum(x, -3), 3)

    def move_binary(self, x):
        function = self.random.choice([ew.add, ew.subtract, ew.maximum, ew.minimum])
        return function(*self.random.sample([x, self.partner(x)], 2))

    def move_multiply(self, x):
        return self.small(x) * self.small(self.partner(x))

    def move_select(self, x):
        return ew.select(x < self.partner(x), -x, self.partner(x))

    def move_cast(self, x):
        return ew.cast(ew.cast(self.small(x), self.random.choice([*DTYPES, np.dtype(bool)])), x.dtype)

    def move_iota(self, x):
        return x + iota(x.shape[-1], x.dtype) if x.ndim and x.shape[-1] < 100 else None

    def move_reference_kernel(self, x):
        return CumulativeSum(self.random.randrange(x.ndim))(self.small(x)) if x.ndim else None

    def move_reduce(self, x):
        combine = self.random.choice(["sum", "sum", "max", "min"])
        return self.small(reduce(combine, self.small(x), self.axes(x), self.random.random() < 0.5))

    def move_reduce_and_use(self, x):
        axes = range(self.random.randint(0, x.ndim), x.ndim)
        self.values.append(self.small(reduce(self.random.choice(["sum", "max"]), self.small(x), axes)))
        return x - self.values[-1]

    def move_transpose(self, x):
        return transpose(x, self.random.sample(range(x.ndim), x.ndim))

    def move_reshape(self, x):
        left, shape = x.type.size, []
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([size for size in range(1, 40) if left % size == 0]))
            left //= shape[-1]
        return reshape(x, self.random.sample([*shape, left], len(shape) + 1))

    def move_broadcast(self, x):
        return broadcast(x, [self.size() if size == 1 else size for size in (1, *x.shape)][x.ndim > 3 :])

    def move_slice(self, x):
        return (
            slice_axis(x, axis := self.random.randrange(x.ndim), self.span(x.shape[axis])) if x.ndim else None
        )

    def move_slice_and_pad(self, x):
        if not x.ndim:
            return None
        axis = self.random.randrange(x.ndim)
        spans = self.span(x.shape[axis]), self.span(x.shape[axis])
        return ew.add(*(pad(-slice_axis(x, axis, span), axis, span, x.shape[axis]) for span in spans))

    def move_concat(self, x):
        if not x.ndim:
            return None
        axis = self.random.randrange(x.ndim)
        return concat(
            self.random.sample([x, -x, self.strided(x.type.resized(axis, self.size()).shape)], 3), axis
        )

    def move_contract(self, x):
        sizes = dict(zip("abcdefgh", x.shape, strict=False))
        left = list(sizes)
        roles = {letter: self.random.choice(["row", "row", "sum", "sum", "batch"]) for letter in left}
        columns = dict(zip("yz", self.shape(self.random.choice([0, 1, 1, 1, 2])), strict=False))
        sizes |= columns
        right = [letter for letter in left if roles[letter] != "row"] + list(columns)
        result = [letter for letter in left if roles[letter] != "sum"] + list(columns)
        if math.prod(sizes.values()) > 300_000:
            return None
        if self.random.random() < 0.4:
            self.random.shuffle(result)
        product = Contract(*map("".join, (left, right, result)))
        self.values.append(self.small(x) if self.random.random() < 0.7 else self.strided(x.shape))
        return product(self.values[-1], self.strided([sizes[letter] for letter in right]))

    def move_gather(self, x):
        if not x.ndim or x.ndim > 4:
            return None
        batch = self.random.randrange(x.ndim)
        shape = x.shape[:batch] + self.shape(self.random.randint(0, 1))
        return Gather(batch)(
            x, self.fresh(shape, self.random.choice([np.int32, np.int64]), -1, x.shape[batch] + 1)
        )

    def move_scatter(self, x):
        batch, indexed = sorted(self.random.choices(range(x.ndim + 1), k=2))
        rows, combine = self.size(), self.random.choice(["sum", "sum", "max", "min"])
        indices = self.fresh(x.shape[:indexed], np.int32, -1, rows + 1)
        return self.small(Scatter(rows, batch, combine)(self.small(x), indices)) if x.ndim < 5 else None

    def move_scatter_and_add(self, x):
        if not x.ndim:
            return None
        dense, picks = -self.small(x), self.size()
        updates, indices = (
            self.strided((picks, *x.shape[1:])),
            self.fresh([picks], np.int32, -1, x.shape[0] + 1),
        )
        return dense + Scatter(x.shape[0])(updates, indices)


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_compiled_equals_reference(seed):
    case = RandomGraph(seed)
    target = case.random.choice([AVX512, AVX2, NEON])
    target = replace(target, block_bytes=case.random.choice([512, 1 << 18]))
    executable = CpuExecutable(lower(case.graph), None, target, threads=[1, 2, 3, 6][seed % 4], task_cost=0)
    inputs = [np.asarray(array, order=case.random.choice("CF")) for array in case.inputs]
    state = [array.copy() for array in case.state]
    expected = evaluate(case.graph, [*case.inputs, *case.state])
    executable.run(inputs, [np.ones_like(array) for array in state])  # leaves other numbers in the arena
    outputs = executable.run(inputs, state)
    for found, wanted in zip([*outputs, *state], expected, strict=True):
        np.testing.assert_array_equal(found, wanted, f"{case.graph}\n{executable.program}", strict=True)


@pytest.mark.parametrize(
    ("seed", "kind"),
    [*((seed, "torch") for seed in range(5 * GRAPHS)), *((seed, "inductor") for seed in range(GRAPHS // 15))],
)
def test_pytorch_equals_reference(seed, kind):
    case = RandomGraph(seed)
    expected = evaluate(case.graph, [*case.inputs, *case.state])
    for found, wanted in zip(run_in_torch(case.graph, case.inputs, case.state, kind), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, str(case.graph), strict=True)
