"""Going on from a file of ModelCheckpoint. The oracle is the run that was never stopped."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest

import autopar
from autopar import CheckpointConfig, ModelCheckpoint, dataset, load_checkpoint, nn, ops

ROWS = np.random.default_rng(0).standard_normal((2, 6, 3), np.float32)


@pytest.fixture(autouse=True)
def op_by_op():
    autopar.set_context(mode=autopar.PYNATIVE_MODE)


def listed(rows=ROWS):
    return [(rows[0, at : at + 2], rows[1, at : at + 2]) for at in range(0, rows.shape[1], 2)]


def shuffled(rows=ROWS):
    return dataset.NumpySlicesDataset(tuple(rows), ["x", "y"], shuffle=True).batch(2)


def augmented(rows=ROWS):
    return shuffled(rows).map(lambda x: (x + np.random.rand() + random.random()).astype(np.float32), "x")


def new_model(seed):
    autopar.set_seed(seed), random.seed(seed)
    net = nn.SequentialCell(nn.Dense(3, 3), nn.Dropout(p=0.5))
    return autopar.Model(net, nn.MSELoss(), nn.Adam(net.trainable_params(), 0.1))


class Log(autopar.Callback):
    def __init__(self):
        self.steps = []

    def step_end(self, run_context):
        run = run_context.original_args()
        self.steps.append((run.cur_epoch_num, run.cur_step_num, float(run.net_outputs)))


def saved_run(folder, data, format="ckpt"):
    list(itertools.islice(data, 2))  # a pass that is left early changes the later orders
    config = CheckpointConfig(1, keep_checkpoint_max=99, append_info=["epoch_num"], format=format)
    new_model(1).train(3, data, [log := Log(), ModelCheckpoint("p", folder, config)])
    return log.steps


@pytest.mark.parametrize(
    ("data", "format"), [(listed, "safetensors"), (shuffled, "sharded"), (augmented, "ckpt")]
)
def test_every_step_goes_on_as_the_undisturbed_run(tmp_path, data, format):
    undisturbed = saved_run(tmp_path, data(), format)
    files = sorted(tmp_path.iterdir())
    assert len(files) == len(undisturbed) == 9
    for done, file in enumerate(files, 1):
        for counts_whole_epochs in (False, True):
            model = new_model(1)
            ops.rand(2), np.random.rand(), random.random()
            saved = load_checkpoint(file, model.train_network)
            first = done // 3 if counts_whole_epochs else int(saved["epoch_num"])
            model.train(3, data(), log := Log(), initial_epoch=first)
            assert log.steps == undisturbed[done:]


def test_the_file_saved_at_the_end_goes_on_with_the_next_order(tmp_path):
    undisturbed = saved_run(tmp_path, shuffled())
    list(data := shuffled())
    new_model(1).train(2, data, ModelCheckpoint("last", tmp_path, CheckpointConfig(100)))
    load_checkpoint(tmp_path / "last-2_3.ckpt", (model := new_model(1)).train_network)
    model.train(3, shuffled(), log := Log(), initial_epoch=2)
    assert log.steps == undisturbed[6:]


class Plateau(autopar.Callback):
    """Lowers the rate a little at each step, and more after an epoch whose losses add up to no new best."""

    def begin(self, run_context):
        self.best, self.total = np.inf, 0.0

    def state_dict(self):
        return {"best": self.best, "total": self.total}

    def step_end(self, run_context):
        run = run_context.original_args()
        self.total += float(run.net_outputs)
        run.optimizer.learning_rate *= 0.9

    def epoch_end(self, run_context):
        run_context.original_args().optimizer.learning_rate *= 0.5 + 0.1 * min(self.total / self.best, 2)
        self.best, self.total = min(self.best, self.total), 0.0


class StopAt(autopar.Callback):
    def __init__(self, step):
        self.step = step

    def step_end(self, run_context):
        if run_context.original_args().cur_step_num == self.step:
            run_context.request_stop()


@pytest.mark.parametrize("interval", [1, 100])
def test_what_later_callbacks_change_is_saved(tmp_path, interval):
    new_model(1).train(3, listed(), [Plateau(), undisturbed := Log()])
    for done in (2, 3, 4):
        saver = ModelCheckpoint(f"p{done}", tmp_path, CheckpointConfig(interval))
        new_model(1).train(3, listed(), [saver, Plateau(), StopAt(done)])
        load_checkpoint(saver.latest_ckpt_file_name, (model := new_model(1)).train_network)
        model.train(3, listed(), [Plateau(), log := Log()], initial_epoch=done // 3)
        assert log.steps == undisturbed.steps[done:]


def test_a_sink_size_that_is_no_pass_is_refused():
    new_model(1).train(1, listed(), log := Log(), dataset_sink_mode=True, sink_size=3)
    assert len(log.steps) == 3
    with pytest.raises(ValueError, match="'sink_size' is 2"):
        new_model(1).train(1, listed(), dataset_sink_mode=True, sink_size=2)


def test_a_stored_position_of_version_1_goes_on():
    data = [(np.full((2, 3), number, np.float32),) * 2 for number in range(3)]
    load_checkpoint(
        Path(__file__).with_name("fixtures") / "position-v1.ckpt", (model := new_model(1)).train_network
    )
    model.train(2, data, log := Log(), initial_epoch=1)
    assert [step for _, step, _ in log.steps] == [3, 4, 5, 6]


def test_a_resumed_run_can_be_resumed(tmp_path):
    undisturbed, file = saved_run(tmp_path, augmented()), tmp_path / "p-1_2.ckpt"
    for turn, (epoch, name) in enumerate([(1, "q-2_1"), (2, "q-2_2"), (2, "q-3_1")]):
        load_checkpoint(file, (model := new_model(1)).train_network)
        saver = ModelCheckpoint("q", tmp_path / str(turn), CheckpointConfig(keep_checkpoint_max=99))
        model.train(3, augmented(), [log := Log(), saver], initial_epoch=epoch)
        assert log.steps == undisturbed[(2, 4, 5)[turn] :]
        file = tmp_path / str(turn) / f"{name}.ckpt"


@pytest.mark.parametrize("data", [listed, shuffled, augmented])
def test_other_data_is_refused_wherever_it_differs(tmp_path, data):
    saved_run(tmp_path, data())
    changed = [ROWS + (np.arange(6) == row)[:, None].astype(np.float32) for row in range(6)]
    for rows in [*changed, ROWS[:, :4], np.stack([ROWS[0] * 2, ROWS[1]])]:
        load_checkpoint(tmp_path / "p-2_1.ckpt", (model := new_model(1)).train_network)
        with pytest.raises(ValueError, match=r"from step 1 of epoch 2.*other data"):
            model.train(3, data(rows), initial_epoch=2)
    load_checkpoint(tmp_path / "p-2_1.ckpt", model.train_network, filter_prefix="train_position")
    model.train(3, data(ROWS[:, :4]), log := Log(), initial_epoch=2)
    assert len(log.steps) == 2


def test_noise_that_no_seed_decides_is_not_taken_for_other_data(tmp_path):
    def noisy():
        return shuffled().map(lambda x: x + np.random.default_rng().random(1, np.float32), "x")

    saved_run(tmp_path, noisy())
    load_checkpoint(tmp_path / "p-2_1.ckpt", (model := new_model(1)).train_network)
    model.train(3, noisy(), log := Log(), initial_epoch=2)
    assert [step for _, step, _ in log.steps] == [5, 6, 7, 8, 9]


def test_a_callback_that_draws_is_not_taken_for_other_data(tmp_path):
    class Drawing(autopar.Callback):
        def step_begin(self, run_context):
            if run_context.original_args().cur_step_num == self.step:
                np.random.rand()

    for Drawing.step in (1, 4):
        new_model(1).train(2, augmented(), [Drawing(), ModelCheckpoint(f"p{Drawing.step}", tmp_path)])
        load_checkpoint(tmp_path / f"p{Drawing.step}-2_2.ckpt", (model := new_model(1)).train_network)
        model.train(2, augmented(), log := Log(), initial_epoch=2)
        assert len(log.steps) == 1


def test_other_rows_are_noticed_in_an_order_that_no_seed_decides(tmp_path):
    def own_order(rows=ROWS):
        return dataset.GeneratorDataset(
            lambda: iter(random.SystemRandom().sample(list(zip(*rows, strict=True)), 6)), ["x", "y"]
        ).batch(2)

    saved_run(tmp_path, own_order())
    load_checkpoint(tmp_path / "p-2_3.ckpt", (model := new_model(1)).train_network)
    with pytest.raises(ValueError, match="other data"):
        model.train(3, own_order(ROWS + 1), initial_epoch=2)


def test_data_without_an_end_goes_on_within_its_one_epoch(tmp_path):
    new_model(1).train(1, shuffled().repeat(), [ModelCheckpoint("p", tmp_path), whole := Log(), StopAt(5)])
    load_checkpoint(tmp_path / "p-1_4.ckpt", (model := new_model(1)).train_network)
    model.train(1, shuffled().repeat(), [log := Log(), StopAt(5)])
    assert log.steps == whole.steps[4:]


def test_the_weights_alone_start_a_new_run_with_its_own_seed(tmp_path):
    saved_run(tmp_path, listed())
    runs = []
    for seed in (2, 3):
        load_checkpoint(tmp_path / "p-1_2.ckpt", (model := new_model(seed)).predict_network)
        model.train(1, listed(), log := Log())
        runs.append(log.steps)
    assert len(runs[0]) == 3 and runs[0] != runs[1]


@pytest.mark.parametrize("bad_step", range(3))
def test_a_nan_batch_ends_the_run_and_displaces_nothing(tmp_path, bad_step):
    data, model = listed() * 2, new_model(1)
    data[bad_step] = (np.full((2, 3), np.nan, np.float32),) * 2
    model.predict_network.mask = autopar.Parameter(np.array([0, -np.inf]), requires_grad=False)
    with pytest.raises(ValueError, match="no longer finite"):
        model.train(1, data, ModelCheckpoint("p", tmp_path, CheckpointConfig(keep_checkpoint_max=1)))
    assert [file.name for file in tmp_path.iterdir()] == [f"p-1_{bad_step}.ckpt"] * bool(bad_step)
