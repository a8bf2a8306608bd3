"""A loop that indexes a tensor costs as much as the rows that it uses, and so does its gradient."""

import tracemalloc

import numpy as np
import pytest

import autopar
from autopar import Tensor, context, grad, ops
from autopar.common.api import compile_only
from autopar.engine.ir.primitives import tables


def fills(x, trips):
    y = ops.zeros_like(x)
    for i in range(trips):
        y[i] = ops.tanh(x[i])
    return (y * y).sum()


def reads(x, trips):
    total = 0
    for i in range(trips):
        total = total + (x[i] * x[-i]).sum()
    return total


def recurs_along_columns(x, trips):
    y = x * 1
    for i in range(1, trips):
        y[:, i] = ops.sin(y[:, i - 1]) * x[:, i]
        y[:, 2 * i % 3] += y[:, i]
    return (y * y).sum()


def writes_elements(x, trips):
    y = x * 1
    for i in range(trips):
        y[i, i % 2] = y[i % 2, i] * x[i, i]
    return (y * y).sum()


def also_reads_all(x, trips):
    y = x * 1
    for i in range(trips):
        y[i] = y.mean(0) * x[i]
    return (y * y).sum()


def branches(x, trips):
    y = x * 1
    for i in range(trips):
        if x[i].sum() > 0:
            y[i] = ops.tanh(x[i]) * y[i - 1]
        elif i % 2:
            y[i] += 1
        if i > len(x):
            y[i + len(x)] = 0  # out of range, and never taken
    return (y * y).sum()


def derivatives(function, order):
    x = Tensor(np.random.default_rng(0).normal(size=(10, 10, 2)))
    for _ in range(order - 1):
        function = grad(function)
    return [item.asnumpy() for item in autopar.value_and_grad(function)(x, Tensor(4))]


@pytest.mark.parametrize(
    ("function", "order"),
    [
        (fills, 1),
        (reads, 1),
        (writes_elements, 1),
        (also_reads_all, 1),
        (branches, 1),
        (fills, 2),
    ],
)
def test_windows_give_what_whole_tensors_give(function, order, monkeypatch, graphs):
    monkeypatch.setattr(tables, "SMALLEST_TABLE", 0)
    compiled = derivatives(function, order)
    assert any(getattr(node.primitive, "tables", ()) for node in graphs[0].nodes)
    context.set_context(mode=context.PYNATIVE_MODE)
    for ours, right in zip(compiled, derivatives(function, order), strict=True):
        np.testing.assert_allclose(ours, right, rtol=1e-9, atol=1e-12)


def test_windows_on_each_back_end(backend, monkeypatch):
    monkeypatch.setattr(tables, "SMALLEST_TABLE", 0)
    compiled = derivatives(recurs_along_columns, 1)
    context.set_context(mode=context.PYNATIVE_MODE)
    for ours, right in zip(compiled, derivatives(recurs_along_columns, 1), strict=True):
        np.testing.assert_allclose(ours, right, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("function", [fills, branches])
def test_the_gradient_saves_rows_and_not_tensors(function):
    gradient, x = grad(function), Tensor(np.ones((200, 256), np.float32))
    gradient(x, Tensor(1))
    tracemalloc.start()
    gradient(x, Tensor(200))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40 * x.nbytes


def test_the_gradient_of_unrolled_reads_is_linear():
    def unrolled(x):
        return sum((x[i] * x[i : i + 2].sum()).sum() for i in range(0, len(x) - 2, 2))

    def elements(rows):
        step, _ = compile_only(grad(unrolled), [Tensor(shape=(rows, 4))])
        return sum(value.type.size for node in step.graph.nodes for value in node.outputs)

    assert elements(80) < 5 * elements(20)
    x = np.arange(48.0).reshape(24, 2)
    right = np.zeros_like(x)
    for i in range(0, 22, 2):
        right[i] += x[i : i + 2].sum()
        right[i : i + 2] += x[i].sum()
    np.testing.assert_array_equal(grad(unrolled)(Tensor(x)), right)


def unrolled_fill(x):
    y = ops.zeros_like(x)
    for i in range(len(x)):
        y[i] = ops.tanh(x[i])
    return (y * y).sum()


def unrolled_recurrence(x):
    y = x.T * 1
    for i in range(1, len(x)):
        y[:, i] = ops.sin(y[:, i - 1]) * x[i]
    y[0] = y[1]
    y[:, 2:5] += 1
    return (y * y).sum()


def unrolled_elements(x):
    y = ops.zeros_like(x)
    for i in range(len(x)):
        y[i, i % 2] = x[i, 0] * x[i, 1] + y[i - 1, 0]
    return (y * y).sum()


@pytest.mark.parametrize("function", [unrolled_fill, unrolled_recurrence, unrolled_elements])
def test_unrolled_writes_and_their_gradient_are_linear(function):
    def elements(rows):
        step, _ = compile_only(autopar.value_and_grad(function), [Tensor(shape=(rows, 4))])
        return sum(
            value.type.size for node in step.graph.nodes for value in node.outputs if not is_view(node)
        )

    def is_view(node):
        return node.primitive.name == "broadcast"

    assert elements(80) < 5 * elements(20)
    x = Tensor(np.random.default_rng(0).normal(size=(18, 2)))
    compiled = autopar.value_and_grad(function)(x)
    context.set_context(mode=context.PYNATIVE_MODE)
    for ours, right in zip(compiled, autopar.value_and_grad(function)(x), strict=True):
        np.testing.assert_allclose(ours, right, rtol=1e-9)
