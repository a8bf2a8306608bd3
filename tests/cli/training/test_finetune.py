"""A tiny pretrained model learns which colour each animal has."""

import json
import shutil
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import log_softmax

from autopar import Parameter, Tensor, nn
from autopar.cli.config import Data, JobConfig, Model, Train, as_toml, find_config, load_job
from autopar.cli.data.batches import IGNORED
from autopar.cli.data.tokenizer import Subwords
from autopar.cli.training.build import model_of
from autopar.cli.training.checkpointer import Checkpointer
from autopar.cli.training.load import trained_model
from autopar.cli.training.run_folder import RunFolder
from autopar.cli.training.step import ClippedStep, WarmUpAndDecay
from tests.cli.data.helpers import prepared, token_arrays
from tests.cli.helpers import command
from tests.models import tiny

tokenizers = pytest.importorskip("tokenizers")

FIXTURES = Path(__file__).parents[1] / "fixtures"
COLOURS = {"frog": "green", "crow": "very very black", "fox": "red", "swan": "very white"}
WORDS = ["<end>", "the", "old", "is", "very", "green", "black", "red", "white", *COLOURS]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    tiny.save(folder / "base", tiny.GPT2 | {"n_layer": 1, "n_embd": 24})
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "the")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(3)  # as some published ones have
    tokenizer.save(str(folder / "base/tokenizer.json"))
    (folder / "base/tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    pairs = [
        {"question": f"the {'old ' * age}{animal} is", "reply": colour}
        for age in (0, 1, 2, 0, 1, 2, 1)
        for animal, colour in COLOURS.items()
    ]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    return shutil.copy(FIXTURES / "finetune-v1.toml", folder / "job.toml")


FULL = [
    "lora.rank=0",
    "lora.alpha=16",
    "lora.targets=[]",
    "train.steps=150",
    "train.accumulate=1",
    "data.pack=false",
]


@pytest.fixture(scope="module")
def full(config):
    command("train", config, "-n", 1, "--out", config.parent / "full", "--set", *FULL, "checkpoint.every=150")
    return RunFolder(config.parent / "full")


@pytest.fixture(scope="module")
def lora(config):
    command("train", config, "--out", config.parent / "lora")
    return RunFolder(config.parent / "lora")


def test_the_first_losses_are_the_means_over_the_answers_tokens(config, lora, tmp_path):
    """Though the step is made of micro-batches that count different numbers of tokens, and examples are packed."""
    job = load_job(config)
    data, first = prepared(job, tmp_path).data, lora.history()[0]
    held_out = np.concatenate(list(data.held_out_batches()), axis=1)
    for (inputs, labels, segments), loss in [
        (data.training_batch(1), first.loss),
        (held_out, first.eval_loss_before),
    ]:
        counted = labels != IGNORED
        assert {WORDS[label] for label in labels[counted]} <= {"<end>", *" ".join(COLOURS.values()).split()}
        assert len(set(counted.reshape(2, -1).sum(1))) == 2
        assert segments.max() > 1
        apart = [
            [tiny.logits_in(config.parent / "base", row[own == n][None])[0] for n in np.unique(own)]
            for row, own in zip(inputs, segments, strict=True)
        ]
        likelihoods = log_softmax(list(map(np.concatenate, apart)), -1)
        assert loss == pytest.approx(-likelihoods[counted, labels[counted]].mean(), rel=1e-5)


def test_the_model_gives_the_answers_and_stops(full):
    assert full.sample.read_text() == "the old crow is very very black"
    answer = command("generate", full.path, "--prompt", "the swan is", "--temperature", 0)[0]
    assert answer == "the swan is very white\n"


def test_the_curve_shows_each_loss(lora):
    picture = ElementTree.parse(lora.curve)
    *_, training, held_out = (line.get("points").split() for line in picture.findall("{*}polyline"))
    heights = [float(point.split(",")[1]) for point in training]
    assert np.corrcoef(heights, [metrics.loss for metrics in lora.history()])[0, 1] < -0.9999
    assert len(held_out) == 3


def test_a_run_resumes_on_another_rank_count(lora, tmp_path):
    copy = RunFolder(shutil.copytree(lora.path, tmp_path / "copy"))
    shutil.rmtree(copy.checkpoints / "step-8")
    refusal = command("train", "--resume", copy.path, "--set", "train.seed=9", status=2)[1]
    assert "train.seed is 9, but the run" in refusal
    out, _ = command("train", "--resume", copy.path, "-n", 1)
    assert "after step 4 on 1 rank" in out
    again, first = ([(metrics.step, metrics.loss) for metrics in run.history()] for run in (copy, lora))
    np.testing.assert_allclose(again, first, rtol=1e-5)


def test_resuming_never_starts_a_finished_run_over(lora, tmp_path):
    copy = RunFolder(
        shutil.copytree(lora.path, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints"))
    )
    assert "would be lost" in command("train", "--resume", "--out", copy.path, status=2)[1]
    assert f"`autopar train {copy.config}`" in command("generate", copy.path, status=2)[1]
    assert copy.history() == lora.history()
    with copy.locked_log():
        assert "still going" in command("train", "--resume", copy.path, status=2)[1]


def test_lora_changes_its_targets_alone_and_is_merged_on_export(config, lora, tmp_path):
    command("export", lora.path, tmp_path / "out")
    base, merged = (
        load_file(folder / "model.safetensors") for folder in (config.parent / "base", tmp_path / "out")
    )
    ranks = {name: np.linalg.matrix_rank(np.atleast_2d(merged[name] - base[name]), 1e-5) for name in base}
    adapted = {"transformer.h.0.attn.c_attn.weight": 2, "transformer.h.0.mlp.c_proj.weight": 2}
    assert {name: rank for name, rank in ranks.items() if rank} == adapted
    saved = [name for file in lora.checkpoints.rglob("*.safetensors") for name in load_file(file)]
    assert saved and not any("wte" in name for name in saved)
    ids = tiny.inputs_for(tiny.GPT2)
    np.testing.assert_allclose(tiny.logits_in(tmp_path / "out", ids), trained_model(lora)[1](ids), atol=2e-5)
    assert "nothing is overwritten" in command("export", lora.path, tmp_path / "out", status=2)[1]


def test_adapters_are_refused_on_other_pretrained_weights(config, lora, tmp_path):
    copy, base = RunFolder(shutil.copytree(lora.path, tmp_path / "copy")), config.parent / "base"
    weights = shutil.copytree(base, tmp_path / "base") / "model.safetensors"
    copy.config.write_text(copy.config.read_text().replace(str(base), str(weights.parent)))
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\x80?")
    for words in (["generate", copy.path], ["train", "--resume", copy.path]):
        assert "aren't those that the run" in command(*words, status=2)[1]


def test_a_full_run_needs_nothing_outside_its_folder(config, full, tmp_path):
    copy = RunFolder(shutil.copytree(full.path, tmp_path / "copy"))
    copy.config.write_text(copy.config.read_text().replace(str(config.parent), "/gone"))
    command("export", copy.path, tmp_path / "out")
    assert (
        command("generate", tmp_path / "out", "--prompt", "the fox is", "--top-k", 1)[0] == "the fox is red\n"
    )


@pytest.mark.parametrize("family", ["model.family=gpt", "model.family=llama"])
def test_a_model_trained_from_nothing_exports_with_a_tokenizer_of_bytes(tmp_path, family):
    job, run = load_job(FIXTURES / "job-v1.toml", [family, "model.dropout=0"]), RunFolder(tmp_path / "run")
    run.checkpoints.mkdir(parents=True)
    run.write(run.config, as_toml(job))
    model, random = model_of(job), np.random.default_rng(0)
    for weight in model.trainable_params():
        weight.set_data(random.normal(0, 0.3, weight.shape))
    Checkpointer(run.path, model.trainable_params(), keep=1).save(1)
    command("export", tmp_path / "run", tmp_path / "out")
    (ids,) = Subwords(tmp_path / "out").encode(["naïve\n\xad \x7f"], begins=True)
    assert bytes(ids.tolist()).decode() == "naïve\n\xad \x7f"
    np.testing.assert_allclose(tiny.logits_in(tmp_path / "out", [ids]), model(ids[None]), atol=2e-5)


def test_a_long_text_has_the_tokens_that_it_would_have_whole(config, tmp_path):
    ids = np.random.default_rng(0).integers(1, len(WORDS), 40_000)
    (tmp_path / "text").write_text(" ".join(WORDS[token] for token in ids))
    job = JobConfig(model=Model(pretrained="base"), data=Data(path=str(tmp_path / "text")))
    assert np.concatenate(list(token_arrays(job, Subwords(config.parent / "base")))).tolist() == ids.tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.context=49", "takes at most 48"),
        ("model.width=32", "model.width: a pretrained model has its own"),
        ("model.pretrained=", "lora.rank is for a pretrained model"),
        ("model.pretrained=./absent", "neither a folder nor"),
        ("lora.targets=q_proj,v_proj", "ends in 'q_proj'. They end in: c_attn"),
        ("train.accumulate=4", "multiple of train.accumulate"),
        ("data.answer={answer}", "pairs.jsonl, line 1, has no 'answer'"),
        ("data.answer=reply", 'data.answer should name a key in braces, as in "{reply}"'),
        ("data.text={reply}", "Set one kind"),
        ("sample.chat=true", "needs a pretrained model with a chat template"),
    ],
)
def test_a_refused_job_leaves_nothing(config, tmp_path, change, message):
    assert message in command("train", config, "--out", tmp_path / "a/b", "--set", change, status=2)[1]
    assert not list(tmp_path.iterdir())


def test_the_configs_are_read_whole(tmp_path):
    job = load_job(find_config("finetune-gpt2"))
    (tmp_path / "again.toml").write_text(as_toml(job))
    assert load_job(tmp_path / "again.toml") == job
    assert load_job(FIXTURES / "finetune-v1.toml").lora.targets == ("c_attn", "mlp.c_proj")


@pytest.mark.parametrize(
    ("decay", "rates"), [("cosine", [2, 4, 2 + 2**0.5, 2, 2 - 2**0.5]), ("none", [2, 4, 4, 4, 4])]
)
def test_the_other_schedules(decay, rates):
    schedule = WarmUpAndDecay(Train(steps=5, warmup=0.4, learning_rate=4.0, decay=decay))
    assert schedule(Tensor(np.arange(5))).tolist() == pytest.approx(rates, abs=1e-5)


@pytest.mark.parametrize(("limit", "moved"), [(0.0, [3, 4]), (1.0, [0.6, 0.8]), (9.0, [3, 4])])
def test_clipping_is_by_the_norm_of_all_gradients(limit, moved):
    class Slope(nn.Cell):
        def __init__(self):
            super().__init__()
            self.a, self.b = Parameter(0.0), Parameter(0.0)

        def construct(self):
            return {"loss": -3 * self.a - 4 * self.b}

    slope = Slope()
    step = ClippedStep(slope, nn.SGD(slope.trainable_params(), 1.0))
    step.clip_norm = limit
    assert float(step().get("gradient_norm", 0)) == (5 if limit else 0)
    assert [float(slope.a), float(slope.b)] == pytest.approx(moved)
