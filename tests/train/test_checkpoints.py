import numpy as np
import pytest

import autopar
from autopar import (
    CheckpointConfig,
    ModelCheckpoint,
    Parameter,
    Tensor,
    load_checkpoint,
    nn,
    ops,
    save_checkpoint,
)
from autopar.common.initializer import initializer
from autopar.train import callback

X, Y = np.random.default_rng(0).standard_normal((2, 4, 3), np.float32)


def training(optimizer=lambda weights: nn.SGD(weights, 0.1)):
    net = nn.Dense(3, 3)
    return nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer(net.trainable_params()))


@pytest.mark.parametrize("name", ["net", "net.ckpt"])
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda weights: nn.Adam(weights, nn.CosineDecayLR(0.0, 0.1, 5)),
        lambda weights: nn.SGD(weights, 0.1, 0.9, dampening=0.5),
        lambda weights: nn.LARS(nn.Momentum(weights, 0.1, 0.9)),
        nn.AdaFactor,
    ],
)
def test_training_goes_on_as_if_undisturbed(tmp_path, name, optimizer):
    autopar.set_context(mode=autopar.PYNATIVE_MODE)
    first, second = training(optimizer), training(optimizer)
    first(X, Y), first(X, Y)
    save_checkpoint(first, tmp_path / name)
    load_checkpoint(tmp_path / name, second)
    assert [float(second(X, Y)) for _ in range(3)] == [float(first(X, Y)) for _ in range(3)]


def test_tied_weights_are_saved_once_and_stay_one(tmp_path):
    class Tied(nn.Cell):
        def __init__(self, fill):
            super().__init__()
            self.table = self.head = Parameter(initializer(fill, (5, 2)))

        def construct(self, ids):
            return (self.table[ids] @ self.head.T).sum()

    save_checkpoint(Tied("ones"), tmp_path / "net")
    net = Tied("normal")
    assert list(load_checkpoint(tmp_path / "net", net)) == ["table"]
    loss, gradient = autopar.value_and_grad(net, None, net.head)(Tensor([0, 3]))
    assert net.table is net.head and float(loss) == 20
    assert gradient.asnumpy().T.tolist() == [[7, 2, 2, 7, 2]] * 2


def test_what_was_loaded_outlasts_saving_over_it(tmp_path):
    for name in ("folder", "net.ckpt"):
        save_checkpoint({"a": X}, tmp_path / name)
        loaded = load_checkpoint(tmp_path / name)
        save_checkpoint({"a": Y, "b": loaded["a"]}, tmp_path / name)
        np.testing.assert_equal(
            [loaded["a"].asnumpy(), load_checkpoint(tmp_path / name)["b"].asnumpy()], [X, X]
        )


def test_a_folders_other_files_stay(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    save_checkpoint({"a": 1}, tmp_path), save_checkpoint({"a": 2}, tmp_path)
    assert int(load_checkpoint(tmp_path)["a"]) == 2 and (tmp_path / "model.safetensors").read_text() == "mine"


def test_saving_beside_the_file_that_mindspore_would_replace_is_refused(tmp_path):
    save_checkpoint({"a": 1}, tmp_path / "net.ckpt")
    with pytest.raises(ValueError, match=r"net\.ckpt exists"):
        save_checkpoint({"a": 2}, tmp_path / "net")
    save_checkpoint({"a": 2}, tmp_path / "net", format="sharded")
    assert [int(load_checkpoint(tmp_path / name)["a"]) for name in ("net.ckpt", "net")] == [1, 2]


def test_choosing_names(tmp_path):
    save_checkpoint(training(), tmp_path / "net", choice_func=lambda name: name != "learning_rate")
    assert list(load_checkpoint(tmp_path / "net.ckpt", filter_prefix=["g", "w"])) == ["bias"]
    assert list(load_checkpoint(tmp_path / "net", specify_prefix="g")) == ["global_step"]
    with pytest.warns(UserWarning, match="not loaded from .*: bias"):
        load_checkpoint(tmp_path / "net", nn.Dense(3, 3), choice_func=lambda name: name != "bias")


def test_random_ops_with_seeds_of_their_own_go_on(tmp_path, mode):
    class Noisy(nn.Cell):
        def __init__(self):
            super().__init__()
            self.weight, self.drop = Parameter(X), ops.Dropout(0.5, 7, 1)
            self.noises = [ops.StandardNormal(3), ops.StandardNormal(3)]

        def construct(self):
            drawn = [noise(X.shape) for noise in (*self.noises, self.noises[1])]
            return self.drop(self.weight)[0], *drawn, ops.rand(3, seed=2**40), ops.rand(3)

    first, second = Noisy(), Noisy()
    first()
    save_checkpoint(nn.SequentialCell(first), tmp_path / "net.ckpt", append_dict={"random_op": 0})
    expected = list(map(np.asarray, first()))
    load_checkpoint(tmp_path / "net.ckpt", second)
    np.testing.assert_equal(list(map(np.asarray, second())), expected)


def test_refusals(tmp_path):
    (tmp_path / "file").write_text("mine")
    for error, said, arguments, options in [
        (ValueError, "two things to save are named 'w'", ([Parameter(X, "w"), Parameter(Y, "w")], "net"), {}),
        (OSError, "it is a file", ({"a": 1}, "file"), {}),
        (NotImplementedError, "encrypt", ({"a": 1}, "net"), {"enc_key": b"0" * 16}),
        (ValueError, "another format", ({"a": 1}, "net.ckpt"), {"format": "sharded"}),
        (ValueError, "is text", ({"a": "b"}, "net.safetensors"), {}),
        (RuntimeError, "no data", ({"a": Tensor(shape=(2,), dtype=autopar.float32)}, "net"), {}),
        (TypeError, "tensors, numbers and strings", ({"a": None}, "net"), {}),
    ]:
        with pytest.raises(error, match=said):
            save_checkpoint(arguments[0], tmp_path / arguments[1], **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    with pytest.raises(ValueError, match="there is no checkpoint"):
        load_checkpoint(tmp_path / "net")
    save_checkpoint({"a": 1}, tmp_path / "net")
    with pytest.raises(ValueError, match="only one shard"):
        load_checkpoint(next((tmp_path / "net").glob("shard*")))


def test_model_checkpoint_serves_a_loop_of_your_own_and_no_evaluation(tmp_path):
    saver = ModelCheckpoint("net", tmp_path, CheckpointConfig(2))
    run = callback._InternalCallbackParam(train_network=training(), cur_epoch_num=1, batch_num=3)
    saver.begin(context := autopar.RunContext(run))
    for run.cur_step_num in (1, 2, 3):
        saver.step_end(context)
    saver.end(context)
    autopar.Model(nn.Dense(3, 3), nn.MSELoss(), metrics={"loss"}).eval([(X, Y)] * 6, saver)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["net-1_2", "net-1_3"]


def test_model_checkpoint_counts_on_and_spares_an_earlier_run(tmp_path):
    model, data = autopar.Model(training()), [(X, Y)] * 3
    config = CheckpointConfig(2, append_info=["step_num", {"epoch_num": 10, "by": "me"}])
    model.train(1, data, ModelCheckpoint("net", tmp_path, config))
    model.train(2, data, saver := ModelCheckpoint("net", tmp_path, config), initial_epoch=1)
    assert sorted(path.stem for path in tmp_path.iterdir()) == [
        "net-1_2",
        "net-1_3",
        "net_1-2_2",
        "net_1-2_3",
    ]
    saved = load_checkpoint(saver.latest_ckpt_file_name)
    assert [int(saved[name]) for name in ("step_num", "global_step", "epoch_num")] == [6, 6, 12]
    assert saved["by"] == "me"


def test_model_checkpoint_by_the_clock(tmp_path, monkeypatch):
    step = training()
    monkeypatch.setattr(callback._checkpoint.time, "monotonic", lambda: 20 * int(step.optimizer.global_step))
    config = CheckpointConfig(None, 30, None, keep_checkpoint_per_n_minutes=2)
    autopar.Model(step).train(1, [(X, Y)] * 17, ModelCheckpoint("net", tmp_path, config))
    assert {path.stem for path in tmp_path.iterdir()} == {"net-1_2", "net-1_8", "net-1_14", "net-1_17"}
