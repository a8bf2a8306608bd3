import numpy as np
import pytest

from autopar.cli.errors import CommandError
from autopar.cli.job import Data, Job, Model, Train
from autopar.cli.text_data import IGNORED, TextData


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "text").write_bytes(content)
        data = Data(path=str(tmp_path / "text"), held_out=0.25)
        return TextData(Job(model=Model(context=4), data=data, train=Train(batch=3)))

    return load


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


def test_the_built_in_held_out_text_is_not_a_copy_of_training_text():
    data = TextData(Job())
    training, held_out = data.training.tobytes(), data.held_out.tobytes()
    pieces = [held_out[start : start + 128] for start in range(0, len(held_out) - 128, 128)]
    assert np.mean([piece in training for piece in pieces]) < 0.05


def test_a_file_saved_on_windows_is_the_same_text(load):
    text = "naïve\ncafé\n" * 5
    assert load(text.replace("\n", "\r\n").encode("utf-8-sig")).training.tobytes() == text.encode()[:48]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "too short"), (b"abcdef", "too short"), ("one\ncafé".encode("latin-1"), "line 2, is not UTF-8")],
)
def test_unusable_text_is_refused(load, content, message):
    with pytest.raises(CommandError, match=message):
        load(content)
