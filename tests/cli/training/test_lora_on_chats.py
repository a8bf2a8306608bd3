"""One run on two ranks, of LoRA on a Parquet file of tool-calling chats, and what the other commands make of it."""

import json
import math
import shutil
import struct

import numpy as np
import pytest
import tokenizers
import transformers
from tensorboardX.proto.event_pb2 import Event

from autopar.cli.training.checkpointer import saved_steps
from autopar.cli.training.run_folder import RunFolder
from autopar.cli.training.tensorboard import event_writer
from benchmarks.finetuning_parity import RATE, TEMPLATE, chats, compare
from tests.backends import EXHAUSTIVE
from tests.cli.helpers import command
from tests.models import tiny

STEPS, CONTEXT = 4, 192
CHANGES = ("train.eval_every=2", "train.tensorboard=true", "checkpoint.keep=1", "checkpoint.keep_best=true")


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    bytewise = tokenizers.ByteLevelBPETokenizer()
    texts = [json.dumps(chat, ensure_ascii=False) for chat in chats()]
    bytewise.train_from_iterator(
        texts, 310, special_tokens=["<|im_end|>", "<|im_start|>"], show_progress=False
    )
    sizes = {"vocab_size": 310, "max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
    tiny.save(folder / "base", tiny.LLAMA | sizes)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise._tokenizer, chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder / "base")
    return compare(str(folder / "base"), folder, STEPS, 0, CHANGES)


def test_the_steps_are_those_of_transformers_and_peft(compared):
    np.testing.assert_allclose(*compared.losses, rtol=1e-5)
    np.testing.assert_allclose(*compared.gradient_norms, rtol=1e-4)
    np.testing.assert_allclose([*compared.held_out_losses], compared.exported_loss, rtol=1e-5)
    assert compared.run.history()[0].eval_loss_before > compared.exported_loss + 0.01
    assert compared.most_chats_in_a_step > 2, "no row was packed"
    assert f"context = {CONTEXT}" in compared.run.config.read_text()


def test_an_adapter_is_exported_alone(compared):
    folder = compared.run.path.with_name("adapter")
    names = {file.name for file in folder.iterdir()}
    assert {"chat_template.jinja", "tokenizer.json"} <= names and not {
        "config.json",
        "model.safetensors",
    } & names
    assert "q_proj" in json.loads((folder / "adapter_config.json").read_text())["target_modules"]


def test_the_speed_is_in_tokens_and_in_the_models_flops(compared):
    width, inner, shared, rank, tokens = 24, 10, 8, 8, 2 * CONTEXT
    shapes = [(width, width)] * 2 + [(width, shared)] * 2 + [(width, inner)] * 3
    frozen, adapters = sum(a * b for a, b in shapes) + 310 * width, sum(rank * (a + b) for a, b in shapes)
    # The first layer's input needs no gradient.
    spared = (width + 2 * shared + 3 * rank) * width
    flops = 2 * tokens * (2 * frozen + 3 * adapters - spared + 3 * 2 * CONTEXT * width)
    for metrics in compared.run.history():
        assert metrics.learning_rate == pytest.approx(RATE)
        assert metrics.tokens_per_second * metrics.step_seconds == pytest.approx(tokens)
        assert metrics.mfu * metrics.step_seconds * 2 * 145e9 == pytest.approx(flops)


def scalars_in(run):
    found = []
    for file in run.tensorboard.iterdir():
        content = file.read_bytes()
        while content:  # a length, its checksum, an event and its checksum
            (length,) = struct.unpack_from("<Q", content)
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            found += [(value.tag, event.step, value.simple_value) for value in event.summary.value]
    return found


def test_tensorboard_has_each_step_once(compared, tmp_path):
    run = RunFolder(shutil.copytree(compared.run.path, tmp_path / "run"))
    assert [value for tag, _, value in scalars_in(run) if tag == "train/loss"] == compared.losses[0]
    assert [step for tag, step, _ in scalars_in(run) if tag == "eval/loss"] == [0, 2, 4]
    run.truncate_metrics(2)
    event_writer(run)
    assert [step for tag, step, _ in scalars_in(run) if tag == "train/gradient_norm"] == [1, 2]


def test_eval_gives_the_losses_that_training_measured(compared):
    run, history = compared.run, compared.run.history()
    assert list(saved_steps(run.path)) == [STEPS]
    found = json.loads(command("eval", run.path, "--json")[0])
    assert (found["step"], found["loss"]) == (STEPS, pytest.approx(compared.held_out_losses[1], rel=1e-5))
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))
    before = command("eval", run.path.with_name("base"), "--data", run.path.with_name("held-out.parquet"))[0]
    assert f"loss {history[0].eval_loss_before:.4f}" in before and f"tokens {found['tokens']}" in before


@pytest.mark.skipif(not EXHAUSTIVE, reason="two more jobs; test_objectives.py checks the steps")
def test_dpo_goes_on_from_the_adapter_and_resumes_on_another_rank_count(compared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = [{"prompt": f"Is {n} warm?", "chosen": "Yes", "rejected": "No, it is"} for n in range(10)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    shutil.copytree(compared.run.path.with_name("adapter"), "adapter")
    (tmp_path / "job.toml").write_text(f"""
        version = 2
        model = {{pretrained = "{compared.run.path.with_name("base")}", context = 48}}
        lora = {{adapter = "adapter", dropout = 0.1}}
        data = {{path = "pairs.jsonl", held_out = 0.3}}
        train = {{objective = "dpo", epochs = 2, batch = 4, accumulate = 2, learning_rate = 0.01}}
        checkpoint.every = 2
        sample.length = 0
    """)
    assert "nats a pair" in command("train", "job.toml", "--out", "run", "--verify")[0]
    first = RunFolder(tmp_path / "run").history()
    assert len(first) == 4 and first[0].eval_loss_before == pytest.approx(math.log(2), abs=1e-5)
    assert first[-1].eval_loss < math.log(2) - 0.02 and first[-1].eval_reward_accuracy == 1
    shutil.rmtree("run/checkpoints/step-4")
    command("train", "job.toml", "--out", "run", "--resume", "-n", 1)[0]
    again = RunFolder(tmp_path / "run").history()
    np.testing.assert_allclose(*([each.loss for each in history] for history in (again, first)), rtol=1e-4)
    shutil.rmtree("adapter")
    found = json.loads(command("eval", "run", "--json")[0])
    assert (found["pairs"], found["loss"]) == (3, pytest.approx(first[-1].eval_loss, rel=1e-4))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("eval run --step 3", "has only 4, last, best"),
        ("eval run --set model.context=8", "with --data also model.context"),
        ("eval run --data absent.jsonl", "there is no file"),
        ("eval base", "give --data"),
        ("generate base --step 1", "no folder of `autopar train`"),
        ("train job.toml --set lora.rank=4", "lora.rank is 4, but lora.adapter has 8"),
        ("train job.toml --set lora.adapter=base", "has no adapter_config.json"),
        ("train job.toml --set train.objective=dpo", "chosen"),
    ],
)
def test_refusals(compared, monkeypatch, words, message):
    monkeypatch.chdir(compared.run.path.parent)
    assert message in command(*words.split(), status=2)[1]
