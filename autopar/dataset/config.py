"""The seed of shuffling."""

from ..common import seed as global_seed
from ..common._settings import count

__all__ = ["get_seed", "set_seed"]

_seed: int | None = None


def set_seed(seed: int) -> None:
    """Give datasets a seed of their own. It must be the same on every rank."""
    global _seed
    _seed = count("seed", seed, at_least=0)


def get_seed() -> int:
    """Their own seed, or else that of `autopar.set_seed`."""
    return global_seed.get_seed() or 0 if _seed is None else _seed
