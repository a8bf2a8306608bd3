"""Replayed steps. Without a GPU, a stand-in for CUDA's graphs repeats the recorded ops on the recorded tensors."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import autopar
from autopar import Parameter, Tensor, nn, ops
from autopar.engine.backend.torch import replay
from autopar.engine.backend.torch.replay import Work, pays
from tests.backends import ON_GPU

pytestmark = pytest.mark.parametrize("backend", ["inductor" if ON_GPU else "torch"], indirect=True)


class RecordedGraph(TorchDispatchMode):
    is_available = staticmethod(lambda device: True)

    def __init__(self):
        super().__init__()
        self.ops, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a capture can't read a tensor"
        if op._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        results = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.ops.append((op, args, kwargs or {}, results))
        return results

    def free_bytes(self):
        return 2**30

    def warm_up(self, step):
        return step()

    def capture(self, step):
        try:
            with self:
                return step()
        finally:  # A capture runs nothing.
            for tensor, before in reversed(self.overwritten):
                tensor.copy_(before)

    def replay(self):
        for op, args, kwargs, results in self.ops:
            again = op(*args, **kwargs)
            for buffer, new in zip(tree_leaves(results), tree_leaves(again), strict=True):
                buffer.copy_(new)


@pytest.fixture
def replays(backend, monkeypatch):
    """The graph of each replay."""
    seen = []

    class Counted(replay.CudaGraph if ON_GPU else RecordedGraph):
        def replay(self):
            seen.append(self)
            super().replay()

    monkeypatch.setattr(replay, "CudaGraph", Counted)
    return seen


IDS = np.random.default_rng(0).integers(5, size=(8, 6))


def training_step():
    autopar.set_seed(0)
    net = nn.SequentialCell(nn.Embedding(5, 4), nn.Dense(4, 4), nn.Dropout(p=0.25), nn.Dense(4, 4))
    loss = nn.WithLossCell(net, lambda y, ids: ops.square(y - ids[:, None]).mean())
    return nn.TrainOneStepCell(loss, nn.Adam(net.trainable_params(), 0.1)).set_train()


def weights(step):
    return np.concatenate([each.asnumpy().ravel() for each in step.optimizer.parameters])


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_replays_train_alike_and_their_results_last(replays, monkeypatch, micro_batches):
    def run():
        step = training_step()
        losses = [step(ids, ids) for ids in IDS]
        return [*map(float, losses), *weights(step)]

    autopar.set_auto_parallel_context(grad_accumulation_step=micro_batches)
    replayed = run()
    monkeypatch.setenv("AUTOPAR_CUDA_GRAPHS", "0")
    assert run() == replayed
    assert len(replays) == len(IDS) - 2


def test_state_that_has_moved_is_captured_again(replays):
    weight, expected = Parameter(Tensor(np.eye(2, dtype=np.float32))), np.eye(2)

    @autopar.jit
    def step(x):
        for _ in range(6):
            x = x @ weight
        ops.assign(weight, weight * 0.5)
        return x

    for index in range(8):
        if index == 4:
            expected = np.array([[1.0, 2.0], [0.0, 1.0]])
            weight.set_data(Tensor(expected, autopar.float32))
        np.testing.assert_allclose(step(ops.eye(2)).asnumpy(), np.linalg.matrix_power(expected, 6))
        expected = expected * 0.5
    assert len(replays) >= 4


def test_a_bad_index_in_a_replay_changes_nothing(replays):
    step = training_step()
    for ids in IDS[:4]:
        step(ids, ids)
    before = weights(step)
    with pytest.raises(IndexError, match=r"index 9 is out of range \[0, 5\)"):
        float(step(np.full(6, 9), IDS[0]))
    np.testing.assert_array_equal(weights(step), before)
    step(IDS[0], IDS[0])
    assert len(replays) == 4 and (weights(step) != before).any()


def test_a_failed_capture_warns_once_and_loses_no_step(replays, monkeypatch):
    def run():
        step = training_step()
        return [float(step(ids, ids)) for ids in IDS[:5]]

    def failing(graph, step):
        def refused():
            step()
            raise RuntimeError("operation not permitted when stream is capturing")

        return capture(graph, refused)

    expected, capture = run(), replay.CudaGraph.capture
    replays.clear()
    monkeypatch.setattr(replay.CudaGraph, "capture", failing)
    with pytest.warns(UserWarning, match="capture failed: operation not permitted") as caught:
        assert run() == expected
    assert len(caught) == 1 and not replays


def test_a_step_is_not_replayed_without_the_memory_or_with_a_host_call(replays, monkeypatch, capsys):
    step = training_step()
    printing = autopar.jit(lambda ids: ops.print_(step(ids, ids)))
    for ids in IDS[:4]:
        printing(ids)
    monkeypatch.setattr(replay.CudaGraph, "free_bytes", lambda graph: 100)
    for ids in IDS[:4]:
        step(ids, ids)
    assert not replays and capsys.readouterr().out.count("\n") == 4


def test_only_short_kernels_pay_for_a_replay(backend):
    assert pays(Work(300, 10**9, 10**7, 10**7), [1000, 4])
    assert not pays(Work(2000, 25 * 10**12, 10**10, 10**10), [1000, 4])
    assert not pays(Work(3, 100, 100, 100), [4, 4])
    assert not pays(Work(300, 10**9, 10**7, 10**7), [10**10])
