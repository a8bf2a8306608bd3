"""Utilities for building networks."""

from contextlib import AbstractContextManager, nullcontext

__all__ = ["no_init_parameters"]


def no_init_parameters() -> AbstractContextManager[None]:
    """A `with` block that changes nothing: an initializer's values are always drawn late, each shard by its rank."""
    return nullcontext()
