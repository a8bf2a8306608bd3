"""A compiled call's results and arguments share elements as they do op by op."""

import os
import random
import runpy

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, ops
from autopar.common.tensor import wrap
from autopar.engine.capture.state import peek
from autopar.engine.ir.graph import Rows, Value


def square():
    return Tensor(np.arange(4, dtype=np.float32).reshape(2, 2))


def doubled(x, times):
    for _ in range(times):
        x = x * 2
    return x


@pytest.mark.parametrize(
    "result",
    [
        lambda x, i, weight, held: [x],
        lambda x, i, weight, held: [x.T[1], x.reshape(4)],
        lambda x, i, weight, held: [x[i], weight[1 - i]],
        lambda x, i, weight, held: [weight, weight[1]],
        lambda x, i, weight, held: [held, held.T],
        lambda x, i, weight, held: [(y := x * 2)[0], y],
        lambda x, i, weight, held: [x.copy(), weight * 1, x.float(), held.to(held.dtype)],
        lambda x, i, weight, held: [(y := x * 2)[0], y.T],
        lambda x, i, weight, held: [x if i else held, weight[0] if i else x[1] * 2],
        lambda x, i, weight, held: [(weight if i else x * 1)[1], y := x * 2, x if i else y],
        lambda x, i, weight, held: [doubled(x, i)],
    ],
)
def test_a_write_to_a_result_lands(result):
    def outcome(compile):
        weight, held, seen = Parameter(square()), square(), []
        call = compile(lambda x, i: result(x, i, weight, held))
        for i, view in enumerate([lambda x: x, lambda x: x[:]]):
            results = call(view(x := square()), Tensor(i))
            for each in results:
                each[0] += 10
            x[1] += 100
            seen += [tensor.tolist() for tensor in (x, weight, held, *results)]
        return seen

    assert outcome(autopar.jit) == outcome(lambda function: function)


def test_views_that_have_no_element_in_common_need_no_other_output(graphs):
    autopar.jit(lambda x: ((y := x * 2)[:, 0], y[:, 1]))(square())
    assert len(graphs[0].outputs) == 2


def test_a_row_that_cannot_stay_a_view_refuses_writes():
    pick = autopar.jit(lambda x, i: x[i] if i else x[0] * 1)
    pick(square(), Tensor(0))[0] = 7
    with pytest.raises(ValueError, match="read-only copy"):
        pick(square(), Tensor(1))[0] = 7


@pytest.mark.parametrize("kind", [Tensor, Parameter])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_read_only_copy_cannot_be_read_after_a_write_to_its_base(kind, compiled):
    def clear(x):
        x[:] = 0

    pick = autopar.jit(lambda x, i: x[i] if i else x[0] * 1)
    row, computed = pick(x := kind(square()), Tensor(1)), pick(x, Tensor(0))
    kept, part, of_another = row.copy(), row[:1], pick(square(), Tensor(1))
    assert row.tolist() == [2, 3]
    (autopar.jit(clear) if compiled else clear)(x)
    for use in (row.tolist, part.tolist, lambda: (row + 1).tolist(), lambda: autopar.jit(abs)(row)):
        with pytest.raises(ValueError, match="written to since"):
            use()
    assert (kept.tolist(), computed.tolist(), of_another.tolist()) == ([2, 3], [0, 1], [2, 3])


def test_a_strided_argument_has_the_views_that_it_has_op_by_op():
    def scribble(x):
        x.reshape(4)[1] = 9
        return x[0]

    def outcome(call):
        call((x := square()).T)[1] = 7
        return x.tolist()

    assert outcome(autopar.jit(scribble)) == outcome(scribble) == [[0, 1], [7, 3]]


def test_exported_memory_follows_its_parameter():
    weight = Parameter(square())
    scaled = autopar.jit(lambda x: (x * weight).sum())
    scaled(Tensor(1.0))
    memory = np.from_dlpack(weight)
    weight.set_data(square() + 1)
    weight[0, 0] = 7
    assert memory.tolist() == [[7, 2], [3, 4]] and scaled(Tensor(1.0)) == 16


def test_a_view_that_is_passed_sees_a_write_to_its_parameter():
    weight = Parameter(square())

    def step(row):
        ops.assign(weight, weight + 1)
        return row * 1

    assert autopar.jit(lambda row: row + weight[0])(weight[1]).tolist() == [2, 4]
    with pytest.warns(UserWarning, match="also reaches in another way"):
        assert autopar.jit(step)(weight[1]).tolist() == [3, 4]


def test_a_write_through_the_array_of_a_view_lands_or_is_refused():
    x = square()
    x[1].asnumpy()[0] = 7
    with pytest.raises(ValueError, match="read-only"):
        x.T.asnumpy()[0] = 9
    assert x.tolist() == [[0, 1], [7, 3]]


@pytest.mark.parametrize("like", [ops.ones_like, ops.zeros_like, lambda x: x.fill(2)])
def test_a_tensor_like_another_is_rows_or_global_if_that_is(like):
    value, mark = peek(square()), Rows(0, 2, length=2)
    assert peek(like(wrap(Value(value.type, value.data, rows=mark)))).rows == mark
    assert peek(like(Parameter(square()))).is_global
    assert not peek(like(square())).is_global


@pytest.mark.parametrize("copying", [lambda x: x.reshape(4), lambda x: x.contiguous()])
def test_what_copies_a_strided_argument_does_so_compiled(copying):
    x = square()
    autopar.jit(copying)(x.T)[0] = 9
    assert x.tolist() == square().tolist()


def test_a_row_at_a_tensor_index_leaves_a_branch_or_loop():
    def rows(x, n):
        chosen, last, i = x[0], x[0], Tensor(0)
        if n > 1:
            chosen = x[n - 1]
        while i < n:
            last, i = x[i], i + 1
        return chosen + 10 * last

    for n in map(Tensor, range(3)):
        assert autopar.jit(rows)(square(), n).tolist() == rows(square(), n).tolist()


VALUES = ["x", "x.T", "w", "x * 2", "a", "b", "a.T", "b + a", "a.reshape(2, 2)", "b.contiguous()"]
STATEMENTS = [
    "if i: a = {}",
    "b = {} if i == 1 else {}",
    "for _ in range(i): a, b = {}, {}",
    "if i == 2: return {}, b",
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("AUTOPAR_TEST_PROGRAMS", 8))))
def test_generated_programs_share_elements_or_refuse_writes(seed, tmp_path):
    rng = random.Random(seed)
    lines = [line.format(*rng.choices(VALUES, k=2)) for line in rng.choices(STATEMENTS, k=2)]
    text = "\n    ".join(["def program(x, i, w):", "a = b = x * 3", *lines, "return a[:], b"])
    (path := tmp_path / "program.py").write_text(text)
    program = runpy.run_path(str(path))["program"]
    compiled, weight = autopar.jit(program), Parameter(square())

    def outcome(call, i):
        weight.set_data(square())
        a, b = call(x := square(), Tensor(i), weight)
        a[0] += 10
        b[1] += 100
        return [tensor.tolist() for tensor in (a, b, x, weight)]

    for i in range(3):
        try:
            assert outcome(compiled, i) == outcome(program, i), text
        except ValueError as error:
            assert "read-only copy" in str(error)


def test_a_loop_carries_a_view_of_a_parameter():
    def turned(weight, times):
        for _ in range(times):
            weight = weight.T
        return weight * 1

    assert autopar.jit(turned)(Parameter(square()), Tensor(1)).tolist() == square().T.tolist()
