"""With a tokenizer of Llama 2's kind, which puts a space before any text, and chat templates of several kinds."""

import datetime
import json

import numpy as np
import pytest
import tokenizers
import transformers

from autopar.cli.config import Data, JobConfig, Model, Sample, Train
from autopar.cli.data.corpus import PADDING
from autopar.cli.data.records import example_of
from autopar.cli.data.sampling import Draw
from autopar.cli.data.token_file import Index, write_index
from autopar.cli.data.tokenizer import Subwords
from autopar.cli.errors import CommandError
from autopar.cli.training.run_folder import RunFolder
from tests.cli.data.helpers import json_lines, token_arrays

TEMPLATE = """{{ bos_token }}{% for message in messages %}
{{ message.role[0] }}: {{ message.content + eos_token }}
{% endfor %}
{% if add_generation_prompt %}a: {% endif %}"""
TAGGED = """{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}
{% generation %}{{ m.content }}<e>{% endgeneration %}{% else %}{{ m.content }}<e>{% endif %}{% endfor %}"""
WITH_TOOLS = """{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}
{%- for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<e>{% endfor %}
{% if add_generation_prompt %}a:{% endif %}"""
OPENS_THOUGHT = TEMPLATE.replace("a: {%", "a: <think>\n{%")
THINKS_LAST = """{% for m in messages %}{{ m.role[0] }}:
{%- if loop.last and m.role == 'assistant' %}({{ m.reasoning_content }}){% endif %}{{ m.content }}<e>{% endfor %}
{% if add_generation_prompt %}a:{% endif %}"""
ENDS_TWICE = """{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<e>{% endfor %}
{{- 'a:' if add_generation_prompt else eos_token }}"""
UNMARKED = """{% for m in messages %}#{{ m.role[0] }}:{{ m.content }}.;{% endfor %}
{% if add_generation_prompt %}#a:{% endif %}"""


@pytest.fixture
def folder(tmp_path):
    pieces = ["?", "<s>", "</s>", "<e>", *"▁\né", *sorted({*map(chr, range(33, 127))} - {"?"}), "▁b"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "b")])
    )
    tokenizer.add_special_tokens(pieces[1:4])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.Fuse()]
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"chat_template": TEMPLATE, "bos_token": "<s>", "eos_token": "</s>"}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


def spelt(folder, record, objective="next_token", **keys):
    """The example's rows, with what the loss counts in «»."""
    (folder / "data.jsonl").write_text(json.dumps(record))
    data = Data(path=str(folder / "data.jsonl"), pack=False, **keys)
    job = JobConfig(model=Model(pretrained="base", context=200), data=data, train=Train(objective=objective))
    tokenizer = Subwords(folder)
    pieces = [
        tokenizer.decode([~token]) if token < 0 else f"«{tokenizer.decode([token])}»"
        for row in token_arrays(job, tokenizer)
        for token in row[row != PADDING].tolist()
    ]
    return "".join(pieces).replace("»«", "")


def turns(*contents, roles=("user", "assistant")):
    return [{"role": roles[n % 2], "content": content} for n, content in enumerate(contents)]


def chat(*contents, roles=("user", "assistant"), **keys):
    return {"messages": turns(*contents, roles=roles), **keys}


ONE = "<s>u: q</s>\na:« b</s>»"
WITH_SYSTEM = "<s>s: t</s>\nu: q</s>\na:« b</s>»"
SECOND_ONLY = "<s>u: p</s>\na: c</s>\nu: q</s>\na:« b</s>»"
UNWEIGHTED = {"messages": [*turns("p"), {"role": "assistant", "content": "c", "weight": 0}, *turns("q", "b")]}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"z": "é<'", "a": 1}}}
CALLS = {
    "tools": [{"name": "f"}],
    "messages": [*turns("q"), {"role": "assistant", "content": None, "tool_calls": [CALL]}],
}


@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({"text": "a b"}, "«<s> a b</s>»"),
        ({"prompt": "a:", "answer": "b"}, "<s> a:«b</s>»"),
        ({"prompt": "a:", "answer": " b", "label": True}, "<s> a:« b</s>»"),
        ({"prompt": "a:", "answer": "b", "weight": 0}, ""),
        (chat("é", "b", "c", "cé", "a"), "<s>u: é</s>\na:« b</s>»\nu: c</s>\na:« cé</s>»"),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "b"}]}, ONE),
        ({"instruction": "q", "input": "", "output": "b"}, ONE),
        ({"instruction": "q", "input": "r", "output": "b"}, ONE.replace("q", "q\n\nr")),
        ({"prompt": turns("q"), "completion": turns("q", "b")[1:]}, ONE),
        ({"messages": json.dumps(turns("q", "b"))}, ONE),
        (chat([{"type": "text", "text": "q"}], [{"type": "text", "text": "b"}]), ONE),
        (chat("q", "b", system="t"), WITH_SYSTEM),
        ({"system_prompt": "t", "question": "q", "response": "b"}, WITH_SYSTEM),
        (
            {"instruction": "q", "output": "b", "history": [["p", "c"]]},
            SECOND_ONLY.replace(" c</s>", "« c</s>»"),
        ),
        ({"prompt": turns("p", "c", "q"), "completion": "b"}, SECOND_ONLY),
        (UNWEIGHTED, SECOND_ONLY),
        ({"messages": [*turns("p"), turns("p", "c")[1] | {"label": False}, *turns("q", "b")]}, SECOND_ONLY),
        (chat("p", "c", "q", response="b"), SECOND_ONLY),
        ({"system_prompt": "", "question": "q", "response": "b"}, ONE),
        ({"instruction": "", "input": "q", "output": "b"}, ONE),
    ],
)
def test_the_tokens_spell_the_example_and_only_answers_count(folder, record, row):
    assert spelt(folder, record) == row


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": turns("q"), "chosen": turns("q", "b")[1:], "rejected": turns("q", "bb")[1:]},
        {"prompt": "q", "chosen": turns("q", "b"), "rejected": turns("q", "bb")},
        {"instruction": "q", "chosen": "b", "rejected": "bb"},
        {
            "conversations": turns("q"),
            "chosen": {"from": "gpt", "value": "b"},
            "rejected": turns("q", "bb")[1],
        },
    ],
)
def test_a_preference_may_be_of_chats(folder, record):
    assert spelt(folder, record, "dpo") == ONE + ONE.replace("b", "bb")


def test_a_preference_keeps_the_prompt_beside_its_two_chats(folder):
    answers = {"chosen": turns("q", "b"), "rejected": turns("q", "bb")}
    for prompt, row in [(turns("t", roles=["system"] * 2), WITH_SYSTEM), (turns("q"), ONE)]:
        assert spelt(folder, answers | {"prompt": prompt}, "dpo") == row + row.replace("b", "bb")


def test_a_model_without_a_template_gets_an_instruction_under_headings(folder):
    (folder / "chat_template.jinja").write_text("")
    row = "<s> ### Instruction:\nq\n\n### Input:\nr\n\n### Response:\n«b</s>»"
    assert spelt(folder, {"instruction": "q", "input": "r", "output": "b"}) == row


@pytest.mark.parametrize(
    ("template", "record", "row"),
    [
        (TEMPLATE, chat("q", "b"), ONE),
        (TAGGED, chat("p", "c", "q", "d"), " u:p<e>a:«c<e>»u:q<e>a:«d<e>»"),
        (TAGGED, UNWEIGHTED, " u:p<e>a:c<e>u:q<e>a:«b<e>»"),
        (
            WITH_TOOLS,
            CALLS,
            """ [{"name": "f"}]u:q<e>a:«{"name": "f", "arguments": {"z": "é<'", "a": 1}}<e>»""",
        ),
        (OPENS_THOUGHT, chat("q", "<c"), "<s>u: q</s>\na:« <c</s>»"),
        (OPENS_THOUGHT, chat("q", "<think>\nc"), "<s>u: q</s>\na: <think>\n«c</s>»"),
        (THINKS_LAST, chat("p", "c", "q", "d"), " u:p<e>a:«c<e>»u:q<e>a:«()d<e>»"),
        (ENDS_TWICE, chat("p", "c", "q", "d"), " u:p<e>a:«c<e>»u:q<e>a:«d<e></s>»"),
        (UNMARKED, chat("c", "q", "d", roles=["assistant", "user"]), " #a:«c.;»#u:q.;#a:«d.;»"),
    ],
)
def test_a_chat_has_the_tokens_that_transformers_gives_it(folder, template, record, row):
    (folder / "chat_template.jinja").write_text(template)
    theirs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        record["messages"], tools=record.get("tools"), return_dict=False
    )
    ours = Subwords(folder).encode_chat(example_of(record, Data(), True, False)[0])
    assert np.maximum(ours, ~ours).tolist() == theirs
    assert spelt(folder, record) == row


def test_settings_outside_tokenizer_json_count(folder):
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"extra_special_tokens": ["cc"]}))
    (ids,) = Subwords(folder).encode(["acca"], begins=True)
    assert [*ids, 2] == transformers.AutoTokenizer.from_pretrained(folder)("acca")["input_ids"]
    assert Subwords(folder).size - 1 in ids


def with_end_token(folder, **options):
    """Adds the token <f>, which takes the place of <e> in a template that ends each turn's line."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([tokenizers.AddedToken("<f>", **options)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(ENDS_TWICE.replace("<e>", "<f>\n"))
    return tokenizer.token_to_id("<f>")


def test_an_end_of_turn_that_takes_in_the_line_end_counts(folder):
    with_end_token(folder, rstrip=True)  # as Phi-3's
    assert spelt(folder, chat("p", "c", "q", "d")) == " u:p<f>a:«c<f>»u:q<f>a:«d<f></s>»"


def test_an_added_token_that_the_model_lacks_is_refused_only_where_it_occurs(folder):
    size = with_end_token(folder)
    (folder / "config.json").write_text(json.dumps({"vocab_size": size}))
    assert spelt(folder, {"text": "b"}) == "«<s> b</s>»"
    for record in ({"text": "<f>"}, chat("q", "b")):
        with pytest.raises(CommandError, match=f"has '<f>', .* the model has only {size}"):
            spelt(folder, record)
    (folder / "config.json").write_text(json.dumps({"vocab_size": size - 1}))
    with pytest.raises(CommandError, match=f"the tokenizer has {size + 1} tokens, but the model {size - 1}"):
        Subwords(folder)


def test_a_doubtful_form_is_named_once(folder, capsys):
    (folder / "chat_template.jinja").write_text(WITH_TOOLS)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}
    (folder / "a.jsonl").write_bytes(json_lines(*[{"messages": [*turns("q"), call]}, PAIR] * 2))
    job = JobConfig(model=Model(pretrained="base", context=200), data=Data(path=str(folder / "a.jsonl")))
    token_arrays(job, Subwords(folder))
    quoted, mixed = capsys.readouterr().out.splitlines()
    assert "arguments in quotes" in quoted and "line 2, there are both chats and plain pairs" in mixed


def test_choices_with_letters_take_no_number_for_an_answer(folder):
    record, prompt = {"choices": ["3", "4"], "answer": 1}, "{choices}="
    assert spelt(folder, record | {"answer": 4}, prompt=prompt) == "<s> A. 3\nB. 4=«4</s>»"
    with pytest.raises(CommandError, match="has the answer 1, but its choices are lettered"):
        spelt(folder, record, prompt=prompt)


def test_a_template_gets_the_date_on_which_the_run_began(folder):
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%Y') }}" + TEMPLATE)
    run = RunFolder(folder)
    run.pretrained.symlink_to(folder)
    write_index(run.tokens, Index(1, datetime.datetime(1999, 1, 1), False, []))
    tokenizer = run.tokenizer(JobConfig(model=Model(pretrained="base")))
    assert tokenizer.decode(tokenizer.encode_prompt(Sample("c", chat=True))).startswith(" 1999<s>")


def test_a_prompt_is_encoded_as_it_is_in_training(folder):
    tokenizer = Subwords(folder)
    assert tokenizer.decode(tokenizer.encode_prompt(Sample("a:"))) == "<s> a:"
    assert tokenizer.decode(tokenizer.encode_prompt(Sample("c", chat=True))) == "<s>u: c</s>\na: "


@pytest.mark.parametrize(("template", "written"), [(ENDS_TWICE, "c.d<e>u:more"), (UNMARKED, "c.d.;#u:more")])
def test_an_answer_stops_at_the_end_of_its_turn(folder, template, written):
    (folder / "chat_template.jinja").write_text(template)
    tokenizer = Subwords(folder)
    tokens = tokenizer.encode([written], begins=False)[0].tolist()
    for sample, text in [(Sample("q", chat=True), "\nc.d"), (Sample("q"), written)]:
        draw = Draw.of(sample, tokenizer)
        assert "".join(draw.text(tokens, sample, tokenizer)) == text
        assert draw.stops == ({2, 3} if sample.chat and "<e>" in template else {2})


PAIR = {"question": "q", "answer": "b"}


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        (chat("a"), TEMPLATE, "line 1, has no message with the role 'assistant'"),
        ({"messages": ["a"]}, TEMPLATE, "line 1, .* aren't a list of"),
        (chat([{"type": "image"}], "b"), TEMPLATE, "Only text can be trained on"),
        (chat("a", "b", roles=["narrator", "assistant"]), TEMPLATE, 'unknown role "narrator"'),
        (chat("a", "b", roles=["system", "assistant"], system="c"), TEMPLATE, "one system prompt among"),
        (chat("a", "b", weight=0.5), TEMPLATE, "only 0 and 1"),
        (PAIR | {"label": False}, TEMPLATE, "has false for 'label'"),
        (PAIR | {"choices": ["a", "b"]}, TEMPLATE, "has 'choices', which would be left out"),
        (PAIR | {"system": "t"}, "", "has 'system', which would be left out"),
        (CALLS, TEMPLATE, "has 'tools', which the model's chat template leaves out"),
        (
            {"messages": CALLS["messages"]},
            TEMPLATE,
            "has 'tool_calls', which the model's chat template leaves",
        ),
        (
            {"messages": [*turns("q"), turns("q", "b")[1] | {"thinking": "c"}]},
            TEMPLATE,
            "has 'thinking', which",
        ),
        (chat("a", "b"), "{{ messages[-1].content }}", "has a message of the user, which .* leaves out"),
        (chat("a", "b"), "{{ raise_exception('No users') }}", "line 1, .*: No users"),
        (chat("a", "b"), "{{ messages.__class__.__mro__ }}", "line 1, .* unsafe"),
        (chat("a", "b", chat_template_kwargs={"tokenize": 0}), TEMPLATE, "no variable of a template"),
        (chat("a", "b"), "{% generation %}", "template can't be read"),
        (PAIR | {"question": repr(turns("q"))}, TEMPLATE, "for 'question', which can't be read as JSON"),
        (PAIR | {"question": json.dumps(turns("q"))}, "", "needs a pretrained model with a chat template"),
        (chat("a", "b"), "", "needs a pretrained model with a chat template"),
    ],
)
def test_what_would_change_the_meaning_is_refused(folder, record, template, message):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(CommandError, match=message):
        spelt(folder, record)


def test_what_a_template_leaves_out_may_be_accepted(folder):
    assert spelt(folder, CALLS, strict=False) == "<s>u: q</s>\na:« </s>»"


def test_a_tokenizer_is_taken_as_saved_on_request_or_if_its_class_makes_nothing_of_it(folder):
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer", "eos_token": "</s>"}')
    saved = (
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        .encode("a b", add_special_tokens=False)
        .ids
    )
    rebuilt, as_saved = (
        Subwords(folder, as_saved=each).encode(["a b"], True)[0].tolist() for each in (False, True)
    )
    assert as_saved == [1, *saved] != rebuilt
    words = tokenizers.models.WordLevel({"</s>": 0, "ab": 1}, "ab")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    assert Subwords(folder).encode(["ab"], True)[0].tolist() == [1]


def test_other_keys_are_named_and_those_to_ignore_are_not(folder, capsys):
    assert spelt(folder, chat("q", "b", id=1, tools=[{"name": "f"}]), ignore=("tools",)) == ONE
    assert capsys.readouterr().out == "data.path: unused keys: 'id'\n"
