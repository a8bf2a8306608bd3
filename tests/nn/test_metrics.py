import numpy as np
import pytest

from autopar import Tensor, nn

SCORES = np.array([[0.1, 0.7, 0.2], [0.5, 0.2, 0.3], [0.2, 0.3, 0.5], [0.6, 0.3, 0.1]])
LABELS = np.array([1, 2, 2, 2])


@pytest.mark.parametrize("labels", [LABELS, np.eye(3)[LABELS]])
@pytest.mark.parametrize(
    ("metric", "expected"), [(nn.Accuracy(), 0.5), (nn.TopKCategoricalAccuracy(2), 0.75)]
)
def test_rows_count_alike_in_unequal_batches(metric, expected, labels):
    metric.clear()
    metric.update(Tensor(SCORES[:1]), Tensor(labels[:1]))
    metric.update(SCORES[1:], labels[1:])
    assert metric.eval() == expected


def test_other_metrics():
    assert nn.Accuracy("multilabel")([[1, 0], [1, 1]], [[1, 0], [0, 1]]) == 0.5
    assert nn.MAE()(np.arange(6.0).reshape(2, 3), np.ones((2, 3))) == 5.5
    assert nn.MSE()(np.arange(6.0).reshape(2, 3), np.ones((2, 3))) == 15.5
    assert nn.get_metric_fn("loss")(Tensor([1.0, 2.0])) == 1.5


def test_labels_as_a_column_and_inputs_by_index():
    scores = [[0.1, 0.9], [0.8, 0.2]]
    assert nn.Top1CategoricalAccuracy()(scores, [[1], [1]]) == 0.5
    assert nn.Accuracy().set_indexes([2, 0])([1, 0], None, scores) == 1


def test_bad_use():
    with pytest.raises(RuntimeError, match="no data"):
        nn.Accuracy().eval()
    with pytest.raises(ValueError, match=r"labels have shape \(1, 4\)"):
        nn.Accuracy()(SCORES, LABELS[None])
    with pytest.raises(ValueError, match="one-hot"):
        nn.Accuracy()([[0.9], [0.2]], [[0], [1]])
    with pytest.raises(ValueError, match="predictions and labels"):
        nn.Accuracy()(SCORES)
