import itertools

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, nn, ops

norm = np.linalg.norm


def rms(x):
    return np.sqrt(np.mean(x**2))


# Each reference is a coroutine for one Parameter: it is sent gradients, and updates `w` in place.
def momentum(w, decay=0.0, scale=1.0, nesterov=False, dampening=0.0, mu=0.9):
    v = None
    while True:
        g = (yield) / scale + decay * w
        v = g if v is None else mu * v + (1 - dampening) * g
        w -= 0.1 * (g + mu * v if nesterov else v)


def moments(w, step, l2=0.0):
    m = v = 0
    for t in itertools.count(1):
        g = (yield) + l2 * w
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w -= 0.1 * step(w, m, v, 1 - 0.9**t, 1 - 0.999**t)


def adam(w, m, v, c1, c2):
    return np.sqrt(c2) / c1 * m / (np.sqrt(v) + 0.01)


def adam_weight_decay(w, m, v, c1, c2):
    return m / (np.sqrt(v) + 0.01) + 0.2 * w


def adamw(w, m, v, c1, c2):
    return adam_weight_decay(w, m / c1, v / c2, 1, 1)


def lamb(w, m, v, c1, c2):
    return min(norm(w) / norm(m / c1 / np.sqrt(v / c2 + 0.01) + 0.2 * w), 10) * adamw(w, m, v, c1, c2)


def adagrad(w):
    total = 0.1
    while True:
        g = yield
        total = total + g**2
        w -= 0.1 * g / np.sqrt(total)


def rms_prop(w, centered):
    mean, square, v = 0, 1, 0
    while True:
        g = yield
        mean, square = 0.9 * mean + 0.1 * g, 0.9 * square + 0.1 * g**2
        v = 0.5 * v + 0.1 * g / np.sqrt(square - centered * mean**2 + 1e-10)
        w -= v


def ftrl(w):
    n, z = 0.1, 0
    while True:
        g = yield
        z, n = z + g - (np.sqrt(n + g**2) - np.sqrt(n)) / 0.1 * w, n + g**2
        w[...] = np.where(abs(z) > 1.0, (np.sign(z) - z) / (np.sqrt(n) / 0.1 + 2 * 0.3), 0)


def lars(w, clip):
    v = 0
    while True:
        g = (yield) / 4
        trust = 0.1 * norm(w) / (norm(g) + 0.2 * norm(w) + 1e-5)
        v = 0.9 * v + (min(trust / 0.1, 1) if clip else trust) * (g + 0.2 * w)
        w -= 0.1 * v


def ada_factor(w):
    square = m = 0
    for t in itertools.count(1):
        g = yield
        square = (1 - t**-0.8) * square + t**-0.8 * g**2
        factored = square if w.ndim < 2 else np.outer(square.sum(1), square.sum(0)) / square.sum()
        step, rate = g / np.sqrt(factored), 0.01 * rms(w)
        m = 0.9 * m + 0.1 * rate * step / max(1, rms(step))
        w -= m + rate * 0.2 * w


def decayed_momentum(params):
    return nn.Momentum(params, 0.1, 0.9, weight_decay=0.2, loss_scale=4.0)


CASES = {
    "SGD": (nn.SGD, lambda w: momentum(w, mu=0)),
    "SGD dampened": (lambda p: nn.SGD(p, 0.1, 0.9, 0.3, 0.2), lambda w: momentum(w, 0.2, dampening=0.3)),
    "SGD nesterov": (lambda p: nn.SGD(p, 0.1, 0.9, nesterov=True), lambda w: momentum(w, nesterov=True)),
    "Momentum": (decayed_momentum, lambda w: momentum(w, 0.2, 4)),
    "Adam": (lambda p: nn.Adam(p, 0.1, eps=0.01, weight_decay=0.2), lambda w: moments(w, adam, 0.2)),
    "LazyAdam": (lambda p: nn.LazyAdam(p, 0.1, eps=0.01), lambda w: moments(w, adam)),
    "AdamWeightDecay": (
        lambda p: nn.AdamWeightDecay(p, 0.1, eps=0.01, weight_decay=0.2),
        lambda w: moments(w, adam_weight_decay),
    ),
    "AdamW": (lambda p: nn.AdamW(p, 0.1, eps=0.01, weight_decay=0.2), lambda w: moments(w, adamw)),
    "Lamb": (lambda p: nn.Lamb(p, 0.1, eps=0.01, weight_decay=0.2), lambda w: moments(w, lamb)),
    "Adagrad": (lambda p: nn.Adagrad(p, learning_rate=0.1), adagrad),
    "RMSProp": (lambda p: nn.RMSProp(p, momentum=0.5), lambda w: rms_prop(w, False)),
    "RMSProp centered": (lambda p: nn.RMSProp(p, momentum=0.5, centered=True), lambda w: rms_prop(w, True)),
    "FTRL": (lambda p: nn.FTRL(p, learning_rate=0.1, l1=1.0, l2=0.3), ftrl),
    "LARS": (lambda p: nn.LARS(decayed_momentum(p), coefficient=0.1), lambda w: lars(w, False)),
    "LARS clipped": (lambda p: nn.LARS(decayed_momentum(p), 1e-5, 0.1, True), lambda w: lars(w, True)),
    "AdaFactor": (lambda p: nn.AdaFactor(p, weight_decay=0.2), ada_factor),
}


@pytest.mark.parametrize("name", CASES)
def test_four_steps_match_numpy(name, mode):
    random, (make, reference) = np.random.default_rng(0), CASES[name]
    arrays = [random.standard_normal(shape) for shape in [(3, 4), (5,)]]
    parameters = [Parameter(array.astype(np.float32), f"w{place}") for place, array in enumerate(arrays)]
    optimizer, references = make(parameters), list(map(reference, arrays))
    list(map(next, references))
    for _ in range(4):
        gradients = [random.standard_normal(array.shape) for array in arrays]
        optimizer(tuple(Tensor(gradient, autopar.float32) for gradient in gradients))
        for parameter, array, steps, gradient in zip(parameters, arrays, references, gradients, strict=True):
            steps.send(gradient)
            np.testing.assert_allclose(parameter.asnumpy(), array, rtol=1e-4, atol=1e-5)


def ones(*names, dtype=autopar.float32):
    return [Parameter(Tensor(1.0, dtype), name) for name in names]


def step(optimizer, gradient=1.0):
    optimizer(tuple(ops.ones_like(parameter) * gradient for parameter in optimizer.parameters))
    return pytest.approx([parameter.item() for parameter in optimizer.parameters], rel=1e-4)


def test_only_adam_corrects_its_bias():
    assert step(nn.AdamWeightDecay(ones("w"), 0.1)) == [0.6838]
    assert step(nn.Adam(ones("w"), 0.1)) == [0.9]


def test_decay_spares_normalization_weights_outside_groups():
    assert step(nn.Momentum(ones("w", "gamma"), 1.0, 0.0, weight_decay=0.5), 0.0) == [0.5, 1]
    assert step(nn.Momentum([{"params": ones("gamma")}], 1.0, 0.0, weight_decay=0.5), 0.0) == [0.5]


def test_groups_have_their_own_rates_decay_and_order(mode):
    a, b, c = ones("a", "b", "c")
    groups = [
        {"params": [a], "lr": [0.5, 0.25]},
        {"params": [b], "weight_decay": 1.0},
        {"params": [c], "lr": nn.WarmUpLR(0.2, 2)},
        {"order_params": [c, b, a]},
    ]
    optimizer = nn.SGD(groups, 0.1)
    assert step(optimizer) == [1, 0.8, 0.5]
    assert step(optimizer) == [0.9, 0.62, 0.25]
    assert step(optimizer) == [0.7, 0.458, 0]
    assert optimizer.get_lr_parameter(b) is optimizer.learning_rate[1]


def test_gradient_centralization():
    weight = Parameter(ops.zeros((2, 2)), "w")
    nn.SGD([{"params": [weight], "grad_centralization": True}], 1.0)((Tensor([[1.0, 3.0], [5.0, 5.0]]),))
    assert weight.tolist() == [[1, -1], [0, 0]]


def test_a_parameter_can_be_frozen_and_thawed(mode):
    optimizer = nn.SGD(ones("a", "b"), 0.1)
    assert step(optimizer) == [0.9, 0.9]
    optimizer.parameters[0].requires_grad = False
    assert step(optimizer) == [0.9, 0.8]
    optimizer.parameters[0].requires_grad = True
    assert step(optimizer) == [0.8, 0.7]


def test_the_state_of_half_precision_weights_is_float32(mode):
    assert step(nn.Adam(ones("w", dtype=autopar.float16), 0.25, eps=1e-12), 1e-4) == [0.75]


@pytest.mark.parametrize("rate", [0.1, [0.1, 0.5], nn.ExponentialDecayLR(0.1, 0.5, 1)])
def test_reading_the_rate_changes_nothing(rate):
    optimizer = nn.Adam(ones("w"), rate)
    assert optimizer.get_lr().item() == pytest.approx(0.1)
    assert step(optimizer) == [0.9]


def test_a_subclass_with_its_own_construct(mode):
    class Mine(nn.Optimizer):
        def __init__(self, params):
            super().__init__([0.1, 0.2], params, weight_decay=0.5, loss_scale=2.0)
            self.moments = self.parameters.clone("moments", init="zeros")

        def construct(self, gradients):
            gradients = self.scale_grad(self.gradients_centralization(self.decay_weight(gradients)))
            rate = self.get_lr()
            self.assignadd(self.global_step, self.global_step_increase_tensor)
            apply = ops.ApplyMomentum()
            return self.hyper_map(
                lambda w, m, g: apply(w, m, rate, g, 0.0), self.parameters, self.moments, gradients
            )

    optimizer = Mine(ones("w"))
    assert step(optimizer) == [0.9]
    assert step(optimizer) == [0.9 - 0.2 * 0.95]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: nn.SGD([]), ValueError, "no parameters"),
        (lambda p: nn.SGD(None), TypeError, "list of Parameters"),
        (lambda p: nn.SGD([Tensor(1.0)]), TypeError, "holds Parameters"),
        (lambda p: nn.SGD(p, -0.1), ValueError, "none negative"),
        (lambda p: nn.SGD(p, "fast"), TypeError, "learning rate"),
        (lambda p: nn.SGD(p, nesterov=True), ValueError, "positive 'momentum'"),
        (lambda p: nn.Momentum(p, 0.1, -1.0), ValueError, "'momentum' should be at least 0"),
        (lambda p: nn.Adam(p, beta1=1.0), ValueError, "'beta1' should be at least 0 and below 1"),
        (lambda p: nn.Adam(p, loss_scale=0), ValueError, "'loss_scale'"),
        (lambda p: nn.SGD([{"params": p, "rate": 1}]), KeyError, "rate"),
        (lambda p: nn.SGD([{"params": p}, {"params": p}]), RuntimeError, "two groups"),
        (lambda p: nn.SGD([{"params": p}, {"order_params": ones("x")}]), ValueError, "order_params"),
        (lambda p: nn.FTRL(p, learning_rate=[0.1, 0.2]), ValueError, "one number"),
        (lambda p: nn.AdaFactor(p, 0.1), ValueError, "relative_step"),
        (lambda p: nn.SGD(p)(()), ValueError, "got 0 gradients"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make(ones("w"))


def test_adamws_first_steps_lose_no_digits_to_its_bias_correction():
    weight = Parameter(np.zeros(1, np.float32))
    optimizer = nn.AdamW([weight], 1e-4, eps=1e-30)
    for _ in range(3):
        optimizer((Tensor([1.0]),))
    np.testing.assert_allclose(weight.asnumpy(), [-3e-4], rtol=3e-6)
