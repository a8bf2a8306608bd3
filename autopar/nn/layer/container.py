"""Cells that hold others, in a list or by name."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from ..cell import Cell

__all__ = ["CellDict", "CellList", "SequentialCell"]


def _prefix_in(container: Cell) -> str:
    """What the names of its Parameters have before their paths from there."""
    for path, parameter in container.parameters_and_names():
        if f".{parameter.name}".endswith(f".{path}"):
            return parameter.name.removesuffix(path)
    return ""


class CellList(Cell):
    _siblings: Mapping[str, Cell] | None = None
    """The children of the Cell whose attribute it became before it had a Parameter."""

    def __init__(self, cells: Iterable[Cell] = (), auto_prefix: bool = True) -> None:
        super().__init__(auto_prefix)
        self._aliases: dict[str, str] = {}
        """For each name that release 0.1 gave one of its Parameters, the name now."""
        self.extend(cells)

    def append(self, cell: Cell) -> Self:
        self._put(str(len(self)), cell, _prefix_in(self))
        return self

    def extend(self, cells: Iterable[Cell]) -> Self:
        for cell in cells:
            self.append(cell)
        return self

    def insert(self, index: int, cell: Cell) -> None:
        items = list(self._cells.items())
        items.insert(index, ("0", cell))
        self._refill(items)

    def __len__(self) -> int:
        return len(self._cells)

    def __iter__(self) -> Iterator[Cell]:
        return iter(self._cells.values())

    def __getitem__(self, index: int | slice) -> Any:
        chosen = list(self)[index]
        if isinstance(chosen, Cell):
            return chosen
        part = SequentialCell() if isinstance(self, SequentialCell) else CellList()
        part._auto_prefix = False  # the Parameters keep their names
        return part.extend(chosen)

    def __setitem__(self, index: int, cell: Cell) -> None:
        self._put(list(self._cells)[index], cell, _prefix_in(self))

    def __delitem__(self, index: int | slice) -> None:
        items = list(self._cells.items())
        del items[index]
        self._refill(items)

    def __iadd__(self, cells: Iterable[Cell]) -> Self:
        return self.extend(cells)

    def _became_child_of(self, parent: Cell) -> None:
        if not isinstance(parent, CellList) and not self.parameters_dict():
            self._siblings = parent._cells

    def _first_prefix(self) -> str:
        """As in MindSpore, a list that was attached empty gives none, unless two would then give the same names."""
        if self._siblings is None:
            return f"{self._attribute}."
        rivals = {
            name: cell
            for name, cell in self._siblings.items()
            if isinstance(cell, CellList) and cell is not self and cell._siblings and cell.parameters_dict()
        }
        for name, rival in rivals.items():
            if not _prefix_in(rival):
                rival.update_parameters_name(f"{name}.")
        return f"{self._attribute}." if rivals else ""

    def _put(self, name: str, cell: Cell, prefix: str) -> None:
        if not isinstance(cell, Cell):
            raise TypeError(f"a {type(self).__name__} holds Cells, but got {type(cell).__name__}")
        setattr(self, name, cell)
        if not (self._auto_prefix and self._attribute):  # the Cell that takes it will name its Parameters
            return
        cell.update_parameters_name(f"{prefix or self._first_prefix()}{name}.")
        for path, parameter in cell.parameters_and_names(f"{self._attribute}.{name}"):
            self._aliases[path] = parameter.name

    def _refill(self, items: list[tuple[str, Cell]]) -> None:
        """Hold these instead. Those that were numbered are numbered anew."""
        prefix = _prefix_in(self)
        self._aliases.clear()
        for name in list(self._cells):
            delattr(self, name)
        for index, (name, cell) in enumerate(items):
            self._put(str(index) if name.isdecimal() else name, cell, prefix)
            for path, parameter in cell.parameters_and_names(f"{self._attribute}.{index}".lstrip(".")):
                self._aliases[path] = parameter.name


class SequentialCell(CellList):
    """Applies its Cells in turn. Give them as arguments, as a list, or as a dict by name."""

    def __init__(self, *cells: Any) -> None:
        given = cells[0] if len(cells) == 1 and not isinstance(cells[0], Cell) else cells
        super().__init__(() if isinstance(given, Mapping) else given)
        for name, cell in given.items() if isinstance(given, Mapping) else ():
            self._put(name, cell, "")

    @property
    def cell_list(self) -> list[Cell]:
        return list(self)

    def construct(self, x: Any) -> Any:
        for cell in self:
            x = cell(x)
        return x


class CellDict(Cell):
    """Cells by name, from a dict or from pairs."""

    def __init__(self, cells: Any = (), *, auto_prefix: bool = True) -> None:
        super().__init__(auto_prefix)
        self.update(cells)

    def update(self, cells: Any) -> None:
        for name, cell in dict(cells).items():
            self[name] = cell

    def __setitem__(self, name: str, cell: Cell) -> None:
        if not (isinstance(name, str) and isinstance(cell, Cell)):
            raise TypeError(f"a CellDict holds Cells by string, but got {type(cell).__name__} for {name!r}")
        if not name or "." in name or (hasattr(self, name) and name not in self):
            raise KeyError(f"a key of a CellDict should have no dot, and be no attribute, but got {name!r}")
        prefix = _prefix_in(self) or (self._attribute and f"{self._attribute}.")
        setattr(self, name, cell)
        if self._auto_prefix:
            cell.update_parameters_name(f"{prefix}{name}.")

    def __getitem__(self, name: str) -> Cell:
        return self._cells[name]

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def __len__(self) -> int:
        return len(self._cells)

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def keys(self) -> KeysView[str]:
        return self._cells.keys()

    def values(self) -> ValuesView[Cell]:
        return self._cells.values()

    def items(self) -> ItemsView[str, Cell]:
        return self._cells.items()

    def pop(self, key: str) -> Cell:
        cell = self[key]
        delattr(self, key)
        return cell

    def clear(self) -> None:
        for name in list(self):
            del self[name]
