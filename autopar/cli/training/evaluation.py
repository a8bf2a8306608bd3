"""An objective's means over held-out data."""

from collections import defaultdict
from collections.abc import Iterable

from ..data.batches import Batch
from .objectives import Objective


def evaluate(objective: Objective, batches: Iterable[Batch]) -> tuple[dict[str, float], int]:
    """The means over all the batches, without dropout, and the number of tokens or pairs that they are over."""
    was_training, totals, counted = objective.training, defaultdict[str, float](float), 0
    objective.set_train(False)
    for batch in batches:
        if count := objective.count(batch[1]):
            for name, mean in objective(*batch).items():
                totals[name] += float(mean) * count
            counted += count
    objective.set_train(was_training)
    return {name: total / counted for name, total in totals.items()}, counted
