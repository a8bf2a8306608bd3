"""Cells that hold a list of others."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from ..cell import Cell

__all__ = ["CellList", "SequentialCell"]


class CellList(Cell):
    def __init__(self, cells: Iterable[Cell] = (), auto_prefix: bool = True) -> None:
        super().__init__(auto_prefix)
        self.extend(cells)

    def append(self, cell: Cell) -> Self:
        self._put(str(len(self)), cell)
        return self

    def extend(self, cells: Iterable[Cell]) -> Self:
        for cell in cells:
            self.append(cell)
        return self

    def insert(self, index: int, cell: Cell) -> None:
        cells = list(self)
        cells.insert(index, cell)
        self._refill(cells)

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
        self._put(list(self._cells)[index], cell)

    def __delitem__(self, index: int | slice) -> None:
        cells = list(self)
        del cells[index]
        self._refill(cells)

    def __iadd__(self, cells: Iterable[Cell]) -> Self:
        return self.extend(cells)

    def _put(self, name: str, cell: Cell) -> None:
        if not isinstance(cell, Cell):
            raise TypeError(f"a {type(self).__name__} holds Cells, but got {type(cell).__name__}")
        setattr(self, name, cell)
        if self._auto_prefix and self._attribute:  # it is already some Cell's attribute
            cell.update_parameters_name(f"{self._attribute}.{name}.")

    def _refill(self, cells: list[Cell]) -> None:
        for name in list(self._cells):
            delattr(self, name)
        self.extend(cells)


class SequentialCell(CellList):
    """Applies its Cells in turn. Give them as arguments, as a list, or as a dict by name."""

    def __init__(self, *cells: Any) -> None:
        given = cells[0] if len(cells) == 1 and not isinstance(cells[0], Cell) else cells
        super().__init__(() if isinstance(given, Mapping) else given)
        for name, cell in given.items() if isinstance(given, Mapping) else ():
            self._put(name, cell)

    def construct(self, x: Any) -> Any:
        for cell in self:
            x = cell(x)
        return x
