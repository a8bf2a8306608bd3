"""`Model` and its data, as a user writes them. Each rank count must give what one rank does."""

import contextlib
import io

import numpy as np
from harness import RANK, RANKS, alone, close, is_sharded, noise, run_checks, set_mode

import autopar
from autopar import Parameter, Tensor, nn, ops
from autopar.common.api import compile_only
from autopar.dataset import GeneratorDataset, NumpySlicesDataset

X, LABELS = noise(13, 4), np.arange(13, dtype=np.int32) % 3


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.frozen, self.norm, self.head = nn.Dense(4, 6), nn.BatchNorm1d(6), nn.Dense(12, 3)
        self.frozen.weight.requires_grad = False
        self.weight = Parameter(noise(6, 12))
        self.product = ops.MatMul().shard(((1, 1), (1, RANKS)))

    def construct(self, x):
        return self.head(ops.tanh(self.product(self.norm(self.frozen(x)), self.weight)))


class Losses(autopar.Callback):
    def __init__(self):
        self.seen = []

    def on_train_step_end(self, run_context):
        self.seen.append(float(run_context.original_args().net_outputs))


def as_on_one_rank(session):
    expected = alone(session, 1, 0)
    set_mode()
    close(session(RANKS, RANK), expected, 1e-4)


def check_fitting_with_groups_frozen_weights_and_a_last_batch_of_two_rows():
    def session(shards, shard):
        pairs = list(zip([*X, X[0] + 1], [*LABELS, LABELS[1]], strict=True))
        data = GeneratorDataset(pairs, ["x", "label"], num_shards=shards, shard_id=shard)
        data = data.map(lambda x: 2 * x, "x").batch(6 // shards)
        held_out = NumpySlicesDataset((X, LABELS), shuffle=False, num_shards=shards, shard_id=shard).batch(
            6 // shards
        )
        net, losses = Net(), Losses()
        before = net.frozen.weight.asnumpy()
        groups = [
            {"params": list(net.frozen.get_parameters()), "lr": 0.5},
            {"params": [net.weight, net.norm.gamma], "weight_decay": 0.1},
            {"params": net.head.trainable_params(), "lr": nn.CosineDecayLR(0.0, 0.2, 6)},
        ]
        metrics = {"accuracy": nn.Accuracy(), "loss": nn.Loss(), "top2": nn.TopKCategoricalAccuracy(2)}
        model = autopar.Model(net, nn.CrossEntropyLoss(), nn.Momentum(groups, 0.1, 0.9), metrics)
        scores = model.fit(2, data, held_out, callbacks=losses)
        assert is_sharded(net.weight) if shards > 1 else len(losses.seen) == 6
        close(net.frozen.weight, before, 0)
        predicted = model.predict(Tensor(X[:2][shard::shards]))
        return (
            losses.seen,
            [scores[name] for name in metrics],
            predicted.asnumpy(),
            net.norm.moving_mean.asnumpy(),
        )

    as_on_one_rank(session)


def check_a_stream_of_unknown_length_and_one_line_a_step():
    def session(shards, shard):
        data = GeneratorDataset(
            lambda: zip(X, LABELS, strict=True), ["x", "label"], num_shards=shards, shard_id=shard
        )
        net = nn.Dense(4, 3)
        model = autopar.Model(net, nn.CrossEntropyLoss(), nn.SGD(net.trainable_params(), 0.1))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            model.train(2, data.batch(6 // shards), autopar.LossMonitor())
        assert printed.getvalue().count("loss is") == (0 if shard else 6)
        return net.weight.asnumpy()

    as_on_one_rank(session)


def check_a_frozen_weight_costs_no_gradient_state_or_traffic():
    for mode in ("auto_parallel", "data_parallel"):
        for wrap in (
            nn.TrainOneStepCell,
            lambda *cells: nn.TrainOneStepWithLossScaleCell(*cells, Tensor(8.0)),
        ):
            set_mode(mode, full_batch=True)
            net = nn.SequentialCell(nn.Dense(4, 7), nn.Dense(7, 3))
            step = wrap(nn.WithLossCell(net, nn.CrossEntropyLoss()), nn.Adam(net.trainable_params()))

            def graph(step=step):
                return compile_only(step, [Tensor(X), Tensor(LABELS)])[0].graph

            def made(graph):
                return [
                    value for node in graph.nodes for value in node.outputs if value.type.size in (28, 59)
                ]

            assert made(graph())
            net[0].weight.requires_grad = False
            assert not made(graph())
            assert [value.name for value in graph().state if value.shape == (7, 4)] == ["0.weight"]


run_checks(globals())
