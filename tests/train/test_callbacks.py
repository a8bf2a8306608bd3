"""The callbacks that record a run, or steer it by a metric."""

import numpy as np
import pytest

from autopar import Model, nn, train

X = np.ones((2, 1), np.float32)
BATCHES = [(X, X)]


class Scripted(nn.Metric):
    def __init__(self, values):
        self.values = iter(values)

    def clear(self): ...

    def update(self, *inputs): ...

    def eval(self):
        return next(self.values)


def fit(values, *callbacks, name="eval_loss", **options):
    """Each step takes the weight w to w + 2 * rate * (1 - w)."""
    net = nn.Dense(1, 1, "zeros", has_bias=False)
    model = Model(net, nn.MSELoss(), nn.SGD(net.trainable_params(), 0.25), {name: Scripted(values)})
    rates = []
    note = train.LambdaCallback(
        on_train_epoch_end=lambda run: rates.append(run.original_args().optimizer.learning_rate.item())
    )
    model.fit(len(values), BATCHES, BATCHES, callbacks=[*callbacks, note], **options)
    return net.weight.item(), rates


@pytest.mark.parametrize(
    ("settings", "stopped", "steps_kept"),
    [
        ({}, 3, 3),
        ({"patience": 2}, 6, 6),
        ({"patience": 2, "restore_best_weights": True}, 6, 4),
        ({"patience": 2, "min_delta": 0.5}, 4, 4),
        ({"patience": 2, "baseline": 1.0}, 2, 2),
        ({"patience": 2, "mode": "max"}, 3, 3),
        ({"patience": 9}, 0, 7),
    ],
)
def test_early_stopping(settings, stopped, steps_kept):
    callback = train.EarlyStopping(**settings)
    weight, _ = fit([5, 4, 4.5, 3.9, 4, 4, 0], callback)
    assert (callback.stopped_epoch, weight) == (stopped, 1 - 0.5**steps_kept)


def test_epochs_without_an_evaluation_are_not_counted():
    fit([1, 2, 3, 4, 5, 6], callback := train.EarlyStopping(patience=2), valid_frequency=2)
    assert callback.stopped_epoch == 6


def test_a_metric_that_the_model_lacks_is_named():
    with pytest.raises(ValueError, match=r"'eval_loss', but there is only \['loss', 'acc'\]"):
        fit([1], train.EarlyStopping(), name="acc")


def test_the_rate_falls_on_a_plateau():
    callback = train.ReduceLROnPlateau("acc", 0.5, patience=1, cooldown=2, min_lr=0.05)
    weight, rates = fit([1, 2, 2, 2, 2, 2, 2, 2], callback, name="acc")
    assert rates == pytest.approx([0.25, 0.25, 0.125, 0.125, 0.0625, 0.0625, 0.05, 0.05])
    assert weight == pytest.approx(1 - np.prod([1 - 2 * rate for rate in [0.25, *rates[:-1]]]))


def test_a_scheduler_sets_the_rate_and_the_history_lists_each_epoch():
    history = train.History()
    _, rates = fit([7, 8, 9], train.LearningRateScheduler(lambda rate, step: rate / step), history)
    assert rates == pytest.approx([0.25, 0.125, 0.125 / 3])
    assert history.history == {"net_output": [1, 0.25, 0.0625], "eval_loss": [7, 8, 9]}
    assert history.epoch == {"epoch": [1, 2, 3]}


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (train.Precision(), [1 / 2, 2 / 3, 0]),
        (train.Recall(), [1 / 2, 1, 0]),
        (train.F1(), [1 / 2, 4 / 5, 0]),
        (train.Fbeta(2), [1 / 2, 10 / 11, 0]),
    ],
)
def test_metrics_by_class(metric, expected):
    scores, labels = np.eye(3)[[0, 1, 1, 0, 1]], np.array([0, 0, 1, 2, 1])
    metric.update(scores[:2], labels[:2])
    metric.update(scores[2:], labels[2:])
    assert metric.eval() == pytest.approx(expected)
    assert metric.eval(average=True) == pytest.approx(np.mean(expected))
