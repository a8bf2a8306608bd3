"""With a tokenizer of Llama 2's kind, which puts a space before any text, and a chat template."""

import json

import numpy as np
import pytest

from autopar.cli.config import Data, JobConfig, Model, Sample
from autopar.cli.data.corpus import PADDING, token_arrays
from autopar.cli.data.tokenizer import Subwords
from autopar.cli.errors import CommandError

tokenizers = pytest.importorskip("tokenizers")

TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% if message.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}
{{ message.role[0] }}: {{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}a: {% endif %}"""


@pytest.fixture
def folder(tmp_path):
    pieces = ["<s>", "</s>", *"▁\n:abcué", "▁b"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: n for n, piece in enumerate(["?", *pieces])}, [("▁", "b")])
    )
    tokenizer.add_special_tokens(pieces[:2])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = tokenizers.decoders.Replace("▁", " ")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"eos_token_id": 2}')
    config = {"chat_template": TEMPLATE, "bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


def spelt(folder, record):
    """The example's row, with what the loss counts in brackets."""
    (folder / "data.jsonl").write_text(json.dumps(record))
    job = JobConfig(model=Model(pretrained="base"), data=Data(path=str(folder / "data.jsonl")))
    (row,) = token_arrays(job, tokenizer := Subwords(folder))
    pieces = [
        tokenizer.decode([~token]) if token < 0 else f"[{tokenizer.decode([token])}]"
        for token in row[row != PADDING]
    ]
    return "".join(pieces).replace("][", "")


def chat(*contents, roles=("user", "assistant")):
    return {"messages": [{"role": roles[n % 2], "content": content} for n, content in enumerate(contents)]}


@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({"text": "a b"}, "[<s> a b</s>]"),
        ({"prompt": "a:", "answer": "b"}, "<s> a:[b</s>]"),
        ({"prompt": "a:", "answer": " b"}, "<s> a:[ b</s>]"),
        (chat("é", "b", "c", "cé", "a"), "<s>u: é</s>\na:[ b</s>]\nu: c</s>\na:[ cé</s>]"),
    ],
)
def test_the_tokens_spell_the_example_and_only_answers_count(folder, record, row):
    assert spelt(folder, record) == row


def test_a_prompt_is_encoded_as_it_is_in_training(folder):
    tokenizer = Subwords(folder)
    assert tokenizer.decode(tokenizer.encode_prompt(Sample("a:"))) == "<s> a:"
    assert tokenizer.decode(tokenizer.encode_prompt(Sample("c", chat=True))) == "<s>u: c</s>\na: "


def test_a_chat_has_the_tokens_that_transformers_gives_it(folder):
    transformers = pytest.importorskip("transformers")
    messages = chat("a b", "b c", "c", "é")["messages"]
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        chat_template=TEMPLATE,
        bos_token="<s>",
        eos_token="</s>",
    ).apply_chat_template(messages, return_dict=False)
    ours = Subwords(folder).encode_chat(messages)
    assert np.maximum(ours, ~ours).tolist() == theirs[:-1]  # but for the last line's end


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        (chat("a"), TEMPLATE, "line 1, has no message with the role 'assistant'"),
        (chat("a", ["b"]), TEMPLATE, "line 1, .* aren't a list of"),
        (chat("a", "b", roles=["system", "assistant"]), TEMPLATE, "line 1, .*: No system role"),
        (chat("a", "b"), "{{ messages[-1].content }}", "line 1, .* rewrites"),
        (chat("a", "b"), "{{ messages.__class__.__mro__ }}", "line 1, .* unsafe"),
        (chat("a", "b"), "{% generation %}", "template can't be read"),
        (chat("a", "b"), "", "needs a pretrained model with a chat template"),
    ],
)
def test_a_chat_that_cannot_be_used_is_refused(folder, record, template, message):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(CommandError, match=message):
        spelt(folder, record)
