import numpy as np
import pytest
from scipy.special import expit, softmax

import autopar
from autopar import Tensor
from autopar.models import Llama

SIZES = {"vocabulary": 11, "context": 6, "layers": 2, "width": 16, "heads": 4, "mlp_width": 10}


def reference(weights, ids, kv_heads, base):
    """The same model for one sequence, a position and a head at a time, turning pairs as complex numbers."""

    def dense(name, x):
        return x @ weights[f"{name}.weight"].T

    def norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}.gamma"]

    def turned(x):
        angles = np.outer(np.arange(len(ids)), [1, base**-0.5])
        return (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * angles)

    table = weights["tokens.embedding_table"]
    x = table[ids]
    for block in ("blocks.0", "blocks.1"):
        normed = norm(f"{block}.attention_norm", x)
        query, key, value = (
            dense(f"{block}.attention.{part}", normed).reshape(len(ids), -1, 4)
            for part in ("query", "key", "value")
        )
        mixed = np.zeros_like(query)
        for head in range(4):
            shared = head * kv_heads // 4
            scores = (turned(query[:, head]) @ turned(key[:, shared]).conj().T).real / 2
            for at in range(len(ids)):
                mixed[at, head] = softmax(scores[at, : at + 1]) @ value[: at + 1, shared]
        x = x + dense(f"{block}.attention.output", mixed.reshape(x.shape))
        normed = norm(f"{block}.mlp_norm", x)
        gate = dense(f"{block}.mlp.gate", normed)
        x = x + dense(f"{block}.mlp.down", gate * expit(gate) * dense(f"{block}.mlp.up", normed))
    return norm("norm", x) @ weights.get("head.weight", table).T


@pytest.mark.parametrize(
    ("kv_heads", "is_tied", "dtype", "tolerance"),
    [(4, False, autopar.float32, 1e-4), (2, True, autopar.float32, 1e-4), (1, False, autopar.bfloat16, 0.05)],
)
def test_logits_match_numpy(mode, kv_heads, is_tied, dtype, tolerance):
    model = Llama(**SIZES, kv_heads=kv_heads, rotary_base=50.0, tie_embeddings=is_tied, dtype=dtype)
    random, parameters = np.random.default_rng(0), model.parameters_dict()
    for parameter in parameters.values():
        parameter.set_data(random.normal(0, 0.5, parameter.shape))
    weights = {name: parameter.asnumpy().astype(np.float64) for name, parameter in parameters.items()}
    ids = random.integers(0, 11, (3, 5))
    logits = model(Tensor(ids))
    assert ("head.weight" in weights) != is_tied
    assert {logits.dtype, *(parameter.dtype for parameter in parameters.values())} == {dtype}
    expected = [reference(weights, row, kv_heads, 50.0) for row in ids]
    np.testing.assert_allclose(logits.asnumpy().astype(np.float64), expected, rtol=tolerance, atol=tolerance)


def test_the_default_mlp_is_that_of_the_published_models():
    for width, mlp_width in [(4096, 11008), (5120, 13824), (8192, 22016)]:
        model = Llama(vocabulary=8, context=8, layers=1, width=width, heads=32)
        assert model.blocks[0].mlp.up.weight.shape == (mlp_width, width)


@pytest.mark.parametrize(
    ("change", "message"), [({"heads": 16}, r"multiple of '2 \* heads'"), ({"kv_heads": 3}, "of 'kv_heads'")]
)
def test_impossible_sizes_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Llama(**SIZES | change)
