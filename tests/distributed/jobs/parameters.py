"""Parameters own their shards, and behave as whole tensors."""

import copy
import gc
import tracemalloc
import weakref

import numpy as np
from harness import RANK, RANKS, alone, close, held, is_sharded, noise, raises, run_checks, set_mode, trainer

import autopar
from autopar import Parameter, Tensor, nn, ops
from autopar.common.api import compile_only
from autopar.common.initializer import initializer
from autopar.engine.capture.state import peek

X, Y = noise(4, 6), noise(4, 10, seed=1)


class Product(nn.Cell):
    """Its weight is split by columns in training, and would be by rows in evaluation."""

    def __init__(self, weight="normal", shape=(6, 10)):
        super().__init__()
        self.weight = Parameter(initializer(weight, shape))
        self.by_columns = ops.MatMul().shard(((1, 1), (1, RANKS)))
        self.by_rows = ops.MatMul().shard(((1, RANKS), (RANKS, 1)))

    def construct(self, x):
        if self.training:
            return ops.dropout(self.by_columns(x, self.weight), 0.25)
        return self.by_rows(x, self.weight)


def as_on_one_rank(session):
    expected = alone(session, Product)
    set_mode(full_batch=True)
    close(session(Product), expected)


def resident_bytes(field):
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith(field))


def check_a_rank_never_has_more_than_its_share():
    trainer(Product())(X, Y)  # loads the libraries
    shape = (1024, 24000)
    whole = 4 * np.prod(shape)
    before = resident_bytes("VmRSS")
    network = Product("normal", shape).set_train()
    network(noise(2, 1024))
    assert resident_bytes("VmRSS") - before < 1.3 * whole / RANKS
    assert resident_bytes("VmHWM") - before < 1.4 * whole / RANKS
    step = trainer(network)
    for _ in range(3):
        step(noise(2, 1024), noise(2, 24000))
    weight_and_moments = [tensor for tensor in step.get_parameters() if tensor.shape == shape]
    assert list(map(held, weight_and_moments)) == [(1024, 24000 // RANKS)] * 3
    assert resident_bytes("VmRSS") - before < 4.6 * whole / RANKS  # with the gradient


def check_whole_array_is_dropped_once_sharded():
    network = Product(Tensor(noise(6, 10)))
    whole = weakref.ref(peek(network.weight).data)
    trainer(network)(X, Y)
    gc.collect()
    assert is_sharded(network.weight) and whole() is None


def check_memory_is_flat_over_steps():
    step = trainer(Product())
    step(X, Y)
    tracemalloc.start()
    sizes = []
    for _ in range(3):  # the first rounds fill the interpreter's caches
        for _ in range(500):
            step(X, Y)
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[2] - sizes[1] < 10_000, sizes


def check_writes_between_steps():
    def session(make):
        network = make()
        step = trainer(network)
        seen = [step(X, Y)]
        network.weight.set_data(Tensor(noise(6, 10)))
        seen.append(step(X, Y))
        ops.assign_add(network.weight, 1.0)
        seen.append(step(X, Y))
        network.weight.set_data(initializer("uniform", (6, 10)))
        autopar.set_seed(5)
        seen += [step(X, Y), network.weight]
        return tuple(tensor.asnumpy() for tensor in seen)

    as_on_one_rank(session)


def check_a_write_needs_no_new_program():
    network = Product()
    step = trainer(network)
    step(X, Y)
    first, is_new = compile_only(step, [X, Y])
    assert not is_new
    network.weight.set_data(0.5)
    step(X, Y)
    assert compile_only(step, [X, Y])[0] is first


def check_training_chooses_the_layout():
    network = Product()
    close(network(X), X @ network.weight.asnumpy())
    assert held(network.weight) == (2, 10)
    trainer(network)(X, Y)
    chosen = held(network.weight)
    assert chosen[0] == 6
    close(network.set_train(False)(X), X @ network.weight.asnumpy())
    assert held(network.weight) == chosen


def check_shard_is_never_aliased():
    for network in (Product(), nn.Dense(6, 10)):
        step = trainer(network)
        step(X, Y)
        weight = network.weight
        before = weight.asnumpy().copy()
        taken = (weight.asnumpy(), weight.value(), Tensor(weight), weight.clone(), copy.deepcopy(weight))
        returned = autopar.jit(lambda weight: weight)(weight)
        kept = returned.copy()
        step(X, Y)
        close((*taken, kept), (before,) * 6)
        with raises(ValueError, "written to since"):  # on one rank it is the weight itself
            returned.asnumpy()
        assert not np.array_equal(weight.asnumpy(), before)


def check_large_result_stays_sharded():
    network = Product("normal", (6, 100_000)).set_train()
    product = autopar.jit(lambda x: network.by_columns(x, network.weight))
    result = product(X)
    assert peek(result).data.array.shape[1] < 34_000
    expected = X @ network.weight.asnumpy()
    close(autopar.jit(lambda x: x * 2)(result), 2 * expected)
    kept = Parameter(result)
    close(autopar.jit(lambda: ops.Neg().shard(((RANKS, 1),))(kept))(), -expected)
    close(autopar.jit(lambda: result + 1)(), expected + 1)
    close(result, expected)


def check_one_rank_can_read_a_small_result():
    network = Product().set_train()
    result = autopar.jit(lambda x: network.by_columns(x, network.weight))(X)
    expected = X @ network.weight.asnumpy()
    if RANK == 0:
        close(result, expected)


def check_trained_model_runs_stand_alone():
    network = Product()
    trainer(network)(X, Y)
    expected = X @ network.weight.asnumpy()
    set_mode("stand_alone")
    close(network.set_train(False)(X), expected)
    assert held(network.weight) == (6, 10)


def check_parameter_broadcast_takes_the_first_ranks_values():
    set_mode(full_batch=True, parameter_broadcast=True)
    close(Product(Tensor(noise(6, 10, seed=RANK)))(X), X @ noise(6, 10))


def check_planning_error_is_raised_on_every_rank():
    with raises(RuntimeError, "Neg"):
        autopar.jit(lambda x: ops.Neg().shard(((RANKS + 1, 1),))(x))(X)


def check_wrong_device_num_is_refused():
    set_mode(full_batch=True, device_num=RANKS + 1)
    with raises(RuntimeError, f"device_num is {RANKS + 1}, but this job has {RANKS} ranks"):
        nn.Dense(6, 2)(X)
    set_mode(full_batch=True, global_rank=(RANK + 1) % RANKS)
    with raises(RuntimeError, f"but this process is rank {RANK}"):
        nn.Dense(6, 2)(X)


def check_gradients_are_not_rounded_between_ranks_or_micro_batches():
    """Each part of the sum, and the whole, needs more digits than bfloat16 has."""
    x = np.ones((4 * RANKS, 64), np.float32)
    x[0::2] = 256
    for dtype, strategy in [(autopar.bfloat16, "zero1"), (autopar.float32, "zero3")]:
        set_mode(full_batch=True, strategy=strategy, grad_accumulation_step=2)
        net = nn.Dense(64, 32, "zeros", has_bias=False, dtype=dtype).to_float(autopar.bfloat16)
        loss = nn.WithLossCell(net, lambda y, _: ops.l2_loss(y.astype(autopar.float32) + 1))
        step = nn.TrainOneStepCell(loss, nn.SGD(net.trainable_params(), 1.0))
        step(x, x)
        (master,) = step.optimizer.master_weights or [net.weight]
        assert (master.asnumpy() == -257 * 2 * RANKS).all()


run_checks(globals())
