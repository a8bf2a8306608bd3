import re

import numpy as np
import pytest

import autopar
from autopar import Callback, LossMonitor, Model, Parameter, Tensor, TimeMonitor, amp, context, nn
from autopar.dataset import NumpySlicesDataset

X = np.random.default_rng(0).standard_normal((10, 3)).astype(np.float32)
Y = X @ np.array([[1.0], [-2.0], [0.5]], np.float32)


def data(**options):
    return NumpySlicesDataset((X, Y), **{"shuffle": False, **options}).batch(4)


def regression(net=None, rate=0.1, **options):
    net = net or nn.Dense(3, 1, "zeros", has_bias=False)
    return net, Model(net, nn.MSELoss(), nn.SGD(net.trainable_params(), rate), {"mse", "loss"}, **options)


def descended(epochs):
    w = np.zeros((3, 1))
    for rows in [slice(0, 4), slice(4, 8), slice(8, 10)] * epochs:
        w -= 0.1 * 2 * X[rows].T @ (X[rows] @ w - Y[rows]) / len(X[rows])
    return w


class Duck:
    """Is its own iterator, and starts again only when it is reset."""

    index = 0

    def get_dataset_size(self):
        return 3

    def create_tuple_iterator(self, num_epochs=-1, do_copy=True):
        return self

    def __iter__(self):
        return self

    def __next__(self):
        if self.index >= 10:
            raise StopIteration
        self.index += 4
        return Tensor(X[self.index - 4 : self.index]), Tensor(Y[self.index - 4 : self.index])

    def reset(self):
        self.index = 0


@pytest.mark.parametrize("make", [data, Duck, lambda: [(X[i : i + 4], Y[i : i + 4]) for i in (0, 4, 8)]])
def test_train_eval_and_predict_match_numpy(make, mode):
    _, model = regression()
    model.train(2, make())
    errors = (X @ descended(2) - Y) ** 2
    by_batch = np.mean([errors[:4].mean(), errors[4:8].mean(), errors[8:].mean()])
    assert model.eval(make()) == pytest.approx({"mse": errors.mean(), "loss": by_batch}, rel=1e-4)
    np.testing.assert_allclose(model.predict(Tensor(X)).asnumpy(), X @ descended(2), atol=1e-5)


def test_training_can_be_taken_up_at_an_epoch():
    (whole, model), (parts, resumed) = regression(), regression()
    model.train(2, data(shuffle=True))
    resumed.train(1, data(shuffle=True))
    resumed.train(2, data(shuffle=True), initial_epoch=1)
    assert whole.weight.tolist() == parts.weight.tolist()


def test_callbacks_are_called_in_order_and_can_stop():
    events = []

    class Log(Callback):
        def on_train_step_end(self, run_context):
            run = run_context.original_args()
            events.append((run.cur_epoch_num, run.cur_step_num))
            if run.cur_step_num == 4:
                run_context.request_stop()

        def __exit__(self, *error):
            events.append("exit")

    for name in ("begin", "epoch_begin", "epoch_end", "end"):
        setattr(Log, name, lambda self, run_context, name=name: events.append(name))
    regression()[1].train(5, data(), Log())
    first = ["epoch_begin", (1, 1), (1, 2), (1, 3), "epoch_end"]
    assert events == ["begin", *first, "epoch_begin", (2, 4), "epoch_end", "end", "exit"]


def test_training_goes_on_in_its_mode_after_a_callback_evaluates(mode):
    def train(evaluates):
        autopar.set_seed(0)
        net, model = regression(nn.SequentialCell(nn.Dropout(0.5), nn.Dense(3, 1)))

        class Evaluate(Callback):
            def step_end(self, run_context):
                assert model.eval(data()) == model.eval(data())

        model.train(1, data(), [Evaluate()] * evaluates)
        return net[1].weight.tolist()

    assert train(True) == train(False)


def test_monitors(capsys):
    regression()[1].train(1, data(), [LossMonitor(), TimeMonitor()])
    lines = capsys.readouterr().out.splitlines()
    assert float(lines[0].removeprefix("epoch: 1 step: 1, loss is ")) == pytest.approx((Y[:4] ** 2).mean())
    assert re.fullmatch(r"epoch time: [\d.]+ ms, per step time: [\d.]+ ms", lines[3])
    with pytest.raises(ValueError, match=r"the loss is (inf|nan)"):
        regression(rate=1e20)[1].train(2, data(), LossMonitor(0))


def test_steps_are_counted_in_data_of_no_known_size(capsys):
    class Stop(Callback):
        def step_end(self, run_context):
            if run_context.original_args().cur_step_num == 2:
                run_context.request_stop()

    regression()[1].train(2, data().repeat(), [LossMonitor(2), Stop()], initial_epoch=1)
    assert capsys.readouterr().out.startswith("epoch: 2 step: 2,")


def test_precompile_only_runs_nothing():
    context.set_context(precompile_only=True)
    context.set_auto_parallel_context(parallel_mode="auto_parallel", device_num=8)
    net, model = regression()
    model.train(2, Duck(), LossMonitor())
    assert model.eval(Duck()) == {}
    assert model.predict(Tensor(X)) is None
    assert not net.weight.asnumpy().any()
    with pytest.raises(ValueError, match="shape"):
        regression(nn.Dense(5, 1))[1].train(1, Duck())


@pytest.mark.parametrize(
    "options",
    [
        {"amp_level": "O1"},
        {"amp_level": "O3"},
        {"amp_level": "O2", "loss_scale_manager": amp.DynamicLossScaleManager(64)},
        {"cast_model_type": autopar.bfloat16, "loss_scale_manager": amp.FixedLossScaleManager(64)},
    ],
)
def test_mixed_precision_keeps_float32_weights(options):
    net, model = regression(**options)
    model.train(2, data())
    assert net.weight.dtype is autopar.float32
    assert model.predict(Tensor(X)).itemsize == (4 if options.get("amp_level") == "O1" else 2)
    np.testing.assert_allclose(net.weight.asnumpy().T, descended(2), atol=0.03)


def test_a_scale_too_large_for_float16_comes_down():
    manager = amp.DynamicLossScaleManager()
    net, model = regression(amp_level="O2", loss_scale_manager=manager)
    model.train(2, data())
    assert manager.get_loss_scale() == 2**18
    assert not net.weight.asnumpy().any()
    model.train(30, data())
    np.testing.assert_allclose(net.weight.asnumpy().T, descended(30), atol=0.03)


def test_a_fixed_scale_that_the_optimizer_undoes():
    net = nn.Dense(3, 1, "zeros", has_bias=False)
    optimizer = nn.SGD(net.trainable_params(), 0.1, loss_scale=8.0)
    manager = amp.FixedLossScaleManager(8.0, drop_overflow_update=False)
    Model(amp.build_train_network(net, optimizer, nn.MSELoss(), loss_scale_manager=manager)).train(1, data())
    np.testing.assert_allclose(net.weight.asnumpy().T, descended(1), atol=1e-5)


def test_load_param_into_net():
    net = nn.Dense(2, 1, "zeros")
    values = {"net.weight": Parameter(np.array([[1.0, 2.0]])), "other": Tensor(1)}
    with pytest.warns(UserWarning, match="not loaded by load_param_into_net: bias"):
        assert autopar.load_param_into_net(net, values) == (["bias"], ["other"])
    assert (net.weight.tolist(), net.weight.dtype) == ([[1, 2]], autopar.float32)
    with pytest.raises(RuntimeError, match=r"'bias' is Float32 of shape \(2,\)"):
        autopar.load_param_into_net(net, {"weight": Tensor([[5.0, 5.0]]), "bias": Tensor([1.0, 1.0])})
    assert net.weight.tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: regression(amp_level="O9"), ValueError, "O9"),
        (lambda: regression(loss_scale=3), ValueError, "no argument"),
        (lambda: Model(nn.ReLU(), metrics={"acc"}), ValueError, "'loss_fn' or 'eval_network'"),
        (lambda: Model(nn.ReLU(), nn.MSELoss()).eval(data()), ValueError, "'metrics'"),
        (lambda: regression()[1].train(0, data()), ValueError, "'epoch'"),
        (lambda: regression()[1].train(1, []), ValueError, "no batches"),
        (lambda: regression()[1].train(1, data(), print), TypeError, "Callback"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_fit_evaluates_between_epochs(capsys):
    class Notes(autopar.Callback):
        def __init__(self):
            self.seen = []

        def epoch_end(self, run_context):
            self.seen.append(list(run_context.original_args().eval_results))

        def on_eval_begin(self, run_context):
            self.seen.append("eval")

    net, notes = nn.Dense(X.shape[1], 1), Notes()
    model = autopar.Model(net, nn.MSELoss(), nn.SGD(net.trainable_params(), 0.1), {"mse"})
    results = model.fit(4, data(), data(), 2, [notes, autopar.LossMonitor(0)])
    assert notes.seen == [[], "eval", ["mse"]] * 2 and results == model.eval(data())
    assert capsys.readouterr().out.splitlines()[-1] == f"Eval result: epoch 4, metrics: {results}"


@pytest.mark.parametrize(("level", "inner"), [("O0", "Float32"), ("O1", "Float32"), ("O3", "BFloat16")])
def test_auto_mixed_precision_casts_the_layers_of_its_level(level, inner):
    class Noting(nn.Cell):
        def construct(self, x):
            seen.append(str(x.dtype))
            return x

    seen, net = [], nn.SequentialCell(nn.Dense(1, 1, "ones", "zeros"), Noting())
    result = amp.auto_mixed_precision(net, level, autopar.bfloat16)(Tensor([[257.0]]))
    assert (seen, result.dtype, result.item()) == ([inner], autopar.float32, 257 if level == "O0" else 256)


def test_a_loss_scaler_in_a_step_that_is_a_function(mode):
    weight, scaler = Parameter(Tensor([1.0])), amp.DynamicLossScaler(2**17, 2, 2)
    optimizer = nn.SGD([weight], 0.25)

    def loss():
        return scaler.scale(weight.astype(autopar.float16).sum())

    def step():
        gradients = scaler.unscale(autopar.grad(loss, None, [weight])())
        if scaler.adjust(amp.all_finite(gradients)):
            optimizer(gradients)
        return weight[0], scaler.scale_value.value()

    step = autopar.jit(step) if mode == "graph" else step
    seen = [[each.item() for each in step()] for _ in range(5)]
    assert seen == [[1, 2**16], [1, 2**15], [0.75, 2**15], [0.5, 2**16], [0.5, 2**15]]
