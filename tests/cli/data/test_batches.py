import tracemalloc

import numpy as np
import pytest
from msgspec.structs import replace

from autopar.cli.config import Data, JobConfig, Model, Train, load_job
from autopar.cli.data.batches import IGNORED, evaluation_batches, shuffled
from autopar.cli.data.corpus import BEGINS, PADDING
from autopar.cli.data.tokenizer import Bytes
from autopar.cli.errors import CommandError
from tests.cli.data.helpers import json_lines, prepared, token_arrays


def text_of(job):
    return bytes(np.concatenate(list(token_arrays(job, Bytes(False)))).tolist())


@pytest.fixture
def job_for(tmp_path):
    def job_for(content, context=4, **keys):
        (tmp_path / "text").write_bytes(content)
        data = Data(path=str(tmp_path / "text"), **{"held_out": 0.25} | keys)
        return JobConfig(model=Model(context=context), data=data, train=Train(batch=3))

    return job_for


@pytest.fixture
def load(job_for, tmp_path):
    return lambda *args, **keys: prepared(job_for(*args, **keys), tmp_path).data


def rows_of(job):
    """Each row as text: what the loss counts in capitals, an example's end as $, and padding as _."""
    spelt = {0: "$", PADDING: "_"}
    return [
        "".join(
            spelt.get(token) or (chr(token).upper() if token > 0 else chr(~token & ~BEGINS)) for token in row
        ).replace("\0", "_")
        for row in token_arrays(job, Bytes(True))
    ]


def test_training_sees_all_of_its_part_and_none_of_the_other(load):
    data = load(bytes(range(32, 112)))
    inputs, labels = np.concatenate([data.training_batch(step) for step in range(300)], axis=1)
    assert (labels == inputs + 1).all()
    assert (inputs.min(), labels.max()) == (32, 91)


def test_each_held_out_byte_is_predicted_once(load):
    inputs, labels = np.concatenate(list(load(bytes(range(32, 112))).held_out_batches()), axis=1)
    assert labels.shape == (6, 4)
    assert labels[labels != IGNORED].tolist() == list(range(93, 112))
    assert inputs[labels != IGNORED].tolist() == list(range(92, 111))


def test_the_built_in_held_out_text_is_not_a_copy_of_training_text(tmp_path):
    job = JobConfig(model=Model(context=64))
    text, cut = text_of(job), prepared(job, tmp_path).data.held_out.start
    training, held_out = text[:cut], text[cut:]
    pieces = [held_out[start : start + 128] for start in range(0, len(held_out) - 128, 128)]
    assert np.mean([piece in training for piece in pieces]) < 0.05


def test_a_file_saved_on_windows_is_the_same_text(job_for):
    text = "naïve\ncafé au lait\n" * 9000  # several chunks
    assert text_of(job_for(text.replace("\n", "\r\n").encode("utf-8-sig"))) == text.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "too short"),
        (b"abcdef", "too short"),
        ("one\ncafé".encode("latin-1"), "line 2, is not UTF-8"),
        (b"a b\n" * 50_000 + b"\xff", "line 50001, is not UTF-8"),
    ],
    ids=range(4),
)
def test_unusable_text_is_refused(load, content, message):
    with pytest.raises(CommandError, match=message):
        load(content)


PAIRS = [{"prompt": "ab", "answer": "c"}, {"prompt": "d", "answer": "e"}, {"prompt": "fg", "answer": "hi"}]
TEXTS = [{"text": "abc"}, {"text": " "}, {"text": "defghijklm"}]


@pytest.mark.parametrize(
    ("records", "pack", "rows"),
    [
        (PAIRS, True, ["abC$dE$_", "fgHI$___"]),
        (PAIRS, False, ["abC$____", "dE$_____", "fgHI$___"]),
        (TEXTS, True, ["aBC$dEFG", "GHIJKLM$"]),
        (TEXTS, False, ["ABC$____", "DEFGHIJK", "KLM$____"]),
        ([{"prompt": "abcdefghijklmnopq", "answer": "rs"}], True, ["mnopqRS$"]),
        ([{"prompt": "abc", "answer": "defghijkl"}], True, ["abcDEF__", "FGHIJKL$"]),
        ([{"prompt": "", "answer": "a"}], True, ["_A$_____"]),
    ],
)
def test_examples_of_any_length_become_rows_of_one(job_for, records, pack, rows):
    assert rows_of(job_for(json_lines(*records), 7, format="jsonl", pack=pack)) == rows


@pytest.mark.parametrize(
    ("record", "keys", "row"),
    [
        ({"prompt": "a", "completion": "b", "id": 3}, {}, "aB$____"),
        ({"instruction": "a", "input": "", "output": "b", "text": "c"}, {"chat": "never"}, "aB$____"),
        ({"Prompt": "a", "ANSWER": 4}, {}, "a4$____"),
        ({"q": ["x"], "answer": "b"}, {"prompt": "{q}"}, "A. xB$_"),
        ({"question": "a", "answer": "b"}, {"prompt": "q{question}r"}, "qarB$__"),
        ({"x": "{y}", "y": "b"}, {"prompt": "{x}", "answer": "{y}{y}"}, "{y}BB$_"),
        ({"prompt": "a", "text": "b"}, {"text": "{prompt}{text}"}, "aB$____"),
    ],
)
def test_examples_are_found_under_the_usual_keys_or_by_a_template(job_for, record, keys, row):
    assert rows_of(job_for(json_lines(record), 6, format="jsonl", **keys)) == [row]


def test_pairs_that_are_too_long_are_counted(job_for, capsys):
    rows_of(job_for(json_lines(*PAIRS), 3, format="jsonl"))
    assert capsys.readouterr().out.endswith("model.context = 3, whose answers miss some prompt: 1\n")


def test_without_packing_each_line_of_a_text_is_an_example(job_for):
    assert rows_of(job_for(b"ab\r\n\r\n  \r\ncde", pack=False)) == ["AB$__", "CDE$_"]


def test_json_lines_as_people_save_them_are_the_same_examples(job_for):
    clean = rows_of(job_for(json_lines(*PAIRS), format="jsonl"))
    lines = [b"\xef\xbb\xbf" + line + b"  \r\n\r\n" for line in json_lines(*PAIRS).splitlines()]
    assert rows_of(job_for(b"".join(lines).rstrip(), format="jsonl")) == clean


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"},', "can't be read.*one whole object"),
        (b'[{"text": "a"}]', "is no JSON object"),
        (b'{"body": "a"}', "has no text. Its keys are: 'body'.*data.text = "),
        (b'{"prompt": "a", "text": "b"}', "has no answer.*'text'.*data.answer = "),
        (b'{"question": "a", "context": "b", "output": "c"}', "has 'question' and 'context'. Say what"),
        (b'{"prompt": "2 + 2", "answer": 4.0}', "has 4.0 for 'answer'"),
        (b'{"text": "caf\xe9"}', "is not UTF-8"),
        (b'{"text": "\\ud800"}', "can't be read"),
    ],
)
def test_a_bad_example_is_refused_by_its_line(load, line, message):
    with pytest.raises(CommandError, match=f"text, line 3, {message}"):
        load(b'{"text": "fine"}\n\n' + line, format="jsonl")


def test_each_pass_has_every_example_once_and_only_answers_are_labels(load):
    data = load(json_lines(*({"prompt": "??", "answer": chr(65 + n)} for n in range(28))), format="jsonl")
    inputs, labels, _ = np.concatenate([data.training_batch(step) for step in range(1, 15)], axis=1)
    assert (inputs[:, :2] == ord("?")).all()
    assert (labels[:, [0, 2, 3]] == [IGNORED, 0, IGNORED]).all()
    first, second = (labels[:, 1] - 65).reshape(2, 21).tolist()
    assert sorted(first) == sorted(second) == list(range(21)) and first != second != sorted(second)
    _, held_out, _ = np.concatenate(list(data.held_out_batches()), axis=1)
    assert (held_out[held_out > 0] - 65).tolist() == list(range(21, 28))


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 100])
def test_a_shuffle_loses_nothing(count):
    assert sorted(shuffled(index, count, 5) for index in range(count)) == list(range(count))


def test_a_file_is_never_in_memory_whole(job_for, tmp_path):
    job = job_for(b"some words\n" * 1_000_000)
    tracemalloc.start()
    try:
        prepared(job, tmp_path).data.training_batch(1)
        assert tracemalloc.get_traced_memory()[1] < 6_000_000
    finally:
        tracemalloc.stop()


def test_each_packed_example_is_a_segment_and_none_predicts_the_next(load):
    data = load(json_lines({"text": "ab"}, {"text": "c"}, PAIRS[0]), 9, format="jsonl", held_out=0)
    inputs, labels, segments = (array[0].tolist() for array in data.training_batch(1))
    assert (bytes(inputs), segments) == (b"ab\0c\0abc\0", [1, 1, 1, 2, 2, 3, 3, 3, 3])
    assert labels == [98, 0, IGNORED, 0, IGNORED, IGNORED, 99, 0, IGNORED]
    assert not data.has_held_out and not list(data.held_out_batches())
    assert data.first_example(Bytes(True)) == "a[[b\0]]"


@pytest.mark.parametrize("keys", [{"format": "jsonl"}, {}], ids=["examples", "text"])
def test_evaluation_data_replaces_the_held_out_share(job_for, tmp_path, keys):
    (tmp_path / "other").write_bytes(json_lines(*({"text": word} for word in ("uvw", "xyz", "012"))))
    job = job_for(json_lines(*PAIRS), eval_path=str(tmp_path / "other"), **keys)
    data, whole = (
        prepared(each, tmp_path).data for each in (job, job_for(json_lines(*PAIRS), held_out=0, **keys))
    )
    np.testing.assert_equal(data.training_batch(2), whole.training_batch(2))
    np.testing.assert_equal(list(data.held_out_batches()), list(evaluation_batches(job, Bytes(True))))
    labels = np.concatenate([batch[1] for batch in data.held_out_batches()])
    expected = b"vw\0yz\x0012\0" if keys else (tmp_path / "other").read_bytes()[1:]
    assert bytes(labels[labels != IGNORED].tolist()) == expected


@pytest.mark.parametrize(
    ("record", "rows"),
    [
        ({"prompt": "ab", "chosen": "c", "rejected": "de"}, ["abC$____", "abDE$___"]),
        ({"chosen": "a b cd", "rejected": "a b ce"}, ["a b CD$_", "a b CE$_"]),
        ({"prompt": "abcdefg", "chosen": "h", "rejected": "ij"}, ["cdefgH$_", "cdefgIJ$"]),
        ({"prompt": "abcdef", "chosen": "g", "rejected": "hijklm"}, ["cdefG$__", "cdefHIJK"]),
    ],
)
def test_a_preference_is_two_rows_with_one_prompt(job_for, tmp_path, record, rows):
    job = job_for(json_lines(record), 7, format="jsonl", held_out=0)
    with pytest.raises(CommandError, match='objective = "dpo"'):
        rows_of(job)
    job = replace(job, train=Train(batch=3, objective="dpo"))
    assert rows_of(job) == rows
    ((inputs, _),) = evaluation_batches(
        replace(job, data=replace(job.data, eval_path=job.data.path)), Bytes(True)
    )
    assert inputs.shape == (3, 2, 7) and bytes(inputs[0, 1, :4].tolist()).decode() == rows[1][:4].lower()


def test_a_run_of_version_1_reads_its_data_as_it_did_and_a_new_run_of_its_config_does_not(tmp_path):
    record = {"system": "s", "instruction": "a", "input": "", "output": "b", "label": False}
    (tmp_path / "a.jsonl").write_bytes(json_lines(record, record))
    (config := tmp_path / "config.toml").write_text(
        'model.context = 5\ndata = { path = "a.jsonl", format = "jsonl", held_out = 0 }\ntrain.batch = 1'
    )
    with pytest.raises(CommandError, match="has false for 'label'"):
        prepared(load_job(config), tmp_path)
    (tmp_path / "metrics.jsonl").touch()
    inputs, _ = prepared(load_job(config), tmp_path).data.training_batch(1)
    assert bytes(inputs[0].tolist()) == b"ab\0ab"
