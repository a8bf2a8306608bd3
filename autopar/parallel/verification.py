"""Checking a plan by running it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..common.api import prepare
from ..engine.runtime import verification

__all__ = ["Verification", "verify"]


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It prints as a sentence, and is true if the two steps agree."""

    agrees: bool
    """Whether every tensor differs by no more than rounding explains."""
    largest_difference: float
    """As a share of the largest element of `tensor`."""
    tensor: str
    """The result or Parameter that has it."""
    differences: dict[str, float]
    """The same for each result, and for each Parameter's new value."""
    first_op: str | None = None
    """If they don't agree, the op at which they part, with its Cell and your line."""
    allowed_difference: float = 0.0
    """The most that rounding explains in `tensor`."""

    def __bool__(self) -> bool:
        return self.agrees

    def __str__(self) -> str:
        largest = (
            f"{self.tensor} differs by {self.largest_difference:.1e} of its largest element, "
            f"where rounding explains up to {self.allowed_difference:.1e}"
        )
        if self.agrees:
            return f"The sharded and the unsharded step agree to rounding. At worst, {largest}."
        where = f"They part at {self.first_op}" if self.first_op else "It can't be traced to one op"
        return f"The sharded and the unsharded step disagree: {largest}. {where}."


def verify(net: Callable[..., Any], *inputs: Any) -> Verification:
    """Run one step of `net` as planned and once more unsharded, and compare its results and Parameters.

    Call it on every rank, with the inputs that you would give `net`. No Parameter changes. Each rank computes
    the unsharded step in NumPy, so the whole model must fit in its memory several times.
    """
    call, tensors = prepare(net, inputs)
    step = call.step
    if step.collectives:
        raise ValueError(
            "verify needs a network that is written for one device, but this one communicates by itself, at "
            f"{step.collectives[0].attribution}. Use parallel_mode='auto_parallel' or 'semi_auto_parallel'."
        )
    results, first_divergence = verification.verify(step, call.blocks(tensors))
    names = [f"result {index}" for index in range(len(step.outputs))] + [x.name for x in step.graph.state]
    agrees = all(each.is_rounding for each in results)
    suspects = [(each, name) for name, each in zip(names, results, strict=True) if each.is_rounding == agrees]
    differences = {name: each.found for name, each in zip(names, results, strict=True)}
    (largest, allowed), name = max(suspects, default=((0.0, 0.0), "nothing"))
    return Verification(
        agrees, largest, name, differences, first_divergence and str(first_divergence[0].attribution), allowed
    )
