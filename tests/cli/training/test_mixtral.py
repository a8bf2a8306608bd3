"""The mixtral family of job configs: its loss against transformers, its keys, and its bundled config."""

import json

import numpy as np
import pytest
import torch
import transformers

from autopar import Tensor, context
from autopar.cli import main
from autopar.cli.config import find_config, load_job
from autopar.cli.data.batches import IGNORED
from autopar.cli.training.build import build
from autopar.models import exporting
from tests.backends import EXHAUSTIVE

TINY = ["model.layers=2", "model.width=8", "model.heads=2", "model.kv_heads=1", "model.mlp_width=12"]
TINY += ["model.experts=3", "model.context=5", "model.vocabulary=16", "model.dtype=float32", "train.batch=4"]


def job_with(*changes):
    return load_job(find_config("mixtral-8x7b"), changes)


@pytest.mark.filterwarnings("error:grad_accumulation_step")
@pytest.mark.parametrize(("accumulate", "rows", "parts"), [(1, 0, 1), (2, 0, 2), (2, 1, 4)])
def test_the_loss_is_that_of_transformers_without_the_padding(tmp_path, accumulate, rows, parts):
    context.set_auto_parallel_context(grad_accumulation_step=accumulate)
    keys = [f"train.accumulate={accumulate}", f"train.balancing_batch={rows}", "train.balancing_weight=0.3"]
    model, objective, step = build(job_with(*TINY, *keys))
    exporting.write_config(tmp_path, exporting.config_of(model), "float32")
    exporting.write_weights(tmp_path, exporting.stored_weights(model))
    theirs = transformers.MixtralForCausalLM.from_pretrained(tmp_path)

    ids, labels = np.random.default_rng(0).integers(16, size=(2, 4, 5))
    is_text = np.arange(5) < np.array([5, 3, 4, 2])[:, None]
    labels[~is_text], labels[:, 0] = IGNORED, IGNORED  # padding, and a prompt
    with torch.no_grad():
        pieces = zip(torch.tensor(ids).chunk(parts), torch.tensor(is_text).chunk(parts), strict=True)
        outputs = [theirs(own, mask, output_router_logits=True) for own, mask in pieces]
    logits, balance = (
        torch.cat([each.logits for each in outputs]),
        np.mean([each.aux_loss for each in outputs]),
    )
    entropy = torch.nn.functional.cross_entropy(logits.transpose(1, 2), torch.tensor(labels)).item()

    batch = Tensor(ids), Tensor(labels)
    assert float(objective.set_train(False)(*batch)["loss"]) == pytest.approx(entropy, rel=1e-5)
    found = step.set_train()(*batch)
    assert float(found["balancing_loss"]) == pytest.approx(balance, rel=1e-5)
    assert float(found["loss"]) == pytest.approx(entropy + 0.3 * balance, rel=1e-5)


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ("mixtral-8x7b", ["model.top_k=9"], "model.top_k (9) should be at most model.experts (8)"),
        ("mixtral-8x7b", ["model.experts=0"], "model.experts"),
        ("mixtral-8x7b", ["train.balancing_weight=-1"], "train.balancing_weight"),
        ("mixtral-8x7b", ["train.balancing_batch=128"], "train.balancing_batch (128) should divide"),
        ("mixtral-8x7b", ["model.dropout=0.1"], "the 'mixtral' family has none"),
        ("gpt-tiny", ["model.experts=4"], 'set model.family = "mixtral"'),
        ("gpt-tiny", ["train.balancing_weight=0.1"], "the model has no experts"),
    ],
)
def test_a_bad_key_is_named(capsys, config, changes, message):
    assert main(["plan", config, "--set", *changes]) == 2
    assert message in capsys.readouterr().err


def test_the_bundled_config_has_the_published_size():
    assert sum(weight.size for weight in build(job_with())[0].trainable_params()) == 46_702_792_704


def planned(capsys, *arguments):
    assert main(["plan", "mixtral-8x7b", "--json", *arguments]) == 0
    plan = json.loads(capsys.readouterr().out)
    presets = [each["step_seconds"] for each in plan["baselines"].values() if each["fits"]]
    assert plan["fits"] and plan["step_seconds"] <= min(presets)
    return plan


def test_the_search_spreads_the_bundled_experts_and_loses_to_no_preset(capsys):
    plan = planned(capsys, "--devices", "8", "--set", "model.layers=1", "train.batch=32", "parallel.stages=1")
    assert plan["parameters"]["blocks.0.mlp.gate"][0] == 8
    assert any(each["kind"] == "all-to-all" and each["calls"] > 4 for each in plan["collectives"])
    if EXHAUSTIVE:
        planned(capsys)
