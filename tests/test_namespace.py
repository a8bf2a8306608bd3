import importlib
import pkgutil

import pytest

import autopar

PUBLIC = [
    "autopar",
    *(
        module.name
        for module in pkgutil.walk_packages(autopar.__path__, "autopar.")
        if module.name.split(".")[1] not in ("cli", "engine", "__main__")
    ),
]
LACKING = "has no 'NoSuchName'. If MindSpore has it, it is a part that autopar does not implement"


def test_every_public_module_explains_a_missing_name():
    assert {"autopar.context", "autopar.nn.layer.basic", "autopar.models"} < set(PUBLIC)
    for name in PUBLIC:
        module = importlib.import_module(name)
        with pytest.raises(AttributeError, match=LACKING):
            _ = module.NoSuchName
        with pytest.raises(ImportError, match=LACKING):
            exec(f"from {name} import NoSuchName")
        assert not hasattr(module, "NoSuchName")


@pytest.mark.parametrize("statement", ["import autopar.NoSuchName", "from autopar.nn.NoSuchName.x import y"])
def test_a_missing_module_is_explained(statement):
    with pytest.raises(ModuleNotFoundError, match=LACKING):
        exec(statement)


def test_a_slip_gets_the_nearest_name():
    with pytest.raises(AttributeError, match="nearest name is 'Dense'"):
        _ = autopar.nn.Dence


@pytest.mark.parametrize(
    ("statement", "use", "error"),
    [
        ("import autopar.numpy as mnp", "mnp.ones(3)", AttributeError),
        ("from autopar import numpy as mnp", "mnp.pi", AttributeError),
        (
            "from autopar.train.summary.summary_record import SummaryRecord as R",
            "R('x')",
            NotImplementedError,
        ),
        ("from autopar.ops.operations import _inner_ops as inner", "inner.Range()", AttributeError),
        ("from autopar import export, load", "load('x')", NotImplementedError),
        ("from autopar.train.serialization import export, load", "load('x')", NotImplementedError),
        ("from autopar.numpy import ones", "ones(3)", NotImplementedError),
        ("import autopar.nn.probability.distribution as msd", "msd.Normal()", AttributeError),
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
