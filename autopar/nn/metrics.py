"""Metrics, which `Model.eval` updates with each batch's predictions and labels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ..common.tensor import Tensor
from ..ops._settings import at_least, typed

__all__ = [
    "F1",
    "MAE",
    "MSE",
    "Accuracy",
    "Fbeta",
    "Loss",
    "Metric",
    "Precision",
    "Recall",
    "Top1CategoricalAccuracy",
    "Top5CategoricalAccuracy",
    "TopKCategoricalAccuracy",
    "get_metric_fn",
]


class Metric(ABC):
    """A subclass defines `clear`, `update` and `eval`."""

    indexes: list[int] | None = None

    def set_indexes(self, indexes: list[int]) -> Self:
        """Have the built-in metrics' `update` take only the inputs at these positions, in this order."""
        self.indexes = [typed("indexes", index, int) for index in indexes]
        return self

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def update(self, *inputs: Any) -> None: ...

    @abstractmethod
    def eval(self) -> Any: ...

    def __call__(self, *inputs: Any) -> Any:
        """The metric of one batch."""
        self.clear()
        self.update(*inputs)
        return self.eval()

    def _convert_data(self, data: Any) -> np.ndarray:
        if not isinstance(data, Tensor | list | np.ndarray):
            raise TypeError(f"a metric takes Tensors, lists or arrays, but got {type(data).__name__}")
        return np.asarray(data)


def _chosen(metric: Metric, names: tuple[str, ...], inputs: tuple[Any, ...]) -> list[np.ndarray]:
    inputs = inputs if metric.indexes is None else tuple(inputs[index] for index in metric.indexes)
    if len(inputs) != len(names):
        raise ValueError(
            f"'{type(metric).__name__}' takes {' and '.join(names)}, but got {len(inputs)} inputs"
        )
    return list(map(metric._convert_data, inputs))


def _without_data(metric: Metric) -> RuntimeError:
    return RuntimeError(f"'{type(metric).__name__}' has seen no data: call update before eval")


class _Mean(Metric):
    """The mean of a score for each row."""

    _inputs: tuple[str, ...] = ("predictions", "labels")
    _scores: Callable[..., np.ndarray]

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._total, self._rows = 0.0, 0

    def update(self, *inputs: Any) -> None:
        scores = self._scores(*_chosen(self, self._inputs, inputs))
        self._total += float(scores.sum(dtype=np.float64))
        self._rows += scores.size

    def eval(self) -> float:
        if not self._rows:
            raise _without_data(self)
        return self._total / self._rows


class Loss(_Mean):
    """The mean over batches of each batch's mean loss."""

    _inputs = ("a loss",)

    def _scores(self, loss: np.ndarray) -> np.ndarray:
        return np.atleast_1d(loss.mean(dtype=np.float64))


def _errors(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return (labels.reshape(predictions.shape).astype(np.float64) - predictions).reshape(len(labels), -1)


class MAE(_Mean):
    """The mean over rows of each row's summed absolute error."""

    def _scores(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.abs(_errors(predictions, labels)).sum(1)


class MSE(_Mean):
    """The mean over rows of each row's summed squared error."""

    def _scores(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.square(_errors(predictions, labels)).sum(1)


def _classes(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Labels as class numbers, from those or from one-hot rows. The classes are along axis 1."""
    if labels.shape == scores.shape and labels.ndim > 1:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise ValueError(
                f"labels with the predictions' shape, {scores.shape}, should be one-hot: give class numbers, and "
                "predictions with a score for each class along axis 1"
            )
        return labels.argmax(1)
    if labels.shape == (len(scores), 1) and scores.ndim == 2:
        return labels[:, 0]
    if scores.ndim < 2 or labels.shape != scores.shape[:1] + scores.shape[2:]:
        raise ValueError(
            f"predictions of shape {scores.shape} need class numbers of that shape less axis 1, or one-hot "
            f"labels, but the labels have shape {labels.shape}"
        )
    return labels


class Accuracy(_Mean):
    """The share of rows whose highest score is at the label; for "multilabel", whose 0s and 1s all agree."""

    def __init__(self, eval_type: str = "classification") -> None:
        if eval_type not in ("classification", "multilabel"):
            raise TypeError(f"'eval_type' should be 'classification' or 'multilabel', but got {eval_type!r}")
        super().__init__()
        self._type = eval_type

    def _scores(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        if self._type == "classification":
            return _classes(predictions, labels) == predictions.argmax(1)
        if predictions.shape != labels.shape or not np.isin([predictions, labels], (0, 1)).all():
            raise ValueError("for 'multilabel', predictions and labels should be 0s and 1s of one shape")
        return (predictions == labels).all(1)


class TopKCategoricalAccuracy(_Mean):
    """The share of rows whose label is among the `k` highest scores."""

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = at_least("k", k)

    def _scores(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        classes = _classes(predictions, labels)
        best = np.argsort(-predictions.astype(np.float64), axis=1, kind="stable")[:, : self.k]
        return (best == classes[:, None]).any(1)


class Top1CategoricalAccuracy(TopKCategoricalAccuracy):
    def __init__(self) -> None:
        super().__init__(1)


class Top5CategoricalAccuracy(TopKCategoricalAccuracy):
    def __init__(self) -> None:
        super().__init__(5)


class _ByClass(Metric):
    """A weighted harmonic mean of each class's precision and recall: 0 for a class that never occurs."""

    _recall_weight: float

    def __init__(self, eval_type: str = "classification") -> None:
        if eval_type != "classification":
            raise NotImplementedError(f"'eval_type' can only be 'classification', but got {eval_type!r}")
        self.clear()

    def clear(self) -> None:
        self._counts: np.ndarray | None = None

    def update(self, *inputs: Any) -> None:
        scores, labels = _chosen(self, _Mean._inputs, inputs)
        actual, predicted = _classes(scores, labels).ravel().astype(int), scores.argmax(1).ravel()
        classes = scores.shape[1] if self._counts is None else self._counts.shape[1]
        if scores.shape[1] != classes or not ((actual >= 0) & (actual < classes)).all():
            raise ValueError(
                f"each batch needs scores for {classes} classes, and labels from 0 to {classes - 1}"
            )
        counts = [
            np.bincount(each, minlength=classes) for each in (actual[actual == predicted], actual, predicted)
        ]
        self._counts = np.stack(counts) + (0 if self._counts is None else self._counts)

    def eval(self, average: bool = False) -> Any:
        if self._counts is None:
            raise _without_data(self)
        right, actual, predicted = self._counts
        total = self._recall_weight * actual + (1 - self._recall_weight) * predicted
        scores = right / np.where(total, total, 1.0)
        return scores.mean() if average else scores


class Precision(_ByClass):
    """For each class, the share of its predictions that are right."""

    _recall_weight = 0.0


class Recall(_ByClass):
    """For each class, the share of its rows that are found."""

    _recall_weight = 1.0


class Fbeta(_ByClass):
    """For each class, the F-score, in which recall counts `beta` times as much as precision."""

    def __init__(self, beta: float) -> None:
        if not beta > 0:
            raise ValueError(f"'beta' should be above 0, but got {beta}")
        super().__init__()
        self.beta, self._recall_weight = beta, beta**2 / (1 + beta**2)


class F1(Fbeta):
    def __init__(self) -> None:
        super().__init__(1.0)


_BY_NAME: dict[str, Callable[..., Metric]] = {
    "acc": Accuracy,
    "accuracy": Accuracy,
    "F1": F1,
    "precision": Precision,
    "recall": Recall,
    "loss": Loss,
    "mae": MAE,
    "mse": MSE,
    "topk": TopKCategoricalAccuracy,
    "top_1_accuracy": Top1CategoricalAccuracy,
    "top_5_accuracy": Top5CategoricalAccuracy,
}


def get_metric_fn(name: str, *args: Any, **kwargs: Any) -> Metric:
    if name not in _BY_NAME:
        raise KeyError(f"there is no metric {name!r}: give one of {list(_BY_NAME)}, or a Metric")
    return _BY_NAME[name](*args, **kwargs)
