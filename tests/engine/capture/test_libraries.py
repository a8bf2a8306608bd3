"""Ordinary Python in `construct`, with the standard library and its objects, gives what it gives op by op."""

import array
import collections
import ctypes
import decimal
import enum
import functools
import io
import logging
import os
import queue
import sys
import types
import warnings

import numpy as np
import pytest

from autopar import Tensor, context, nn

SCRIPTS = {}


def script(falls_back=False):
    """Register a function from a Path to a `construct`, and to what happens after each of its calls."""
    return lambda function: SCRIPTS.setdefault(function.__name__, (function, falls_back))


def cell(construct):
    return type("Net", (nn.Cell,), {"construct": lambda self, x: construct(x)})()


def history(make, path):
    construct, between = make(path)
    net = cell(construct)
    seen = []
    for step in range(1, 4):
        seen.append(repr((net(Tensor([1.0, step])), between(step))))
    return seen


def nothing(step):
    pass


@script()
def settings(path):
    os.environ["SCALE"], sys.argv = "1", []
    np.set_printoptions(precision=8)
    decimal.getcontext().prec = 9

    def read(x):
        others = np.get_printoptions()["precision"] + decimal.getcontext().prec
        return x * (int(os.getenv("SCALE")) + len(sys.argv) + others)

    edits = [lambda: os.environ.update(SCALE="3"), lambda: (sys.argv.append(""), np.set_printoptions(3))]
    return read, lambda step: edits[step % 2]()


@script()
def buffers(path):
    numbers, number = array.array("f", [1]), ctypes.c_int(1)
    edits = [lambda: numbers.insert(0, 5), lambda: setattr(number, "value", 7)]
    return lambda x: x * (numbers[0] + number.value), lambda step: edits[step % 2]()


@script()
def library_base_classes(path):
    table = type("Table", (collections.UserDict,), {})(scale=1)
    member = enum.Enum("Kind", {"A": [1]}, module=__name__).A
    edits = [lambda: table.update(scale=3), lambda: member.value.append(5)]
    return lambda x: x * (table["scale"] + member.value[-1]), lambda step: edits[step % 2]()


@script()
def views_and_partials(path):
    values, times = (table := {"a": 1}).values(), functools.partial(lambda x, by: x * by, by=1)
    edits = [lambda: table.update(a=3), lambda: times.keywords.update(by=5)]
    return lambda x: times(x) + sum(values), lambda step: edits[step % 2]()


@script()
def another_class(path):
    config, other = type("A", (), {"scale": 1})(), type("B", (), {"scale": 2})
    return lambda x: x * config.scale, lambda step: setattr(config, "__class__", other)


@script()
def a_cleared_cache(path):
    scales = [1]
    scale = functools.cache(lambda: scales[-1])
    return lambda x: x * scale(), lambda step: (scales.append(step + 1), step % 2 or scale.cache_clear())


@script()
def logs(path):
    text, logger = io.StringIO(), logging.getLogger(str(path))
    logger.handlers = [handler := logging.StreamHandler(text)]
    handler.setFormatter(logging.Formatter("%(filename)s:%(lineno)d %(message)s"))
    logger.setLevel("INFO")

    def construct(x):
        logger.info("sum %s", x.sum())
        logger.debug("last %d", int(x[1]))

    return construct, lambda step: (logger.setLevel("DEBUG"), text.getvalue())


@script()
def prints(path):
    text = io.StringIO()
    return lambda x: print("x", x, int(x[1]), file=text), lambda step: text.getvalue()


@script()
def results_are_new(path):
    made = []

    def construct(x):
        x = x * 2
        x.label = "doubled"
        return x, collections.deque([1])

    net = cell(construct)

    def between(step):
        made.append(net(Tensor(1.0)))
        made[-1][1].append(step)
        return made, made[-1][0].label

    return construct, between


@script()
def a_number_that_is_stored(path):
    record = types.SimpleNamespace()

    def construct(x):
        record.last = float(x[1])

    return construct, lambda step: record.last


@script()
def a_truth_by_identity(path):
    return lambda x: x * (bool(x[1] > 1) is True), nothing


@script(falls_back=True)
def a_number_that_adds_up(path):
    record = types.SimpleNamespace(total=0.1)

    def construct(x):
        record.total += float(x[1])

    return construct, lambda step: record.total


@script(falls_back=True)
def files(path):
    path.unlink(missing_ok=True)
    return lambda x: x * os.path.exists(path), lambda step: path.touch()


@script(falls_back=True)
def a_generator_that_reads_a_file(path):
    path.write_text("1")

    def lines():
        with open(path) as file:
            yield from file

    return lambda x: x * sum(map(int, lines())), lambda step: path.write_text(str(step + 1))


@script(falls_back=True)
def an_object_written_in_c(path):
    (waiting := queue.SimpleQueue()).put(1)
    return lambda x: x * waiting.get_nowait(), lambda step: waiting.put(step + 1)


@script(falls_back=True)
def the_text_of_a_tensor(path):
    return lambda x: f"{x}", nothing


@script(falls_back=True)
def a_number_as_a_key(path):
    return lambda x: x * {2: 5}.get(int(x[1]), 0), nothing


@script(falls_back=True)
def a_generator_as_a_result(path):
    net = cell(lambda x: (x * i for i in range(2)))
    return lambda x: None, lambda step: list(net(Tensor(step)))


@script(falls_back=True)
def a_handler_that_catches_all(path):
    def construct(x):
        try:
            return x.sum().item()
        except Exception:
            return 0

    return construct, nothing


@script(falls_back=True)
def a_handler_for_an_index(path):
    def construct(x):
        try:
            return x[int(x[1])]
        except IndexError:
            return x[0] - 1

    return construct, nothing


@script(falls_back=True)
def a_tensor_by_identity(path):
    held = Tensor(1.0)
    net = cell(lambda x: x * (2 if x is held else 3))
    return lambda x: None, lambda step: net(held if step > 1 else Tensor(1.0))


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script(name, default_mode, tmp_path, monkeypatch):
    make, falls_back = SCRIPTS[name]
    monkeypatch.setenv("SCALE", "")
    monkeypatch.setattr(sys, "argv", [])
    with np.printoptions(), decimal.localcontext():
        with pytest.warns(match="op by op") if falls_back else warnings.catch_warnings(action="error"):
            compiled = history(make, tmp_path / "file")
        context.set_context(mode=context.PYNATIVE_MODE)
        assert compiled == history(make, tmp_path / "file")


def test_a_warning_is_given_at_each_call_and_at_its_line():
    def construct(x):
        warnings.warn("careful", stacklevel=1)

    net = cell(construct)
    with pytest.warns(match="careful") as warned:
        net(Tensor(1.0)), net(Tensor(1.0))
    assert [(each.filename, each.lineno) for each in warned] == [
        (__file__, construct.__code__.co_firstlineno + 1)
    ] * 2
