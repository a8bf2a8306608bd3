import numpy as np

import autopar
from autopar.engine.driver import step_cache


def test_only_the_latest_steps_are_kept_and_loaded(monkeypatch):
    monkeypatch.setattr(step_cache, "STEPS_KEPT", 8)
    monkeypatch.setattr(step_cache, "_LOADED_BYTES", 0)
    scaled, x, steps = autopar.jit(lambda x, n: x * n), np.arange(3.0), []
    for n in range(2, 14):
        scaled(x, n)
        steps.append(scaled._compiled().latest)
        scaled(x, 2)
    assert [step in scaled._compiled()._steps for step in steps] == [True] + [False] * 4 + [True] * 7
    assert [bool(step.executable) for step in steps] == [True] + [False] * 8 + [True] * 3
    np.testing.assert_array_equal(scaled(x, 7), x * 7)
    assert scaled._compiled().latest is steps[-1]
    np.testing.assert_array_equal(scaled(x, 3), x * 3)
