import math

import pytest

import autopar
from autopar import Tensor, nn

# The Cell, its list with two steps an epoch, and the rates at 0, 1, 2 and 3.
CASES = [
    (nn.ExponentialDecayLR(1.0, 0.25, 2), nn.exponential_decay_lr(1.0, 0.25, 8, 2, 2), [1, 0.5, 0.25, 0.125]),
    (
        nn.ExponentialDecayLR(1.0, 0.25, 2, True),
        nn.exponential_decay_lr(1.0, 0.25, 8, 2, 2, True),
        [1, 1, 0.25, 0.25],
    ),
    (
        nn.NaturalExpDecayLR(1.0, 0.5, 2),
        nn.natural_exp_decay_lr(1.0, 0.5, 8, 2, 2),
        [math.exp(-t / 2) for t in range(4)],
    ),
    (nn.InverseDecayLR(1.0, 2.0, 2), nn.inverse_decay_lr(1.0, 2.0, 8, 2, 2), [1, 1 / 2, 1 / 3, 1 / 4]),
    (nn.CosineDecayLR(1.0, 3.0, 2), nn.cosine_decay_lr(1.0, 3.0, 8, 2, 2), [3, 2, 1, 1]),
    (nn.PolynomialDecayLR(5.0, 1.0, 2, 2.0), nn.polynomial_decay_lr(5.0, 1.0, 8, 2, 2, 2.0), [5, 2, 1, 1]),
    (
        nn.PolynomialDecayLR(5.0, 1.0, 2, 1.0, True),
        nn.polynomial_decay_lr(5.0, 1.0, 8, 2, 2, 1.0, True),
        [5, 3, 1, 2],
    ),
    (nn.WarmUpLR(4.0, 2), nn.warmup_lr(4.0, 8, 2, 2), [0, 2, 4, 4]),
]


@pytest.mark.parametrize(("cell", "listed", "expected"), CASES)
def test_rates(cell, listed, expected, mode):
    assert [cell(Tensor(step, autopar.int32)).item() for step in range(4)] == pytest.approx(
        expected, rel=1e-5
    )
    assert listed[::2] == listed[1::2] == pytest.approx(expected, rel=1e-12)


def test_piecewise_constant():
    assert nn.piecewise_constant_lr([2, 3], [0.1, 0.01]) == [0.1, 0.1, 0.01]
    with pytest.raises(ValueError, match="'milestone' should be at least 3"):
        nn.piecewise_constant_lr([3, 2], [0.1, 0.01])
