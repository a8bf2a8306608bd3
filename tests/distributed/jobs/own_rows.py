"""With full_batch=False, ranks pass their own rows, and get the one-rank results of the joined batch."""

import numpy as np
from harness import RANK, alone, close, noise, run_checks, set_mode, trainer

import autopar
from autopar import Tensor, nn, ops
from autopar.common.api import compile_only

X, Y = noise(9, 600), noise(9, 3, seed=1)
COUNTS = [(3, 3, 3), (3, 3, 1), (0, 2, 5), (3, 3, 3), (1, 0, 0), (3, 1, 3), (3, 3, 1)]


def mine(array, counts):
    return Tensor(array[sum(counts[:RANK]) :][: counts[RANK]])


def joined(array, counts):
    return Tensor(array[: sum(counts)])


def model():
    return nn.SequentialCell(
        [nn.Dense(600, 900), nn.GELU(), nn.Dropout(p=0.25), nn.Dense(900, 3)]
    ).set_train()


def as_on_one_rank(session):
    expected = alone(session, joined)
    set_mode(full_batch=False)
    close(session(mine), expected)


def check_unequal_and_changing_row_counts():
    def session(rows):
        step = trainer(model(), nn.SGD, 0.1)
        return tuple(float(step(rows(X, counts), rows(Y, counts))) for counts in COUNTS)

    as_on_one_rank(session)


def check_results_are_global_and_scalars_are_not_rows():
    def session(rows):
        logits = model()(rows(X, (4, 0, 2)))
        labels = rows(Y, (1, 2, 3))
        scaled = autopar.jit(lambda x, scale: x * scale)(ops.tanh(logits * 2), Tensor(3.0))
        return logits.asnumpy(), nn.MSELoss()(logits, labels).asnumpy(), scaled.asnumpy()

    as_on_one_rank(session)


def check_what_comes_from_a_parameter_is_not_rows():
    set_mode(full_batch=False)
    total = autopar.jit(lambda x: x.sum())
    for derive in (lambda p: p * 1, lambda p: p.T, lambda p: p.value(), lambda p: ops.cat([p, p * 0])):
        for weight in (autopar.Parameter(np.ones((6, 2))), nn.Dense(2, 6, "ones").weight):
            close(total(derive(weight)), 12.0)


def check_gradients_then_optimizer_at_top_level():
    def session(rows):
        network = model()
        optimizer = nn.SGD(network.trainable_params(), 0.1, momentum=0.9)
        gradient = autopar.value_and_grad(nn.WithLossCell(network, nn.MSELoss()), None, optimizer.parameters)
        halve = autopar.jit(lambda gradients: [each / 2 for each in gradients])
        changes = [
            lambda gradients: gradients,
            lambda gradients: [each * ops.ones(each.shape) for each in gradients],
            lambda gradients: halve([each + each * 0.5 for each in gradients]),
            lambda gradients: gradients,
        ]
        losses = []
        for change in changes:
            loss, gradients = gradient(rows(X, (4, 2, 3)), rows(Y, (4, 2, 3)))
            optimizer(change(gradients))
            losses.append(float(loss))
        return losses, network[0].weight.asnumpy()

    as_on_one_rank(session)
    expected = alone(session, joined)
    set_mode(full_batch=True)
    close(session(joined), expected)


def check_compiling_takes_global_shapes_and_shares_the_program():
    set_mode(full_batch=False)
    step = trainer(model())
    shapes = [Tensor(shape=(7, width), dtype=autopar.float32) for width in (600, 3)]
    compiled, _ = compile_only(step, shapes)
    for counts in [(3, 3, 1), (0, 2, 5)]:
        assert np.isfinite(float(step(mine(X, counts), mine(Y, counts))))
    assert compile_only(step, shapes) == (compiled, False)
    assert compiled.executable is not None


run_checks(globals())
