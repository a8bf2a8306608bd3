"""Host callbacks: calls out of the graph into Python."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ..primitive import Opaque
from ..types import TensorType


@dataclass(frozen=True)
class Callback(Opaque):
    """Calls a Python function on its replicated operands, in program order. It has no results."""

    function: Callable[..., None] = field(repr=False)

    foldable = False

    @property
    def has_effects(self) -> bool:
        return True

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return ()

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        # Copies, since the operands may lie in an arena that the next node overwrites.
        self.function(*(operand.copy() for operand in operands))
        return ()
