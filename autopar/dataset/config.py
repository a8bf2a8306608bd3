"""The seed of shuffling."""

from ..common import seed as global_seed
from ..ops._settings import at_least

__all__ = ["get_seed", "set_seed"]

_seed: int | None = None


def set_seed(seed: int) -> None:
    """Give datasets a seed of their own. It must be the same on every rank."""
    global _seed
    _seed = at_least("seed", seed, 0)


def get_seed() -> int:
    """Their own seed, or else that of `autopar.set_seed`."""
    return global_seed.get_seed() or 0 if _seed is None else _seed
