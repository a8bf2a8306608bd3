from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from autopar.engine.backend.cpu.executable import CpuExecutable, allocate
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.ir.attribution import Attribution, attributed_to
from autopar.engine.ir.builder import Builder, bind, evaluate, trace
from autopar.engine.ir.graph import constant
from autopar.engine.ir.origin import Origin
from autopar.engine.ir.primitives.collective import Collective
from autopar.engine.ir.primitives.control import loop
from autopar.engine.ir.primitives.host import Callback
from autopar.engine.ir.primitives.indexing import CheckIndices
from autopar.engine.ir.primitives.reduction import reduce
from autopar.engine.ir.primitives.shape import pad, slice_axis, transpose
from autopar.engine.ir.types import BFLOAT16, BOOL, INT64, TensorType

SQUARE = TensorType((3, 3), INT64)
A, B = np.arange(9).reshape(3, 3), np.arange(10, 19).reshape(3, 3)


def executable(function, inputs, state, bind_collective=None):
    """Of a function from so many square inputs and states to its outputs and updates."""
    with Builder() as builder:
        values = [builder.input(SQUARE) for _ in range(inputs + state)]
        outputs, updates = function(*values)
        return CpuExecutable(
            lower(builder.finish(values[:inputs], outputs, values[inputs:], updates)), bind_collective
        )


def test_states_swap_and_old_values_are_returned():
    step = executable(lambda a, b: ([a, b + 1], [b, transpose(a, [1, 0])]), 0, 2)
    state = [A.copy(), B.copy()]
    np.testing.assert_array_equal(step.run([], state), [A, B + 1])
    np.testing.assert_array_equal(state, [B, A.T])


def test_outputs_are_the_callers_to_keep():
    step = executable(lambda x, total: ([x, total + x], [total + x]), 1, 1)
    x, state = A.copy(), [B.copy()]
    first = step.run([x], state)
    x[...] = 1
    step.run([x], state)
    np.testing.assert_array_equal([*first, *state], [A, A + B, A + B + 1])


def test_threads_take_turns():
    step = executable(lambda x, total: ([x + 1], [total + x]), 1, 1)
    state = [np.zeros_like(A)]
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda number: step.run([A * number], state), range(2000)))
    np.testing.assert_array_equal(outputs, [[A * number + 1] for number in range(2000)])
    np.testing.assert_array_equal(state, [A * sum(range(2000))])


def test_a_state_may_also_be_an_input():
    step = executable(lambda x, a: ([], [a + transpose(x, [1, 0])]), 1, 1)
    state = [A.copy()]
    step.run(state, state)
    np.testing.assert_array_equal(state[0], A + A.T)


def test_arrays_of_another_type_are_refused():
    step = executable(lambda x, a: ([], [a + x]), 1, 1)
    with pytest.raises(ValueError, match=r"input 0 is int64\[2,3\], not int64\[3,3\]"):
        step.run([A[:2]], [B.copy()])
    with pytest.raises(ValueError, match="C-contiguous"):
        step.run([A], [B.copy().T])


def test_a_refused_index_leaves_the_state_as_it_was():
    step = executable(lambda x, count: ([CheckIndices(range(9), "lookup: ")(x * 2)], [count + 1]), 1, 1)
    state = [B.copy()]
    with pytest.raises(IndexError, match="index 16"):
        step.run([A], state)
    np.testing.assert_array_equal(state[0], B)


@dataclass(frozen=True)
class Doubling(Collective):
    label: str

    def infer(self, x):
        return x


def test_collectives_and_effects_all_run_in_graph_order():
    events = []

    def bind_collective(primitive, inputs, outputs):
        assert all(array.flags.c_contiguous for array in inputs + outputs)
        events.append("bound")

        def run():
            events.append(primitive.label)
            np.multiply(inputs[0], 2, out=outputs[0])

        return run

    def function(x, a):
        late = Doubling((0,), 0, "first")(transpose(x, [1, 0]))
        Doubling((0,), 0, "unused and empty")(slice_axis(x, 0, range(0)))
        bind(Callback(lambda: events.append("callback")), [])
        return [late + 1], [Doubling((0,), 0, "last")(a)]

    step, state = executable(function, 1, 1, bind_collective), [B.copy()]
    step.run([B], state)
    np.testing.assert_array_equal([*step.run([A], state), *state], [2 * A.T + 1, 4 * B])
    assert events == ["bound"] * 4 + ["first", "unused and empty", "callback", "last"] * 2


def test_a_collective_reads_the_state_where_it_lies():
    def bind_collective(primitive, inputs, outputs):
        return lambda: np.multiply(inputs[0], 2, out=outputs[0])

    step = executable(lambda a: ([Doubling((0,), 0, "")(a)], [a + 1]), 0, 1, bind_collective)
    assert [view.buffer.home for view in step.program.calls[0].operands] == ["state"]
    for start in (A, B):
        state = [start.copy()]
        np.testing.assert_array_equal(
            [*step.run([], state), *step.run([], state)], [2 * start, 2 * start + 2]
        )


def test_the_body_of_a_loop_is_compiled_with_its_collectives():
    def bind_collective(primitive, inputs, outputs):
        return lambda: np.multiply(inputs[0], 2, out=outputs[0])

    def function(x):
        with Builder() as body:
            going, y = body.input(TensorType((), BOOL)), body.input(SQUARE)
            doubled = Doubling((0,), 0, "each trip")(y)
            results = [reduce("max", doubled, [0, 1], keep_dims=False) < 100, doubled]
        return loop(body, [going, y], results, [constant(True), x])[1:], []

    np.testing.assert_array_equal(executable(function, 1, 0, bind_collective).run([A], []), [16 * A])


def test_a_profile_is_a_step_told_in_origins():
    def function(x, a):
        with attributed_to(Attribution(Origin("model.py", 7, ("net",), "add"))):
            return [], [a + x]

    state = [B.copy()]
    step = executable(function, 1, 1)
    with step.timed() as timings:
        step.run([A], state)
    assert [timing.origins for timing in timings] == [["net/add (model.py:7)"]]
    np.testing.assert_array_equal(state[0], A + B)


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (1000, 1000)])
def test_allocate_gives_aligned_zeros(shape):
    array = allocate(TensorType(shape, INT64))
    assert array.shape == shape and array.flags.c_contiguous and array.flags.writeable
    assert not array.any() and array.ctypes.data % 64 == 0


@pytest.mark.parametrize(
    "dtype", [BFLOAT16, np.dtype(np.float16), np.dtype(np.complex64), np.dtype(np.complex128)]
)
def test_dtypes_without_kernels_are_moved_and_computed(dtype):
    def function(x):
        padded = pad(transpose(x, [1, 0]), 1, range(1, 6, 2), 7)
        return [padded * 2, padded]

    x = A.astype(dtype)
    graph = trace(function, [TensorType(x.shape, dtype)])
    for found, expected in zip(
        CpuExecutable(lower(graph), None).run([x], []), evaluate(graph, [x]), strict=True
    ):
        np.testing.assert_array_equal(found, expected, strict=True)
