"""16-bit floats on several ranks: as weights, in computation, and on the way between ranks."""

from contextlib import ExitStack
from unittest import mock

import numpy as np
from harness import RANK, RANKS, alone, close, is_sharded, noise, run_checks, set_mode, trainer

import autopar
from autopar import Parameter, Tensor, nn, ops
from autopar.engine.backend.cpu.collectives import mpi

X, Y = noise(12, 96), noise(12, 128, seed=1)


class Split(nn.Cell):
    """Its second product is a sum over the ranks."""

    def __init__(self, dtype):
        super().__init__()
        self.first, self.second = (
            Parameter(Tensor(noise(*shape) / 10, dtype)) for shape in [(96, 30), (30, 128)]
        )
        self.by_columns = ops.MatMul().shard(((1, 1), (1, RANKS)))
        self.by_rows = ops.MatMul().shard(((1, RANKS), (RANKS, 1)))

    def construct(self, x):
        hidden = ops.tanh(self.by_columns(x, self.first.astype(x.dtype)))
        return self.by_rows(hidden, self.second.astype(x.dtype))


def wide(tensor):
    return tensor.asnumpy().astype(np.float32)


def check_half_precision_weights_train_as_on_one_rank():
    def session(dtype):
        step = trainer(net := Split(dtype), lambda weights, rate: nn.Momentum(weights, rate, 0.9), 1.0)
        losses = [float(step(Tensor(X, dtype), Tensor(Y, dtype))) for _ in range(3)]
        assert (net.first.dtype, step.optimizer.moments[0].dtype) == (dtype, autopar.float32)
        return net, (losses, wide(net.first), wide(net.second))

    for dtype, tolerance in [(autopar.float16, 3e-3), (autopar.bfloat16, 3e-2)]:
        _, expected = alone(session, dtype)
        set_mode(full_batch=True)
        net, got = session(dtype)
        assert is_sharded(net.second)
        close(got, expected, tolerance)


def check_a_dynamic_scale_comes_down_as_on_one_rank():
    def session():
        net, manager = Split(autopar.float32), autopar.DynamicLossScaleManager(2**28, 16)
        optimizer = nn.SGD(net.trainable_params(), 1.0)
        model = autopar.Model(net, nn.MSELoss(), optimizer, amp_level="O2", loss_scale_manager=manager)
        model.train(1, [(X, Y)] * 5)
        assert 0 < int(optimizer.global_step) < 5
        return manager.get_loss_scale(), wide(net.first)

    expected = alone(session)
    set_mode(full_batch=True)
    close(session(), expected, 3e-3)


def sent_by_mpi(step):
    with ExitStack() as stack:
        ways = [
            stack.enter_context(mock.patch.object(mpi, name, wraps=getattr(mpi, name)))
            for name in ("_through_mpi", "_through_shared_memory")
        ]
        step()
    return [call.args[-2] for way in ways for call in way.call_args_list]


def sent_by_pytorch(step):
    from torch.utils._python_dispatch import TorchDispatchMode

    sent = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "_c10d_functional":
                sent.append(args[0])
            elif op.namespace == "c10d":
                sent.extend(args[0] if isinstance(args[0], list) else args[:1])
            return op(*args, **kwargs or {})

    with Spy():
        step()
    return sent


def gradient_and_traffic(rows):
    """With a rate of 1, the step from zero weights is the gradient."""
    net = nn.Dense(96, 128, "zeros", has_bias=False)
    spy = sent_by_mpi if autopar.context._options().runs_on.backend == "cpu" else sent_by_pytorch
    sent = spy(lambda: trainer(net, nn.SGD, 1.0)(X[rows], Y[rows]))
    large = [array for array in sent if np.prod(array.shape) > 2 * X.size]
    return -net.weight.asnumpy(), {str(array.dtype).removeprefix("torch.") for array in large}


def check_gradients_travel_in_bfloat16_if_asked():
    exact, _ = alone(gradient_and_traffic, slice(None))
    for settings in [
        {"strategy": "data_parallel"},
        {"parallel_mode": "data_parallel", "gradients_mean": True},
    ]:
        for compression, dtype, tolerance in [("none", "float32", 2e-5), ("bfloat16", "bfloat16", 2**-7)]:
            set_mode(**settings, gradient_compression=compression)
            gradient, sent = gradient_and_traffic(slice(RANK, None, RANKS))
            assert sent == {dtype}, sent
            close(gradient, exact, tolerance)


run_checks(globals())
