"""`Layout`: a mesh of devices with named axes, and a tensor's sharding on it."""

from __future__ import annotations

import copy
import math
from typing import Any

from ..engine.ir.mesh import Mesh, NamedSharding

__all__ = ["Layout"]

_NO_AXIS = "None"
_VIRTUAL_AXIS = "interleaved_parallel"


class Layout:
    """A mesh of a stage's devices, with named axes. Calling it with an axis for each dimension gives a sharding.

    A dimension takes a name, `"None"`, or a tuple of names with the major one first. `rank_list` has the ranks in
    the mesh's row-major order. A last axis named "interleaved_parallel" has no devices, and shards nothing.
    """

    def __init__(
        self, device_matrix: tuple[int, ...], alias_name: tuple[str, ...], rank_list: list[int] | None = None
    ) -> None:
        for name, given, kind in (("device_matrix", device_matrix, int), ("alias_name", alias_name, str)):
            if not isinstance(given, tuple) or not all(type(item) is kind for item in given):
                raise TypeError(
                    f"For 'Layout', '{name}' should be a tuple of {kind.__name__}, but got {given!r}"
                )
        if len(device_matrix) != len(alias_name) or min(device_matrix, default=0) < 1:
            raise ValueError(
                f"For 'Layout', give a positive size for each of the axes {alias_name}, but got {device_matrix}"
            )
        if len(set(alias_name) - {"", _NO_AXIS}) < len(alias_name) or _VIRTUAL_AXIS in alias_name[:-1]:
            raise ValueError(
                f"For 'Layout', the names should differ, none be empty or '{_NO_AXIS}', and only the last be "
                f"'{_VIRTUAL_AXIS}', but got {alias_name}"
            )
        self._shape, self._names = device_matrix, alias_name
        self._ranks = _checked_ranks(rank_list, math.prod(device_matrix))
        self._dimensions: tuple[str | tuple[str, ...], ...] | None = None

    def __call__(self, *tensor_map: str | tuple[str, ...]) -> Layout:
        used = [name for entry in tensor_map for name in _names_in(entry)]
        if not all(name in self._names and used.count(name) == 1 for name in used):
            raise ValueError(
                f"For 'Layout', a dimension takes '{_NO_AXIS}' or some of the axes {self._names}, each of which may "
                f"come once, but got {tensor_map}"
            )
        layout = copy.copy(self)
        layout._dimensions = tensor_map
        return layout

    def to_dict(self) -> dict[str, Any]:
        """Its arguments. In `tensor_map` the axes count from the last, and -1 is none."""

        def number(entry: Any) -> Any:
            if isinstance(entry, tuple):
                return tuple(map(number, entry))
            return -1 if entry == _NO_AXIS else self._names[::-1].index(entry)

        return {
            "device_matrix": self._shape,
            "tensor_map": number(self._tensor_map()),
            "interleaved_parallel": _VIRTUAL_AXIS in self._names,
            "alias_name": self._names,
            "rank_list": list(self._ranks),
        }

    def _tensor_map(self) -> tuple[str | tuple[str, ...], ...]:
        if self._dimensions is None:
            raise ValueError(
                f"{self} is only a mesh: call it with an axis, or '{_NO_AXIS}', for each dimension"
            )
        return self._dimensions

    def _sharding(self) -> NamedSharding:
        names = tuple(name for name in self._names if name != _VIRTUAL_AXIS)
        listed = self._ranks[:: math.prod(self._shape[len(names) :])]
        in_stage = {rank: index for index, rank in enumerate(sorted(listed))}
        ranks = () if listed == tuple(in_stage) else tuple(in_stage[rank] for rank in listed)
        axes = tuple(
            tuple(names.index(name) for name in _names_in(entry) if name in names)
            for entry in self._tensor_map()
        )
        return NamedSharding(Mesh(self._shape[: len(names)], ranks, names), axes)

    def __len__(self) -> int:
        """The number of the tensor's dimensions, as with slice counts."""
        return len(self._dimensions or ())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        called = "" if self._dimensions is None else f"({', '.join(map(repr, self._dimensions))})"
        return f"Layout({self._shape}, {self._names}){called}"


def _names_in(entry: str | tuple[str, ...]) -> list[str]:
    return [name for name in (entry if isinstance(entry, tuple) else [entry]) if name != _NO_AXIS]


def _checked_ranks(ranks: list[int] | None, count: int) -> tuple[int, ...]:
    if ranks is None:
        return tuple(range(count))
    if not isinstance(ranks, list) or not all(type(rank) is int for rank in ranks):
        raise TypeError(f"For 'Layout', 'rank_list' should be a list of ints, but got {ranks!r}")
    first = max(0, min(ranks, default=0)) // count * count
    if sorted(ranks) != list(range(first, first + count)):
        raise ValueError(
            f"For 'Layout', 'rank_list' should hold each of a stage's {count} neighbouring ranks once, such as "
            f"{first} to {first + count - 1}, but got {ranks}"
        )
    return tuple(ranks)
