import pytest

from autopar.engine.report.layer_names import Pattern, patterns, runs


@pytest.mark.parametrize(
    ("numbers", "text"), [([], ""), ([4], "4"), ([0, 1, 2], "0-2"), ([0, 2, 3, 9, 10, 11], "0,2-3,9-11")]
)
def test_runs(numbers, text):
    assert runs(numbers) == text


def test_the_layer_is_the_number_that_varies_most():
    names = [f"stage.{stage}.block.{block}.0.w" for stage in range(3) for block in range(5)]
    pattern, layer = patterns(names)["stage.1.block.4.0.w"]
    assert (pattern.of(range(5)), pattern.of([layer])) == ("stage.1.block.[0-4].0.w", "stage.1.block.4.0.w")


@pytest.mark.parametrize("names", [["0.w", "2.w"], ["fc1.w", "fc2.w", "fc3.w"], ["a.01", "a.02", "a.03"]])
def test_other_names_stay_whole(names):
    assert patterns(names) == {name: (Pattern(name), None) for name in names}
