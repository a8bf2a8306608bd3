"""Which key a Parameter gets. MindSpore 2.10 and release 0.1 saved `Late` with an optimizer as the fixtures."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest

from autopar import (
    Parameter,
    Tensor,
    context,
    float16,
    load_checkpoint,
    load_param_into_net,
    nn,
    parallel,
    save_checkpoint,
)

FIXTURES = Path(__file__).with_name("fixtures")


class Late(nn.Cell):
    def __init__(self):
        super().__init__()
        self.layers = nn.CellList()
        for _ in range(2):
            self.layers.append(nn.Dense(2, 2))
        self.norm = nn.BatchNorm3d(2)

    def construct(self, x):
        return self.norm(self.layers[1](self.layers[0](x)).reshape(-1, 2, 1, 1, 1)).sum()


class Parts(nn.Cell):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Dense(2, 2, "ones", has_bias=False), nn.Dense(2, 2, "ones", has_bias=False)


def filled(number):
    return Tensor(np.full((2, 2), number, np.float32))


@pytest.mark.parametrize("name", ["names-mindspore-2.10.ckpt", "names-0.1.ckpt"])
def test_every_parameter_is_found_under_either_naming(name):
    """The weights, and then their moments, were filled with 0, 1, 2 and so on."""
    net = Late()
    optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
    assert load_param_into_net(nn.TrainOneStepCell(net, optimizer), load_checkpoint(FIXTURES / name)) == (
        [],
        [],
    )
    found = [np.unique(item.asnumpy()).item() for item in (*net.get_parameters(), *optimizer.moments)]
    assert found == list(range(14))


@pytest.mark.parametrize(
    "optimizer", [lambda weights: nn.Momentum(weights, 0.1, 0.9), nn.Adam, nn.RMSProp, nn.AdamWeightDecay]
)
@pytest.mark.parametrize("trains_the_body", [True, False])
def test_an_optimizers_state_never_stands_in_for_a_weight(tmp_path, optimizer, trains_the_body):
    net = Parts()
    step = nn.TrainOneStepCell(net, optimizer((net if trains_the_body else net.head).trainable_params()))
    save_checkpoint(step, tmp_path / "net")
    with pytest.warns(UserWarning, match=r"not loaded from .*: head\.weight$"):
        rest = load_checkpoint(tmp_path / "net", net, filter_prefix="head")
    with pytest.warns(UserWarning, match=r"head\.weight$"):
        assert load_param_into_net(net, rest)[0] == ["head.weight"]
    assert net.head.weight.asnumpy().min() == 1


@pytest.mark.filterwarnings("ignore:these Parameters were not loaded")
def test_a_prefix_is_taken_only_if_it_is_the_one_candidate():
    rng = random.Random(0)
    for _ in range(200):
        keys = [
            f"{prefix}{name}.weight" for prefix in ("", "teacher.", "student.") for name in ("body", "head")
        ]
        stored = {key: filled(2 + at) for at, key in enumerate(keys) if rng.random() < 0.4}
        missing, unused = load_param_into_net(net := Parts(), stored)
        for name, parameter in net.parameters_dict().items():
            number = int(parameter.asnumpy()[0, 0])
            assert (number == 1) == (name in missing)
            if number != 1:
                key = keys[number - 2]
                assert key not in unused
                assert key == name or [other for other in stored if other.endswith(name)] == [key]
        assert len(stored) - len(unused) == 2 - len(missing)


def test_the_names_are_mindspores():
    theirs = load_checkpoint(FIXTURES / "names-mindspore-2.10.ckpt")
    assert Late().parameters_dict().keys() == {name for name in theirs if name[0] in "01n"}


def test_lists_that_are_filled_late_never_share_a_name():
    net = nn.Cell()
    net.a, net.b, net.c = nn.CellList(), nn.SequentialCell(), nn.CellList()
    for part in (net.a, net.b, net.a, net.c):
        part.append(nn.Dense(2, 2, has_bias=False))
    assert list(net.parameters_dict()) == ["a.0.weight", "a.1.weight", "b.0.weight", "c.0.weight"]


def test_a_plan_of_release_0_1_places_every_parameter(tmp_path):
    old, new = FIXTURES / "names-0.1-plan.json", tmp_path / "plan.json"
    context.set_auto_parallel_context(
        parallel_mode="auto_parallel",
        device_num=2,
        full_batch=True,
        strategy_ckpt_load_file=old,
        strategy_ckpt_save_file=new,
    )
    net = Late()
    step = nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), 0.1, 0.9))
    parallel.plan(step, Tensor(np.ones((4, 2), np.float32)))
    before, after = (json.loads(path.read_text())["parameters"] for path in (old, new))
    del after["momentum"]  # which that release kept as a number
    assert len(after) == len(before)
    assert after == {
        name: before.get(name.replace("bn2d.", "")) or before[re.sub(r"(?=\d)", "layers.", name)]
        for name in after
    }


def test_two_candidates_are_named():
    with pytest.warns(UserWarning, match=r"Both 'a\.' and 'b\.'"):
        load_param_into_net(Parts().head, {"a.head.weight": filled(2), "b.head.weight": filled(3)})


def test_no_value_is_changed_to_fit_another_kind_of_dtype():
    net = nn.Cell()
    net.count = Parameter(np.zeros(1, np.int8))
    for value in (np.array([1.5]), np.array([300])):
        with pytest.raises(RuntimeError, match="Int8"):
            load_param_into_net(net, {"count": Tensor(value)})
    assert load_param_into_net(net, {"count": Tensor(np.array([7]))}) == ([], []) and net.count.item() == 7


def test_a_value_that_would_overflow_its_parameter_is_refused():
    net = nn.Dense(1, 1, has_bias=False, dtype=float16)
    load_param_into_net(net, {"weight": Tensor([[-np.inf]])})
    with pytest.raises(RuntimeError, match="can't hold its values"):
        load_param_into_net(net, {"weight": Tensor([[1e6]])})
