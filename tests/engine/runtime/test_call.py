import pytest

import autopar
from autopar import Tensor, context, nn
from autopar.common.api import compile_only


@pytest.mark.parametrize(
    ("rows", "width", "cut", "taken"),
    [(8, 1 << 16, (1, 2), (8, 1 << 16)), (1 << 16, 8, (2, 1), (1 << 15, 8))],
)
def test_a_block_of_an_input_is_read_where_it_lies(rows, width, cut, taken):
    context.set_auto_parallel_context(parallel_mode="auto_parallel", device_num=2, full_batch=True)
    step, _ = compile_only(
        nn.Dense(width, 5, has_bias=False), [Tensor(shape=(rows, width), dtype=autopar.float32)]
    )
    assert step.stage_plan.input_shardings[0].slices == cut
    (buffer,) = step.program.inputs
    assert buffer.type.shape == taken
    (reader,) = (call for call in step.program.calls if buffer in call.buffers)
    assert reader.kernel.matmul
