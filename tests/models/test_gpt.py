import numpy as np
import pytest
from scipy.special import softmax

from autopar import Tensor
from autopar.models import GPT


def small():
    return GPT(vocabulary=11, context=6, layers=2, width=8, heads=2)


def reference(weights, ids):
    """The same model for one sequence, a position and a head at a time."""

    def dense(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return standard * weights[f"{name}.gamma"] + weights[f"{name}.beta"]

    x = weights["tokens.embedding_table"][ids] + weights["positions.embedding_table"][: len(ids)]
    for block in ("blocks.0", "blocks.1"):
        normed = norm(f"{block}.attention_norm", x)
        query, key, value = (dense(f"{block}.attention.{part}", normed) for part in ("query", "key", "value"))
        mixed = np.zeros_like(x)
        for at in range(len(ids)):
            for head in (slice(0, 4), slice(4, 8)):
                mixed[at, head] = softmax(key[: at + 1, head] @ query[at, head] / 2) @ value[: at + 1, head]
        x = x + dense(f"{block}.attention.output", mixed)
        u = dense(f"{block}.expand", norm(f"{block}.mlp_norm", x))
        x = x + dense(f"{block}.project", u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3))))
    return dense("head", norm("norm", x))


def test_logits_match_numpy(mode):
    model, random = small(), np.random.default_rng(0)
    weights = {name: random.normal(0, 0.5, held.shape) for name, held in model.parameters_dict().items()}
    for name, parameter in model.parameters_dict().items():
        parameter.set_data(weights[name])
    ids = random.integers(0, 11, (3, 5))
    expected = [reference(weights, row) for row in ids]
    np.testing.assert_allclose(model(Tensor(ids)).asnumpy(), expected, rtol=1e-4, atol=1e-4)


def test_impossible_sizes_are_refused():
    with pytest.raises(ValueError, match="context is 6 tokens, but it was given 7"):
        small()(Tensor(np.zeros((1, 7), np.int32)))
    with pytest.raises(ValueError, match="multiple of 'heads'"):
        GPT(vocabulary=11, context=6, layers=2, width=8, heads=3)
