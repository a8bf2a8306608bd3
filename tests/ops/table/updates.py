"""The update ops. The oracles are the formulas of the papers."""

import numpy as np

from autopar import ops

from . import Case, normal, uniform


def signed():
    return normal(6, 4)


def positive():
    return uniform(1, 2, 6, 4)


def update(op, state, grad, arguments, oracle, name=""):
    """`arguments` orders the op's inputs, given the state and the gradient."""
    inputs = [*state, *grad]
    return Case(op.name + name, lambda *xs: op(*arguments(*xs)), inputs, oracle, state=len(state))


def gradient_last(*settings):
    return lambda *xs: (*xs[:-1], *settings, xs[-1])


def momentum(w, a, g, nesterov=False):
    a = 0.9 * a + g
    return w - 0.1 * (g + 0.9 * a if nesterov else a), a


def sgd(w, a, stat, g):
    g = g + 0.01 * w
    a = np.where(stat > 0, g, 0.9 * a + 0.7 * g)
    return w - 0.1 * a, a, 0 * stat


def adam(w, m, v, g, nesterov=False):
    m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g**2
    top = 0.9 * m + 0.1 * g if nesterov else m
    return w - 0.1 * np.sqrt(1 - 0.6) / (1 - 0.5) * top / (np.sqrt(v) + 1e-3), m, v


def adam_weight_decay(w, m, v, g):
    _, m, v = adam(w, m, v, g)
    return w - 0.1 * (m / (np.sqrt(v) + 1e-3) + 0.2 * w), m, v


def ada_max(w, m, v, g):
    m, v = 0.9 * m + 0.1 * g, np.maximum(0.99 * v, abs(g))
    return w - 0.1 / (1 - 0.5) * m / (v + 1e-3), m, v


def rms_prop(w, s, m, g):
    s = 0.9 * s + 0.1 * g**2
    m = 0.5 * m + 0.1 * g / np.sqrt(s + 1e-3)
    return w - m, s, m


def centered_rms_prop(w, c, s, m, g):
    c, s = 0.9 * c + 0.1 * g, 0.9 * s + 0.1 * g**2
    m = 0.5 * m + 0.1 * g / np.sqrt(s - c**2 + 1e-3)
    return w - m, c, s, m


def adagrad(w, a, g, epsilon=0.0):
    return w - 0.1 * g / (np.sqrt(a + g**2) + epsilon), a + g**2


def adadelta(w, a, u, g):
    a = 0.9 * a + 0.1 * g**2
    step = np.sqrt(u + 1e-3) / np.sqrt(a + 1e-3) * g
    return w - 0.1 * step, a, 0.9 * u + 0.1 * step**2


def ftrl(w, a, z, g, shrinkage=0.0):
    n = a + g**2
    z = z + g + 2 * shrinkage * w - (np.sqrt(n) - np.sqrt(a)) / 0.1 * w
    return np.where(abs(z) > 0.5, (0.5 * np.sign(z) - z) / (np.sqrt(n) / 0.1 + 2 * 0.2), 0), n, z


def signs(w, m, g, factor):
    m = 0.9 * m + 0.1 * g
    return w - 0.1 * factor(0.5 * np.sign(g) * np.sign(m)) * g, m


def proximal(w, g, rate):
    moved = w - rate * g
    return np.sign(moved) * np.maximum(abs(moved) - rate * 2.0, 0) / (1 + rate * 0.2)


def proximal_adagrad(w, a, g):
    return proximal(w, g, 0.1 / np.sqrt(a + g**2)), a + g**2


def dense(op, state, settings, oracle, name=""):
    arguments = settings if callable(settings) else gradient_last(*settings)
    return update(op, state, [signed()], arguments, oracle, name)


def sparse(op, state, settings, oracle, lazy=True):
    def on_rows(*arrays):
        *before, grad, rows = arrays
        gradient = np.zeros_like(before[0])
        np.add.at(gradient, rows, grad)
        named = np.isin(np.arange(6), rows)[:, None] | (not lazy)
        return [np.where(named, new, old) for new, old in zip(oracle(*before, gradient), before, strict=True)]

    grad = [normal(4, 4), np.array([4, 0, 4, 3], np.int32)]
    return update(op, state, grad, lambda *xs: (*xs[:-2], *settings, *xs[-2:]), on_rows)


def moments():
    return [signed(), signed(), positive()]


def squares(*others):
    return [signed(), positive(), *others]


ADAM = 0.5, 0.6, 0.1, 0.9, 0.99, 1e-3

CASES = [
    dense(ops.ApplyGradientDescent(), [signed()], [0.1], lambda w, g: w - 0.1 * g),
    dense(ops.ApplyMomentum(), [signed(), signed()], lambda w, a, g: (w, a, 0.1, g, 0.9), momentum),
    dense(
        ops.ApplyMomentum(use_nesterov=True, gradient_scale=2.0),
        [signed(), signed()],
        lambda w, a, g: (w, a, 0.1, g, 0.9),
        lambda w, a, g: momentum(w, a, 2 * g, nesterov=True),
        " nesterov",
    ),
    dense(
        ops.SGD(dampening=0.3, weight_decay=0.01),
        [signed(), signed(), 1.0 * (signed() > 0)],
        lambda w, a, stat, g: (w, g, 0.1, a, 0.9, stat),
        sgd,
    ),
    dense(
        ops.SGD(dampening=0.3),
        [signed(), signed(), np.ones((6, 4))],
        lambda w, a, stat, g: (w, g, 0.1, a, 0.0, stat),
        lambda w, a, stat, g: (w - 0.1 * g, a, stat),
        " without momentum",
    ),
    dense(ops.Adam(), moments(), ADAM, adam),
    dense(ops.Adam(use_nesterov=True), moments(), ADAM, lambda *xs: adam(*xs, True), " nesterov"),
    dense(ops.AdamWeightDecay(), moments(), [*ADAM[2:], 0.2], adam_weight_decay),
    dense(ops.ApplyAdaMax(), moments(), [0.5, *ADAM[2:]], ada_max),
    dense(ops.ApplyRMSProp(), squares(signed()), lambda *xs: (*xs[:3], 0.1, xs[3], 0.9, 0.5, 1e-3), rms_prop),
    dense(
        ops.ApplyCenteredRMSProp(),
        [signed(), uniform(-0.5, 0.5, 6, 4), positive(), signed()],
        lambda *xs: (*xs, 0.1, 0.9, 0.5, 1e-3),
        centered_rms_prop,
    ),
    dense(ops.ApplyAdagrad(), squares(), [0.1], adagrad),
    dense(ops.ApplyAdagrad(False), squares(), [0.1], lambda w, a, g: (w - 0.1 * g / a**0.5, a), " frozen"),
    dense(ops.ApplyAdagradV2(0.01), squares(), [0.1], lambda *xs: adagrad(*xs, 0.01)),
    dense(ops.ApplyAdadelta(), squares(positive()), [0.1, 0.9, 1e-3], adadelta),
    dense(ops.ApplyFtrl(), squares(signed()), lambda *xs: (*xs, 0.1, 0.5, 0.2, -0.5), ftrl),
    dense(
        ops.ApplyAddSign(), [signed(), signed()], [0.1, 2, 0.5, 0.9], lambda *xs: signs(*xs, lambda s: 2 + s)
    ),
    dense(ops.ApplyPowerSign(), [signed(), signed()], [0.1, 1, 0.5, 0.9], lambda *xs: signs(*xs, np.exp)),
    dense(ops.ApplyProximalGradientDescent(), [signed()], [0.1, 2.0, 0.2], lambda w, g: proximal(w, g, 0.1)),
    dense(ops.ApplyProximalAdagrad(), squares(), [0.1, 2.0, 0.2], proximal_adagrad),
    sparse(ops.FusedSparseAdam(), moments(), ADAM, adam, lazy=False),
    sparse(ops.FusedSparseLazyAdam(), moments(), ADAM, adam),
    sparse(ops.SparseApplyAdagrad(0.1), squares(), [], adagrad),
    sparse(ops.SparseApplyAdagradV2(0.1, 0.01), squares(), [], lambda *xs: adagrad(*xs, 0.01)),
    sparse(ops.SparseApplyProximalAdagrad(), squares(), [0.1, 2.0, 0.2], proximal_adagrad),
    sparse(ops.FusedSparseProximalAdagrad(), squares(), [0.1, 2.0, 0.2], proximal_adagrad),
    sparse(ops.SparseApplyFtrl(0.1, 0.5, 0.2, -0.5), squares(signed()), [], ftrl),
    sparse(ops.FusedSparseFtrl(0.1, 0.5, 0.2, -0.5), squares(signed()), [], ftrl),
    sparse(
        ops.SparseApplyFtrlV2(0.1, 0.5, 0.2, 0.3, -0.5), squares(signed()), [], lambda *xs: ftrl(*xs, 0.3)
    ),
]
