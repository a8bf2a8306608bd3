"""Keeping the ranks' copies of a Parameter equal while they are trained.

In `data_parallel` a script can make them differ, so they are compared, and a difference ends the job. In the automatic
modes only rounding can, as on different kinds of CPU, so they are overwritten with one rank's copy.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeGuard

from ..capture.state import Variable, peek
from ..distributed import shutdown
from ..distributed.transfers import transfer
from ..distributed.world import join
from ..ir.types import region_index
from . import consistency, fingerprints
from .compiled_step import CompiledStep
from .shards import Shard, StateShard, describe, state_shard

INTERVAL = 256
"""The most steps from one check to the next. A check costs less than a step."""

_COMPARING = "began to compare its Parameters with the other ranks'"
_DRIFTED = (
    "All had the same gradients, so something else in the update depends on the rank, such as a learning rate, "
    "a random number or the kind of CPU. Make it the same on all, or use parallel_mode='auto_parallel'."
)


@dataclass
class Schedule:
    """When the next check is due. The intervals double, so that a difference from the start is soon found."""

    steps: int = 0
    due: int = 1
    rounds_differently: bool = False
    """Whether copies have been seen to drift apart. They are then made equal after every step."""


schedule = Schedule()
_watched: list[weakref.ref[Variable]] = []
"""The Parameters that have been trained. A check covers them all, whichever step it follows."""

_batch_weight = 1.0


def batch_weight() -> float:
    """This rank's rows of the batch that a dataset has just given, over the average rank's."""
    return _batch_weight


@contextmanager
def weighing(weight: float) -> Iterator[None]:
    global _batch_weight
    _batch_weight = weight
    try:
        yield
    finally:
        _batch_weight = 1.0


def mark(variable: Variable) -> None:
    """Declare that the ranks, which each have a graph of their own, all hold this one Parameter."""
    vars(variable)["_is_replica"] = True


def require_equal(activity: str, step: CompiledStep, broadcast: bool) -> None:
    """Compare the step's replicas, if on any rank it is new or one of them has been written."""
    variables = _replicas(step)
    reports = join().all_gather_object(activity, (len(variables), step.is_bound()))
    if all(count for count, _ in reports) and not all(is_bound for _, is_bound in reports):
        consistency.unify_state(activity, variables, [True] * len(variables), broadcast)
        _watch(variables)
        shutdown.at_exit_barrier(compare)


def watch_updates(step: CompiledStep) -> None:
    """Include in the checks what a step of the automatic modes updates."""
    _watch(_updated(step))


def keep_equal(step: CompiledStep) -> None:
    """Check the copies if that is due. All ranks have just run the step."""
    is_spmd = step.plan.devices > 1
    if is_spmd and step.graph.updates == step.graph.state:
        return
    schedule.steps += 1
    if schedule.steps >= schedule.due:
        schedule.due = schedule.steps + min(schedule.steps, INTERVAL)
        compare()
    if is_spmd and schedule.rounds_differently:
        for shard in filter(_has_copies, map(state_shard, _updated(step))):
            _copy_from_first_holder(shard)


def compare() -> None:
    """Compare every watched Parameter. One that the script has since written or dropped is left out."""
    variables = [reference() for reference in _watched]
    shards = [None if variable is None else _as_trained(variable) for variable in variables]
    mine = [fingerprints.checksum(shard.to_host()) if _has_copies(shard) else None for shard in shards]
    for shard, *hashes in zip(shards, *join().all_gather_object(_COMPARING, mine), strict=False):
        if shard is None or None in hashes:
            continue
        regions = shard.placement.regions
        if len(regions) > 1:
            schedule.rounds_differently |= len(set(zip(regions, hashes, strict=True))) > len(set(regions))
        elif not consistency.all_equal(hashes):
            consistency.refuse(shard.name, hashes, _DRIFTED, "after training")
    # Ranks may collect garbage at different times, and must keep lists of one order.
    gone = join().all_gather_object(_COMPARING, [variable is None for variable in variables])
    _watched[:] = [each for each, *flags in zip(_watched, *gone, strict=False) if not all(flags)]


def _watch(variables: Iterable[Variable]) -> None:
    known = {id(reference()) for reference in _watched}
    _watched.extend(weakref.ref(variable) for variable in variables if id(variable) not in known)


def _updated(step: CompiledStep) -> list[Variable]:
    ends = zip(step.captured.variables, step.graph.state, step.graph.updates, strict=True)
    return [variable for variable, old, new in ends if new is not old]


def _replicas(step: CompiledStep) -> list[Variable]:
    marked = (variable for variable in step.captured.variables if getattr(variable, "_is_replica", False))
    return sorted(marked, key=describe)


def _as_trained(variable: Variable) -> StateShard | None:
    shard = state_shard(variable)
    is_watched = shard and (len(shard.placement.regions) > 1 or getattr(variable, "_is_replica", False))
    return shard if is_watched and peek(variable).data is shard else None


def _has_copies(shard: StateShard | None) -> TypeGuard[StateShard]:
    """Whether several ranks hold one part of the Parameter. In `data_parallel`, each has a mesh of its own."""
    if shard is None:
        return False
    held = [region for region in shard.placement.regions if all(region)]
    return len(shard.placement.regions) == 1 or len(set(held)) < len(held)


def _copy_from_first_holder(shard: Shard) -> None:
    placement, array = shard.placement, shard.array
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
