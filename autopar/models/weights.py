"""Matching the tensors of a model's files to its Parameters."""

from collections.abc import Mapping

import numpy as np

from .. import nn
from ..common.stored import lazy_stack, lazy_tensor, release_pages
from .families.base import Family
from .naming import expert_names

_HEAD = "lm_head.weight"
_COMPARED_ROWS = 1024


def load_weights(model: nn.Cell, family: Family, stored: Mapping[str, np.ndarray]) -> None:
    """Give each Parameter its tensors, unread. Raises ValueError unless they are all that it needs, and no more."""
    parameters = model.parameters_dict()
    sources = {name: expert_names(name, held.shape) for name, held in parameters.items()}
    shapes = {
        source: held.shape[1:] if sources[name] else held.shape
        for name, held in parameters.items()
        for source in sources[name] or [name]
    }
    weights: dict[str, np.ndarray] = {}
    for given, tensor in stored.items():
        for name, array in family.respelled(given, tensor).items():
            name = family.prefix + name if family.prefix + name in shapes else name
            if weights.setdefault(name, array) is not array:
                raise ValueError(f"the weights have {name} twice, under two names")
    if _HEAD in weights and _HEAD not in shapes:  # tied: the file may have either name, or both
        head, table = weights.pop(_HEAD), family.stored_name("tokens.embedding_table")
        if weights.setdefault(table, head) is not head and not _are_equal(weights[table], head):
            raise ValueError(
                f"{_HEAD} differs from {table}, so set tie_word_embeddings to false in config.json"
            )
    if missing := [name for name in shapes if name not in weights]:
        raise ValueError(f"config.json describes a model with {_some(missing)}, which the weights lack")
    if unused := [name for name in weights if name not in shapes]:
        raise ValueError(f"the model that config.json describes has no place for {_some(unused)}")
    for name, array in weights.items():
        if array.shape != shapes[name]:
            raise ValueError(f"{name} is {array.shape}, but config.json makes it {shapes[name]}")
        if array.dtype.kind in "iub":
            raise ValueError(f"{name} is {array.dtype}, and autopar doesn't implement quantized weights")
    for name, held in parameters.items():
        experts = [weights[source] for source in sources[name]]
        held.set_data(lazy_stack(experts, held.dtype) if experts else lazy_tensor(weights[name], held.dtype))


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two mapped matrices are equal. Only a few rows are in memory at a time."""
    if first.shape != second.shape or first.ndim != 2:
        return False
    for start in range(0, len(first), _COMPARED_ROWS):
        rows = slice(start, start + _COMPARED_ROWS)
        if not np.array_equal(first[rows].astype(np.float64), second[rows].astype(np.float64)):
            return False
        release_pages(first)
        release_pages(second)
    return True


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
