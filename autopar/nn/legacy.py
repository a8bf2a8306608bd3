"""Cells that only old scripts use."""

from typing import Any

from .cell import Cell

__all__ = ["VirtualDatasetCellTriple"]


class _VirtualDatasetCell(Cell):
    """The network itself. How ranks hand in their inputs is up to `full_batch`."""

    def __init__(self, backbone: Cell) -> None:
        super().__init__(auto_prefix=False)
        self._backbone = backbone

    def construct(self, *inputs: Any) -> Any:
        return self._backbone(*inputs)


class VirtualDatasetCellTriple(_VirtualDatasetCell):
    pass
