import json
import tracemalloc

import numpy as np
import pytest

from autopar.cli.config import Data, JobConfig, Model, Train
from autopar.cli.data.batches import IGNORED, TextData, shuffled, token_bytes
from autopar.cli.data.corpus import PADDING, has_examples, token_arrays
from autopar.cli.data.tokenizer import Bytes
from autopar.cli.errors import CommandError


def prepared(job, folder):
    (folder / "tokens").write_bytes(b"".join(token_bytes(job, Bytes(has_examples(job)))))
    return TextData(job, folder / "tokens")


def text_of(job):
    return bytes(np.concatenate(list(token_arrays(job, Bytes(False)))).tolist())


@pytest.fixture
def job_for(tmp_path):
    def job_for(content, context=4, **keys):
        (tmp_path / "text").write_bytes(content)
        data = Data(path=str(tmp_path / "text"), held_out=0.25, **keys)
        return JobConfig(model=Model(context=context), data=data, train=Train(batch=3))

    return job_for


@pytest.fixture
def load(job_for, tmp_path):
    return lambda *args, **keys: prepared(job_for(*args, **keys), tmp_path)


def rows_of(job):
    """Each row as text: what the loss counts in capitals, an example's end as $, and padding as _."""
    spelt = {0: "$", PADDING: "_"}
    return [
        "".join(spelt.get(token) or (chr(token).upper() if token > 0 else chr(~token)) for token in row)
        for row in token_arrays(job, Bytes(True))
    ]


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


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
    text, cut = text_of(JobConfig()), prepared(JobConfig(), tmp_path).held_out.start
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
        (TEXTS, True, ["ABC$DEFG", "GHIJKLM$"]),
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
        ({"instruction": "a", "input": "", "output": "b", "text": "c"}, {}, "aB$____"),
        ({"question": "a", "answer": "b"}, {"prompt": "q{question}r"}, "qarB$__"),
        ({"x": "{y}", "y": "b"}, {"prompt": "{x}", "answer": "{y}{y}"}, "{y}BB$_"),
        ({"prompt": "a", "text": "b"}, {"text": "{prompt}{text}"}, "AB$____"),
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
        (b'{"instruction": "a", "input": "b", "output": "c"}', "has 'instruction' and 'input'. Say what"),
        (b'{"prompt": "2 + 2", "answer": 4}', "has 4 for 'answer'"),
        (b'{"text": "caf\xe9"}', "is not UTF-8"),
        (b'{"text": "\\ud800"}', "can't be read"),
    ],
)
def test_a_bad_example_is_refused_by_its_line(load, line, message):
    with pytest.raises(CommandError, match=f"text, line 3, {message}"):
        load(b'{"text": "fine"}\n\n' + line, format="jsonl")


def test_each_pass_has_every_example_once_and_only_answers_are_labels(load):
    data = load(json_lines(*({"prompt": "??", "answer": chr(65 + n)} for n in range(28))), format="jsonl")
    inputs, labels = np.concatenate([data.training_batch(step) for step in range(1, 15)], axis=1)
    assert (inputs[:, :2] == ord("?")).all()
    assert (labels[:, [0, 2, 3]] == [IGNORED, 0, IGNORED]).all()
    first, second = (labels[:, 1] - 65).reshape(2, 21).tolist()
    assert sorted(first) == sorted(second) == list(range(21)) and first != second != sorted(second)
    _, held_out = np.concatenate(list(data.held_out_batches()), axis=1)
    assert (held_out[held_out > 0] - 65).tolist() == list(range(21, 28))


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 100])
def test_a_shuffle_loses_nothing(count):
    assert sorted(shuffled(index, count, 5) for index in range(count)) == list(range(count))


def test_a_file_is_never_in_memory_whole(job_for, tmp_path):
    job = job_for(b"some words\n" * 1_000_000)
    tracemalloc.start()
    try:
        with (tmp_path / "tokens").open("wb") as file:
            file.writelines(token_bytes(job, Bytes(False)))
        TextData(job, tmp_path / "tokens").training_batch(1)
        assert tracemalloc.get_traced_memory()[1] < 6_000_000
    finally:
        tracemalloc.stop()
