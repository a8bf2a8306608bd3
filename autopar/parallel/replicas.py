"""The calls with which MindSpore's scripts make the copies of a Parameter equal after loading. None is needed."""

from typing import Any

from ..nn.cell import Cell

__all__ = ["parameter_broadcast", "sync_pipeline_shared_parameters"]


def sync_pipeline_shared_parameters(net: Cell) -> None:
    """Changes nothing: a Parameter lives in one stage, and the others get its value in every step."""


def parameter_broadcast(net: Cell, layout: Any, cur_rank: int = 0, initial_rank: int = 0) -> None:
    """Changes nothing: every rank reads its own shard of each Parameter from a checkpoint."""
