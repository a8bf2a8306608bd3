"""A compiled call reads and changes Python's state as the same call does op by op."""

import collections
import dataclasses
import decimal
import functools
import itertools
import os
import queue
import random
import re
import runpy
import sys
import time
import types
import warnings

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, context, nn, ops
from tests.mpi import run_ranks

PROGRAM = """
import collections, dataclasses, functools, types
import numpy as np
import autopar
from autopar import Tensor, nn

@dataclasses.dataclass(slots=True)
class Slots:
    value: object

class Box:
    def __init__(self, value):
        self.hidden = value
    value = property(lambda self: self.hidden, lambda self, value: setattr(self, "hidden", value))

def module(value):
    made = types.ModuleType("settings")
    made.value = value
    return made

Pair = collections.namedtuple("Pair", "left right")
{globals}

class Net(nn.Cell):
    {members}
    def __init__(self):
        super().__init__()
        {attributes}

    def construct(self, x, extra):
        y = x * 1
        {body}
        return y

self = Net()
call = {call}
"""

HOLDERS = [
    ("[0, {}]", "[1]"),
    ("{{'key': {}}}", "['key']"),
    ("collections.OrderedDict(key={})", "['key']"),
    ("collections.deque([{}])", "[0]"),
    ("types.SimpleNamespace(field={})", ".field"),
    ("np.array([None, [{}]], object)", "[1][0]"),
    ("Slots({})", ".value"),
    ("Box({})", ".value"),
    ("module({})", ".value"),
    ("type('Settings', (), dict(field={}))", ".field"),
    ("Pair(0, [{}])", ".right[0]"),
]
READS = [
    "y = y + {}",
    "y = y + sum({} for _ in range(2))",
    "y = (lambda: y - {})()",
    "y = y + {} if x.sum() > 0 else y",
]
NUMBER_WRITES = ["{0} = 3.0", "{0} += 1", "{0} = -{0}"]
TENSOR_WRITES = [
    "{0} = {0} + x",
    "{0}[0] = x[1]",
    "{0} = y",
    "{0} = x",
    "if x[0] > 0: {0}[1] = y[0]",
    "{0} += x",
    "{0}.view(1, 2)[0][1] = y[0]",
]
ARGUMENT_WRITES = ["x[0] = y[1] + 1", "x += 1", "extra['last'] = y * 2", "extra['rows'][0] = x[0]"]


def generated(seed):
    """A program, its variables, and the statements that a script runs between its calls."""
    rng = random.Random(seed)
    parts, places, body = {"globals": [], "members": [], "attributes": []}, {}, []
    for index in range(3):
        kind = rng.choice(["number", "array", "tensor", "tensor"])
        value = {"number": "1.0", "array": "np.ones(2)", "tensor": "Tensor([1.0, 2.0])"}[kind]
        path = "[1]" * (kind == "array")
        for holder, step in rng.choices(HOLDERS, k=rng.randrange(4)):
            value, path = holder.format(value), step + path
        home = rng.choice(list(parts))
        parts[home].append(f"{'self.' * (home == 'attributes')}v{index} = {value}")
        if home == "globals":
            body.insert(0, f"global v{index}")
        place = f"{'' if home == 'globals' else rng.choice(['self.', 'Net.'][: 1 + (home == 'members')])}v{index}{path}"
        places[place] = kind
        lines = [rng.choice(READS).format(f"float({place})" if kind == "array" else place)]
        if rng.random() < (0.8 if kind == "tensor" else 0.3):
            lines.append(rng.choice(TENSOR_WRITES if kind == "tensor" else NUMBER_WRITES).format(place))
        body += rng.sample(lines, len(lines))
    body += rng.sample(ARGUMENT_WRITES, rng.randrange(2))
    text = PROGRAM.format(
        globals="\n".join(parts["globals"]),
        members="\n    ".join(parts["members"]),
        attributes="\n        ".join(parts["attributes"]),
        body="\n        ".join(body),
        call=rng.choice(["self", "self", "autopar.value_and_grad(self)"]),
    )
    edits = []
    for number in range(5):
        place = rng.choice(list(places))
        is_tensor = places[place] == "tensor"
        forms = ["{} = Tensor([{}.0, 0.5])", "{}[1] = {}"] if is_tensor else ["{} = {}.5"]
        edits.append(rng.choice([*forms, "pass"]).format(place, number))
    return text, list(places), edits


def history(path, places, edits):
    """All that a script can see after each call."""
    names = {}
    exec(compile(path.read_text(), str(path), "exec"), names)
    seen = []
    for step, edit in enumerate(edits):
        x, extra = Tensor([(-1.0) ** step, step]), {"rows": Tensor([0.0, 0.0]), "last": None}
        result = names["call"](x, extra)
        visible = [result, x, *extra.values(), *(eval(place, names) for place in places)]
        seen.append([np.array(item).tolist() for item in visible])
        exec(edit, names)
    return seen


@pytest.mark.parametrize("seed", range(int(os.environ.get("AUTOPAR_TEST_PROGRAMS", 24))))
def test_generated_programs(seed, tmp_path, default_mode):
    text, places, edits = generated(seed)
    (path := tmp_path / "program.py").write_text(text)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        compiled = history(path, places, edits)
    context.set_context(mode=context.PYNATIVE_MODE)
    assert compiled == history(path, places, edits), text
    messages = [str(warning.message) for warning in warned]
    assert len(messages) <= 1
    for message in messages:
        assert "reaches in another way" in message or re.search(r"\+= 1|= -", text), text


def cell(construct, **attributes):
    net = type("Net", (nn.Cell,), {"construct": construct})()
    for name, value in attributes.items():
        setattr(net, name, value)
    return net


def counts(self, x):
    self.n += 1
    return x * self.n


def logs(self, x):
    self.log.append(x)
    return x * len(self.log)


def grows(self, x):
    self.rows = ops.cat([self.rows, x.reshape(1)])
    return self.rows.sum()


def iterates(self, x):
    return x * next(self.numbers)


def draws_in_numpy(self, x):
    return x * np.random.rand()


def draws_a_normal(self, x):  # every second one leaves the bit generator as it is
    return x * np.random.randn()


def draws_in_python(self, x):
    return x * random.random()


def draws_from_its_own(self, x):
    return x * self.generator.random()


def makes_a_layer(self, x):
    return nn.Dense(1, 1)(x.reshape(1, 1)).sum()


def waits_for_a_queue(self, x):
    return x * self.queue.get_nowait()


def three_calls(construct):
    random.seed(0)
    np.random.seed(0)
    autopar.set_seed(0)
    waiting = queue.Queue()
    waiting.queue.extend(range(9))
    state = {"n": 0, "log": [], "rows": Tensor([0.0]), "numbers": itertools.count(1)}
    net = cell(construct, generator=np.random.default_rng(0), queue=waiting, **state)
    return [float(net(Tensor(1.0))) for _ in range(3)]


DRAWS = [draws_in_numpy, draws_a_normal, draws_in_python, draws_from_its_own, makes_a_layer]


def at_its_line(construct):
    return f"test_outside_state.py:{construct.__code__.co_firstlineno + 1}: "


@pytest.mark.parametrize("construct", [counts, logs, grows, iterates, waits_for_a_queue, *DRAWS])
def test_what_no_graph_can_keep_runs_op_by_op_or_is_refused(construct, default_mode):
    with pytest.warns(UserWarning, match=f"{at_its_line(construct)}.*op by op") as warned:
        compiled = three_calls(construct)
    assert len(warned) == 1 and len(set(compiled)) == 3
    context.set_auto_parallel_context(parallel_mode="auto_parallel")
    with pytest.raises(RuntimeError, match=at_its_line(construct)):
        three_calls(construct)
    context.reset_auto_parallel_context()
    context.set_context(mode=context.PYNATIVE_MODE)
    assert compiled == three_calls(construct)


@pytest.mark.parametrize("construct", DRAWS)
def test_a_draw_is_a_constant_of_a_graph_that_was_asked_for(construct):
    with pytest.warns(UserWarning, match=f"{at_its_line(construct)}.*constant") as warned:
        compiled = three_calls(construct)
    context.set_context(mode=context.PYNATIVE_MODE)
    assert len(warned) == 1 and compiled == three_calls(construct)[:1] * 3


@pytest.mark.parametrize(
    "source", [lambda: np.random.default_rng().random(), lambda: time.perf_counter_ns() % 999_983]
)
def test_entropy_and_clocks_are_read_at_each_call(source, default_mode):
    net = cell(lambda self, x: x * source())
    with pytest.warns(UserWarning, match="op by op"):
        assert len({float(net(Tensor(1.0))) for _ in range(3)}) == 3


@pytest.mark.parametrize("parallel_mode", ["stand_alone", "auto_parallel"])
def test_state_in_plain_tensors_needs_one_graph(parallel_mode, graphs):
    def construct(self, x):
        h, c = self.state
        self.state = h + x, c * 2
        self.cache[1] = h
        self.last = c
        return h

    context.set_auto_parallel_context(parallel_mode=parallel_mode)
    net = cell(construct, state=(Tensor(0.0), Tensor(1.0)), cache=Tensor([9.0, 9.0]))
    assert [float(net(Tensor(1.0))) for _ in range(3)] == [0, 1, 2]
    assert (net.cache.tolist(), float(net.last), len(graphs)) == ([9, 2], 4, 1)


def test_a_cache_that_is_filled_once_is_compiled(graphs):
    def construct(self, x):
        if x.shape not in self.tables:
            self.tables[x.shape] = ops.arange(len(x))
        return x + self.tables[x.shape]

    net = cell(construct, tables={})
    assert [net(Tensor([1, 1])).tolist() for _ in range(4)] == [[1, 2]] * 4
    assert len(graphs) == 2


def test_state_that_no_code_names_causes_no_new_graph(graphs):
    net = cell(lambda self, x: x * self.config.scale, config=types.SimpleNamespace(scale=2.0), losses=[])
    for step in range(3):
        net.losses.append(float(net(Tensor(1.0))))
        net.config.step, net.config.scale = step, float("2")
    assert (net.losses, len(graphs)) == ([2, 2, 2], 1)


def test_a_dict_that_is_indexed_by_literals_is_guarded_item_by_item(graphs):
    config = {"scale": 2.0, "step": 0, "losses": []}
    net = cell(lambda self, x: x * config["scale"])
    for scale in (2.0, 2.0, 2.0, 3.0):
        config.update(scale=scale, step=config["step"] + 1)
        config["losses"].append(float(net(Tensor(1.0))))
    assert (config["losses"], len(graphs)) == ([2, 2, 2, 3], 2)


def test_a_stored_view_follows_its_parameter():
    def construct(self, x):
        if self.row is None:
            self.row = self.weight[0]
        return x * self.row

    net = cell(construct, row=None, weight=Parameter(Tensor([2.0])))
    with pytest.warns(UserWarning, match="view"):
        assert float(net(Tensor(1.0))) == 2
    net.weight.set_data(3.0)
    assert float(net(Tensor(1.0))) == 3


def test_a_memoized_tensor_serves_every_graph():
    total = functools.cache(lambda: ops.ones(2000).sum())
    scaled = autopar.jit(lambda x: x.sum() * total())
    assert [float(scaled(Tensor([1.0] * size))) for size in (1, 2)] == [2000, 4000]


def test_the_context_is_guarded():
    scaled = autopar.jit(lambda x: x * (2 if context.get_auto_parallel_context("gradients_mean") else 1))
    assert float(scaled(Tensor(1.0))) == 1
    context.set_auto_parallel_context(gradients_mean=True)
    assert float(scaled(Tensor(1.0))) == 2


def test_each_rank_gets_back_its_rows_of_a_written_argument():
    script = """
        import pytest
        from autopar import Parameter, Tensor, communication, context, jit, nn

        class Net(nn.Cell):
            total = Tensor(0.0)

            def construct(self, x):
                x[:] = x + x.sum()
                self.total = self.total + x.sum()

        communication.init()
        context.set_auto_parallel_context(parallel_mode="auto_parallel", full_batch=False)
        rank, net = communication.get_rank(), Net()
        for _ in range(3):
            net(x := Tensor([[1.0, 2.0], [3.0]][rank]))
        assert (x.tolist(), float(net.total)) == ([[7, 8], [9]][rank], 72)
        weight = Parameter(Tensor([1.0, 2.0]))
        with pytest.raises(ValueError, match="read-only copy"):
            jit(lambda: weight[:1])()[0] = 7
        first = jit(lambda: weight[:1])()
        jit(lambda: weight.sum())()
        assert first.tolist() == [1]
        jit(lambda: weight.add_(1))()
        with pytest.raises(ValueError, match="written to since"):
            first.tolist()
    """
    assert run_ranks(2, script).returncode == 0


def test_attributes_that_c_code_keeps_are_guarded():
    digits = decimal.Context(prec=3)
    scaled = autopar.jit(lambda x: x * digits.prec + 1)
    seen = [float(scaled(Tensor(1.0))), float(scaled(Tensor(2.0)))]
    digits.prec = 5
    assert [*seen, float(scaled(Tensor(1.0)))] == [4, 7, 6]


def test_reads_by_computed_names_the_environment_and_shared_memory_are_guarded(monkeypatch):
    def construct(self, x):
        return x * getattr(self, "ab"[:1], 1) * int(os.environ["SCALE"]) * self.shared

    memory = np.ones((), np.float32)
    net = cell(construct, shared=Tensor.from_numpy(memory))
    monkeypatch.setenv("SCALE", "1")
    seen = [float(net(Tensor(1.0)))]
    for edit in (
        lambda: setattr(net, "a", 2),
        lambda: monkeypatch.setenv("SCALE", "3"),
        lambda: memory.fill(5),
    ):
        edit()
        seen.append(float(net(Tensor(1.0))))
    assert seen == [1, 2, 6, 30]


def test_a_tensor_passed_twice_sees_a_write_through_either_name():
    def fill(x, y):
        x[0] = 7
        return y.sum()

    x = Tensor([1.0, 1.0])
    with pytest.warns(UserWarning, match="another way"):
        assert float(autopar.jit(fill)(x, x)) == 8


def test_a_result_keeps_its_class():
    @dataclasses.dataclass
    class Result:
        loss: Tensor

    ordered = autopar.jit(lambda x: collections.OrderedDict(loss=x + 1))(Tensor(1.0))
    assert (type(ordered), float(ordered["loss"])) == (collections.OrderedDict, 2)
    with pytest.warns(UserWarning, match="op by op"):
        assert float(autopar.jit(lambda x: Result(x + 1))(Tensor(1.0)).loss) == 2


def test_a_parameter_can_be_made_at_the_first_call():
    def construct(self, x):
        if self.weight is None:
            self.weight = Parameter(Tensor(np.full(x.shape, 2.0, np.float32)))
        return x * self.weight

    net = cell(construct, weight=None)
    assert net(Tensor([1.0])).tolist() == [2]
    net.trainable_params()[0].set_data(3.0)
    assert net(Tensor([1.0])).tolist() == [3]


def test_a_float_that_a_tensor_chooses_keeps_float64():
    scaled = autopar.jit(lambda x: x * (0.3 if x > 0 else 0.1))
    assert float(scaled(Tensor(1.0, autopar.float64))) == 0.3
    assert scaled(Tensor(1.0)).dtype is autopar.float32


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the statement is new in Python 3.12")
def test_a_type_statement(tmp_path):
    (path := tmp_path / "alias.py").write_text(
        "def double(x):\n    type Rows[T] = list[T]\n    return x * 2\n"
    )
    assert float(autopar.jit(runpy.run_path(str(path))["double"])(Tensor(2.0))) == 4
