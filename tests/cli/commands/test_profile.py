import json
import re

from tests.cli.helpers import autopar

SCRIPT = """
import numpy as np
from autopar import communication, context, nn

communication.init()
context.set_auto_parallel_context(parallel_mode="auto_parallel", full_batch=True, strategy="data_parallel")
net = nn.SequentialCell(nn.Dense(16, 4), nn.Dense(4, 1 << 15), nn.Dense(1 << 15, 4))
step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.SGD(net.trainable_params()))
for _ in range(60):
    step(np.ones((8, 16), np.float32), np.ones((8, 4), np.float32))
"""


def test_the_trace_has_every_ranks_calls_inside_their_steps(tmp_path, backend):
    (tmp_path / "script.py").write_text(SCRIPT)
    _, err = autopar("run", "-n", 2, "--profile", "trace.json", "script.py", cwd=tmp_path)
    assert re.search(r"^TrainOneStepCell +50( +[\d.]+ [um]?s){4}$", err, re.MULTILINE), err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["script.py", "trace.json"]

    events = [
        event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if "ts" in event
    ]
    for rank in (0, 1):
        own = [event for event in events if event["pid"] == rank]
        assert sum(event["cat"] == "step" for event in own) == 50
        assert {event["cat"] for event in own} == {"step", "kernel", "collective"}
        assert any("script.py:10" in origin for event in own for origin in event["args"]["from"])
        if backend != "cpu":  # which overlaps only between hosts
            for name in ("start_all_reduce", "wait_all_reduce"):
                found = next(event for event in own if event["name"] == name)
                assert found["cat"] == "collective" and "script.py:10" in found["args"]["from"][0]
        for event in own:
            if event["cat"] == "step":
                step = event
            assert step["ts"] - 1 <= event["ts"] <= event["ts"] + event["dur"] <= step["ts"] + step["dur"] + 1


def test_a_trace_that_cannot_be_written_is_refused_before_the_job(tmp_path):
    (tmp_path / "script.py").write_text("print('ran')")
    out, err = autopar("run", "--profile", "missing/trace.json", "script.py", cwd=tmp_path, status=2)
    assert "can't write missing/trace.json" in err and not out
