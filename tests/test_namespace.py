import importlib
import subprocess
import sys
import types

import pytest

import autopar

NAMESPACES = (
    "amp common communication context dataset mint models nn nn.optim numpy ops ops.functional parallel train"
)
LACKING = "has no 'NoSuchName'. If MindSpore has it, it is a part that autopar does not implement"


@pytest.mark.parametrize("name", ["autopar", *(f"autopar.{name}" for name in NAMESPACES.split())])
def test_a_namespace_explains_a_missing_name(name):
    module = importlib.import_module(name)
    with pytest.raises(AttributeError, match=LACKING):
        _ = module.NoSuchName
    with pytest.raises(ImportError, match=f"'NoSuchName' from '{name}'"):
        exec(f"from {name} import NoSuchName")
    with pytest.raises(ModuleNotFoundError, match=f"{name}.NoSuchName"):
        exec(f"import {name}.NoSuchName")


def test_importing_autopar_leaves_the_import_system_alone():
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "autopar"]
    assert {type(module) for module in modules} == {types.ModuleType}
    assert not [finder for finder in sys.meta_path if finder.__module__.startswith("autopar")]


def test_the_thin_layers_are_imported_on_first_use():
    code = (
        "import sys, autopar; print({'autopar.mint', 'autopar.numpy'} & {*sys.modules}, autopar.mint.ones(1))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set() [1.]\n"


def test_a_slip_gets_the_nearest_name():
    with pytest.raises(AttributeError, match="nearest name is 'Dense'"):
        _ = autopar.nn.Dence


@pytest.mark.parametrize(
    ("statement", "use", "error"),
    [
        ("import autopar.numpy as mnp", "mnp.polyval(3)", NotImplementedError),
        ("from autopar.numpy import fft", "2 * fft.fft", NotImplementedError),
        ("from autopar import SparseTensor", "SparseTensor.from_dense", AttributeError),
        ("from autopar.ops.operations.comm_ops import NeighborExchange as N", "N()", NotImplementedError),
        ("from autopar.train.train_thor import ConvertModelUtils as C", "C()", NotImplementedError),
        ("from autopar.mint.distributed import isend", "isend(1)", NotImplementedError),
        ("from autopar.ops.operations import _inner_ops as inner", "inner.Range()", NotImplementedError),
        ("from autopar import export, load", "load('x')", NotImplementedError),
        ("from autopar.train.serialization import export, load", "load('x')", NotImplementedError),
        ("from autopar.ops import ROIAlign", "ROIAlign(3)", NotImplementedError),
        ("import autopar.nn.probability.distribution as msd", "msd.Normal()", NotImplementedError),
        ("from autopar.nn.probability.distribution import Beta", "class B(Beta): pass", NotImplementedError),
    ],
)
def test_left_out_modules_import_but_refuse_use(statement, use, error):
    names = {}
    exec(statement, names)
    with pytest.raises(error, match=r"MindSpore has .*, but autopar does not implement it"):
        exec(use, names)


def test_the_base_of_users_ops_is_at_mindspores_path():
    from autopar.ops.primitive import PrimitiveWithInfer

    assert PrimitiveWithInfer is autopar.ops.PrimitiveWithInfer


def test_an_optimizer_is_in_the_module_that_mindspore_has_it_in():
    from autopar.nn.layer.math import MatMul
    from autopar.nn.optim.adafactor import AdaFactor

    assert (AdaFactor, MatMul) == (autopar.nn.AdaFactor, autopar.nn.MatMul)
    assert autopar.nn.optim.lamb.Lamb is autopar.nn.Lamb
