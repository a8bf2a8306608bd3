"""What the engine is told of the context, which it never reads itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    devices: int = 1
    """How many ranks share the graph. 1 in the modes where each rank has a graph of its own."""
    rank: int = 0
    full_batch: bool = True
    """Whether every rank is given the whole of each input, and not just its own rows."""
    cluster: str | None = None
    strategy: str = "auto"
