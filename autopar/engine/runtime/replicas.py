"""Keeping the ranks' copies of a Parameter equal while they are trained.

In `data_parallel` a script can make them differ, so they are compared, and a difference ends the job. In the automatic
modes only rounding can, as on different kinds of CPU, so they are overwritten with one rank's copy.
"""

import weakref
from collections.abc import Sequence

from ..capture.state import Variable, peek
from ..distributed import shutdown
from ..distributed.transfers import transfer
from ..distributed.world import join
from ..ir.types import region_index
from . import consistency, fingerprints
from .compiled_step import CompiledStep
from .shards import Shard, describe, state_shard

INTERVAL = 256
"""The number of barriers from one check to the next. A check costs about as much as a step."""

_DRIFTED = (
    "All had the same gradients, so something else in the update depends on the rank, such as a learning rate, "
    "a random number or the kind of CPU. Make it the same on all, or use parallel_mode='auto_parallel'."
)

_next_check = INTERVAL
_watched: list[weakref.ref[Variable]] = []
"""The replicas that have been trained, for a last comparison when the job ends."""


def mark(variable: Variable) -> None:
    """Declare that the ranks, which each have a graph of their own, all hold this one Parameter."""
    vars(variable)["_is_replica"] = True


def require_equal(activity: str, step: CompiledStep, broadcast: bool) -> None:
    """Compare the step's replicas, if on any rank it is new or one of them has been written."""
    variables = _replicas(step)
    reports = join().all_gather_object(activity, (len(variables), step.is_bound()))
    if all(count for count, _ in reports) and not all(is_bound for _, is_bound in reports):
        consistency.unify_state(activity, variables, [True] * len(variables), broadcast)
        known = {id(reference()) for reference in _watched}
        _watched.extend(weakref.ref(variable) for variable in variables if id(variable) not in known)
        shutdown.at_exit_barrier(compare_at_exit)


def keep_equal(step: CompiledStep) -> None:
    """Check the step's Parameters if that is due. All ranks have just agreed to run it."""
    global _next_check
    if join().barriers < _next_check or (step.plan.devices > 1 and step.graph.updates == step.graph.state):
        return
    _next_check = join().barriers + INTERVAL
    if step.plan.devices > 1:
        for variable, old, new in zip(
            step.captured.variables, step.graph.state, step.graph.updates, strict=True
        ):
            if new is not old and (shard := state_shard(variable)):
                _copy_from_first_holder(shard)
    elif step.backend.is_host:  # A GPU's are compared only at exit, since the host would have to wait for it.
        _compare(_replicas(step))


def _replicas(step: CompiledStep) -> list[Variable]:
    marked = (variable for variable in step.captured.variables if getattr(variable, "_is_replica", False))
    return sorted(marked, key=describe)


def _compare(variables: Sequence[Variable | None]) -> None:
    """End the job if a Parameter differs. One that the script has since written or dropped is left out."""
    mine = [
        fingerprints.of_value(peek(each)) if each is not None and _is_as_trained(each) else None
        for each in variables
    ]
    reports = join().all_gather_object("began to compare its Parameters with the other ranks'", mine)
    for index, hashes in enumerate(zip(*reports, strict=False)):
        if None not in hashes and not consistency.all_equal(hashes):
            variable = variables[index]
            assert variable is not None
            consistency.refuse(describe(variable), hashes, _DRIFTED, "after training")


def _is_as_trained(variable: Variable) -> bool:
    return peek(variable).data is state_shard(variable)


def compare_at_exit() -> None:
    _compare([reference() for reference in _watched])


def _copy_from_first_holder(shard: Shard) -> None:
    placement, array = shard.placement, shard.array
    held = [region for region in placement.regions if all(region)]
    if len(set(held)) == len(held):
        return
    if not shard.backend.is_host:
        whole = shard.backend.gather(array, placement.type, placement.regions)
        array[...] = whole[region_index(placement.mine)]
        return
    # With a leading axis of one element, even a scalar has an empty region.
    wanted = tuple((range(1), *region) for region in placement.regions)
    firsts = tuple(
        region if wanted.index(region) == rank else (range(0), *region[1:])
        for rank, region in enumerate(wanted)
    )
    array[...] = transfer(array[None], firsts, wanted)[0]
