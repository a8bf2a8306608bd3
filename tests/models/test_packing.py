import numpy as np
import pytest

from autopar import Tensor
from autopar.models import GPT, Llama

SIZES = {"vocabulary": 11, "context": 9, "layers": 1, "width": 16, "heads": 4}
SEGMENTS = np.array([[5, 5, 5, 2, 5, 5, 0, 0, 0], [1] * 9])
EXAMPLES = [(0, 0, 3), (0, 3, 4), (0, 4, 6), (0, 6, 9), (1, 0, 9)]


@pytest.mark.parametrize("family", [GPT, Llama])
def test_a_packed_example_has_the_logits_that_it_has_alone(mode, family):
    model, random = family(**SIZES), np.random.default_rng(0)
    for parameter in model.get_parameters():
        parameter.set_data(random.normal(0, 0.5, parameter.shape))
    ids, alone = random.integers(0, 11, SEGMENTS.shape), np.zeros((len(EXAMPLES), 9), int)
    for index, (row, start, stop) in enumerate(EXAMPLES):
        alone[index, : stop - start] = ids[row, start:stop]
    packed, apart = model(Tensor(ids), segments=Tensor(SEGMENTS)).asnumpy(), model(Tensor(alone)).asnumpy()
    for index, (row, start, stop) in enumerate(EXAMPLES):
        np.testing.assert_allclose(packed[row, start:stop], apart[index, : stop - start], atol=1e-5)


def test_segments_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"'segments' should have the token ids' shape, \(2, 9\)"):
        Llama(**SIZES)(Tensor(SEGMENTS), segments=Tensor(SEGMENTS[0]))
