"""What a plan says of itself: as text, as data and as a page."""

import shutil

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, context, nn, ops, parallel
from autopar.engine.ir.types import TensorType
from autopar.engine.planner.search.presets import STRATEGIES
from autopar.engine.report import comparison
from autopar.engine.report.inventory import Placed
from autopar.engine.sharding.sharding import Mesh, Sharding
from autopar.models import Llama

HOSTILE = '"><img src=x onerror="document.title=1">{{ 7 * 7 }}</td>'


class Layer(nn.Cell):
    def __init__(self, slices):
        super().__init__()
        self.matmul = ops.MatMul().shard(((1, slices[0]), slices))
        self.weight = Parameter(ops.ones((1024, 1024)))

    def construct(self, x):
        return self.matmul(x, self.weight)


def plan_of(net, devices, *inputs, **settings):
    context.set_auto_parallel_context(
        parallel_mode="auto_parallel", device_num=devices, full_batch=True, **settings
    )
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.Adam(net.trainable_params()))
    return parallel.plan(step, *inputs)


def pinned_layers(count=6, name=None):
    """Layer 3 is cut by rows, and the others by columns."""
    net = nn.SequentialCell([Layer((4, 1) if layer == 3 else (1, 4)) for layer in range(count)])
    if name:
        net[0].weight.name = name
    return plan_of(net, 4, *[Tensor(shape=(8, 1024), dtype=autopar.float32)] * 2)


def small_llama(dtype, devices=4, **settings):
    net = Llama(vocabulary=32, context=8, layers=1, width=16, heads=4, mlp_width=32, dtype=dtype)
    inputs = Tensor(shape=(4, 8), dtype=autopar.int32), Tensor(shape=(4, 8, 32), dtype=dtype)
    return net, plan_of(net, devices, *inputs, **settings)


def test_layers_are_folded_only_where_they_are_alike():
    lines = [" ".join(line.split()) for line in str(pinned_layers()).splitlines()]
    first = lines.index("[0-2,4-5].weight float32[1024,1024] dim 1 / 4 5.0 MiB")
    assert lines[first + 1 : first + 4] == [
        "3.weight float32[1024,1024] dim 0 / 4 1.0 MiB",
        "",
        "optimizer state type layout a device holds",
    ]
    assert "{moment1,moment2}.[0-2,4-5].weight float32[1024,1024] dim 1 / 4 10.0 MiB" in lines


def test_parameters_are_the_models_and_the_rest_is_the_optimizers():
    net = nn.SequentialCell(nn.Dense(4, 4), nn.BatchNorm1d(4)).set_train()
    found = plan_of(net, 2, *[Tensor(shape=(8, 4), dtype=autopar.float32)] * 2).to_dict(baselines=False)
    assert set(found["parameters"]) == set(net.parameters_dict())
    moments = {f"moment{k}.{weight.name}" for weight in net.trainable_params() for k in (1, 2)}
    assert set(found["optimizer_state"]) == {
        *moments,
        "global_step",
        "learning_rate",
        "beta1_power",
        "beta2_power",
    }


def test_the_listed_collectives_add_up():
    found = pinned_layers().to_dict(baselines=False)
    assert sum(each["bytes_sent"] for each in found["collectives"]) == found["comm_bytes"] > 0
    times = [each["seconds"] for each in found["collectives"]]
    assert times == sorted(times, reverse=True) and sum(times) == pytest.approx(found["comm_seconds"])
    assert max(each["calls"] for each in found["collectives"]) > 1


@pytest.mark.parametrize(("dtype", "itemsize"), [(autopar.float32, 4), (autopar.bfloat16, 2)])
def test_bytes_count_by_dtype(dtype, itemsize):
    net, plan = small_llama(dtype, strategy="data_parallel")
    found, count = plan.to_dict(baselines=False), sum(weight.size for weight in net.trainable_params())
    assert found["comm_bytes"] == pytest.approx(2 * 3 / 4 * count * 4, rel=0.03)  # gradients are float32
    assert found["peak_bytes"] > count * (itemsize + 2 * 4 + 4 * (itemsize < 4))
    assert f"a device holds {count * itemsize / 1024:.1f} KiB" in plan.summary()


def test_a_baseline_is_the_plan_of_that_strategy():
    found = small_llama(autopar.float32)[1].to_dict()
    assert {*found["baselines"], *found["inapplicable_baselines"]} == set(STRATEGIES) - {"auto"}
    assert found["lower_bound_seconds"] <= found["step_seconds"] * (1 + 1e-9)
    for name, baseline in found["baselines"].items():
        alone = small_llama(autopar.float32, strategy=name)[1].to_dict(baselines=False)
        assert baseline["step_seconds"] == pytest.approx(alone["step_seconds"])
        assert found["step_seconds"] <= baseline["step_seconds"] * (1 + 1e-9)


def test_baselines_are_searched_only_when_asked_for(monkeypatch):
    monkeypatch.setattr(comparison.Comparison, "__init__", lambda *_: pytest.fail("searched"))
    plan = pinned_layers()
    assert str(plan).startswith(plan.summary()) and "baselines" not in plan.to_dict(baselines=False)


def test_a_function_with_nothing_to_do_has_a_page():
    context.set_auto_parallel_context(parallel_mode="auto_parallel", device_num=2, full_batch=True)
    assert "needs none" in parallel.plan(lambda x: x, Tensor(shape=(0,), dtype=autopar.float32)).to_html()


@pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on PATH")
def test_the_page_in_a_browser(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    plan, file = pinned_layers(33, HOSTILE), tmp_path / "plan.html"
    file.write_text(plan.to_html(HOSTILE), encoding="utf-8")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page, fetched = browser.new_page(viewport={"width": 1280, "height": 800}, offline=True), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(file.as_uri())

        def colours(locator):
            return locator.evaluate_all("all => all.map(each => getComputedStyle(each).backgroundColor)")

        assert fetched == [file.as_uri()]
        assert page.inner_text("h1") == f"{HOSTILE} on 4 devices"
        assert page.locator("img, script").count() == 0
        rows = page.locator(".map").first.locator("tr:has(.cell)")
        assert rows.locator("th").all_inner_texts() == [HOSTILE, "[1-32].weight"]
        assert rows.locator(".cell").first.get_attribute("title").startswith(HOSTILE)

        entries = page.locator(".layouts .legend li")
        legend = dict(zip(entries.all_inner_texts(), colours(entries.locator("i")), strict=True))
        cells = rows.last.locator(".cell")
        assert len(set(legend.values())) == len(legend)
        assert colours(cells) == [legend[f"dim {int(layer != 3)} / 4"] for layer in range(1, 33)]
        assert cells.first.bounding_box()["width"] > 10

        assert page.locator(".memory .area").first.bounding_box()["height"] > 20
        assert page.locator(".baselines tbody tr").count() == len(STRATEGIES)
        assert (
            page.locator(".collectives tbody td").first.inner_text()
            == plan.to_dict()["collectives"][0]["kind"]
        )
        assert page.evaluate("document.documentElement.scrollWidth") == 1280
        assert page.evaluate("document.documentElement.scrollHeight") < 2 * 800


def test_axes_of_one_size_are_told_apart():
    whole = TensorType((8, 8), np.dtype(np.float32))
    texts = [
        Placed("w", whole, Sharding.replicated(Mesh(shape), 2).split(whole.shape, 0, axis)).sharding_text
        for shape, axis in [((2, 2), 0), ((2, 2), 1), ((4, 2), 1)]
    ]
    assert texts == ["dim 0 / 2 (axis 0)", "dim 0 / 2 (axis 1)", "dim 0 / 2"]
