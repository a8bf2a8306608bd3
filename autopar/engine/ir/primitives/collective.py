"""Communication between ranks."""

from dataclasses import dataclass

from ..primitive import Opaque


@dataclass(frozen=True)
class Collective(Opaque):
    """A primitive that the ranks of a group carry out together, and all in the same order."""

    foldable = False
