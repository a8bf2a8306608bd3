"""Summaries, the profiler and OnRequestExit."""

import io
import json
import signal
import struct

import numpy as np
import pytest

import autopar
from autopar import Tensor, dataset, nn, ops, profiler, train


def model_and_data():
    net = nn.Dense(2, 1)
    rows = np.arange(12, dtype=np.float32).reshape(6, 2) / 12
    data = dataset.NumpySlicesDataset((rows, rows[:, :1]), ["x", "y"], shuffle=False).batch(1)
    return train.Model(net, nn.MSELoss(), nn.SGD(net.trainable_params()), {"mae"}), data


def read_back(folder):
    """Each value of each file, by its name and step. A record is a length, an event, and a checksum after each."""
    events, found = pytest.importorskip("tensorboardX.proto.event_pb2"), {}
    for path in folder.glob("*tfevents*"):
        with path.open("rb") as file:
            while header := file.read(12):
                event = events.Event.FromString(file.read(struct.unpack("<QI", header)[0] + 4)[:-4])
                found |= {(value.tag, event.step): value for value in event.summary.value}
    return found


def test_a_record_holds_added_values_and_those_of_compiled_ops(tmp_path):
    pytest.importorskip("tensorboardX")
    images = pytest.importorskip("PIL.Image")

    @autopar.jit
    def step(x):
        ops.ScalarSummary()("total", x.sum())
        ops.HistogramSummary()("elements", x)
        return x

    with train.SummaryRecord(tmp_path) as record, train.SummaryRecord(tmp_path) as other:
        step(Tensor([1.0, 2.0, 4.0]))
        record.add_value("image", "stripes", Tensor([[[[0.0, 1.0]]]]))
        record.record(3)
        other.add_value("scalar", "half", Tensor([0.5], autopar.bfloat16))
        other.record(4)
        found = read_back(tmp_path)  # before they are closed
        with pytest.raises(ValueError, match="'pair' should have one element"):
            record.add_value("scalar", "pair", ops.ones(2))
    assert sorted(found) == [("elements", 3), ("half", 4), ("stripes", 3), ("total", 3)]
    assert (found["total", 3].simple_value, found["half", 4].simple_value) == (7, 0.5)
    assert (found["elements", 3].histo.num, found["elements", 3].histo.sum_squares) == (3, 21)
    picture = images.open(io.BytesIO(found["stripes", 3].image.encoded_image_string))
    assert np.asarray(picture)[0, :, 0].tolist() == [0, 255]


def test_the_collector_records_losses_and_metrics(tmp_path):
    pytest.importorskip("tensorboardX")
    (model, data), collector, expected = model_and_data(), train.SummaryCollector(tmp_path, 3), {}

    class Losses(train.Callback):
        def step_end(self, run_context):
            if (run := run_context.original_args()).cur_step_num in (1, 3, 6):
                expected["loss", run.cur_step_num] = float(run.net_outputs)

    model.train(1, data, [collector, Losses()])
    expected["mae", 6] = model.eval(data, collector)["mae"]
    assert {key: value.simple_value for key, value in read_back(tmp_path).items()} == pytest.approx(expected)


@pytest.mark.parametrize("way", ["signal", "file", None])
def test_a_request_ends_the_run_with_a_checkpoint(tmp_path, way):
    (model, data), before = model_and_data(), signal.getsignal(signal.SIGUSR2)

    class Ask(train.Callback):
        def step_begin(self, run_context):
            if run_context.original_args().cur_step_num == 8 and way == "signal":
                signal.raise_signal(signal.SIGUSR2)
            elif run_context.original_args().cur_step_num == 8:
                (tmp_path / "exit.json").write_text(json.dumps({"GracefulExit": int(way == "file")}))

    on_exit = train.OnRequestExit(
        directory=tmp_path / "new", config_file=tmp_path / "exit.json", sig=signal.SIGUSR2
    )
    model.train(3, data, [Ask(), on_exit])
    assert signal.getsignal(signal.SIGUSR2) == before
    assert (tmp_path / "new").exists() == bool(way)
    if way:
        saved = autopar.load_checkpoint(tmp_path / "new/Net_train.ckpt")
        assert [int(saved[name]) for name in ("epoch_num", "step_num", "global_step")] == [2, 8, 8]


def steps_in(path):
    events = json.loads(path.read_text())["traceEvents"]
    assert any(event.get("cat") == "kernel" for event in events)
    return [event["name"] for event in events if event.get("cat") == "step"]


def test_the_profiler_follows_its_schedule(tmp_path):
    nets, x = [nn.ReLU(), nn.Tanh(), nn.Sigmoid()], ops.ones(4)
    plan = profiler.schedule(wait=1, warmup=1, active=2, repeat=2, skip_first=1)
    with profiler.profile(
        schedule=plan, on_trace_ready=profiler.tensorboard_trace_handler(tmp_path)
    ) as profile:
        for step in range(14):
            nets[step % 3](x)
            profile.step()
    assert list(map(steps_in, sorted(tmp_path.iterdir()))) == [["ReLU", "Tanh"], ["Tanh", "Sigmoid"]]

    older = autopar.Profiler(output_path=tmp_path)
    for _ in range(60):
        nets[0](x)
    older.analyse()
    assert steps_in(tmp_path / "rank_0.2.trace.json") == ["ReLU"] * 50
