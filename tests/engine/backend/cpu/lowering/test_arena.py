import itertools

import numpy as np
import pytest

from autopar.engine.backend.cpu.lowering.arena import lay_out
from autopar.engine.backend.cpu.lowering.statements import PrimitiveCall
from autopar.engine.backend.cpu.lowering.views import Buffer
from autopar.engine.ir.attribution import Attribution
from autopar.engine.ir.primitives.elementwise import multiply
from autopar.engine.ir.types import FLOAT32, TensorType


def calls_of(lives):
    """For buffers given by their cache lines, first call and last call."""
    buffers = {Buffer(TensorType((16 * lines,), FLOAT32)): ends for lines, *ends in lives}
    times = range(1 + max(last for _, last in buffers.values()))
    used = [tuple(buffer.view for buffer, ends in buffers.items() if time in ends) for time in times]
    return buffers, [PrimitiveCall(multiply, (), views, Attribution()) for views in used]


def test_a_small_buffer_that_lasts_leaves_no_hole():
    _, calls = calls_of([(100, 0, 1), (1, 1, 3), (101, 2, 3)])
    assert lay_out(calls)[1] == 102 * 64


@pytest.mark.parametrize("seed", range(5))
def test_buffers_that_are_alive_together_never_overlap(seed):
    generator = np.random.default_rng(seed)
    lives = [
        (int(generator.integers(40)), *sorted(generator.integers(30, size=2).tolist())) for _ in range(60)
    ]
    buffers, calls = calls_of(lives)
    offsets, size = lay_out(calls)
    for time in range(30):
        alive = [buffer for buffer, (first, last) in buffers.items() if first <= time <= last]
        spans = sorted((offsets[each], offsets[each] + each.type.nbytes) for each in alive if each.type.size)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise([*spans, (size, size)]))
