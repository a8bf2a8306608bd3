"""Keeping the ranks' copies of a Parameter equal while they are trained.

In `data_parallel` a script can make them differ, so they are compared, and a difference ends the job. In the automatic
modes only rounding can, as on different kinds of CPU, so they are overwritten with one rank's copy.
The host never waits for a device to compare them: there they are copied unseen, or compared only at exit.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from ..capture.state import Variable, peek
from ..distributed import shutdown
from ..distributed.transfers import transfer
from ..distributed.world import join
from ..ir.types import region_index
from . import consistency, fingerprints
from .compiled_step import CompiledStep
from .shards import Shard, describe, state_shard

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
    """Check the step's Parameters if that is due. All ranks have just run it."""
    is_spmd, is_host = step.plan.devices > 1, step.backend.is_host
    if is_spmd and step.graph.updates == step.graph.state:
        return
    schedule.steps += 1
    if schedule.steps < (schedule.due if is_host else max(schedule.due, INTERVAL)) and not (
        is_spmd and schedule.rounds_differently
    ):
        return
    schedule.due = schedule.steps + min(schedule.steps, INTERVAL)
    if not is_spmd:
        if is_host:
            _compare(_replicas(step))
        return
    shards = _updated_copies(step)
    if is_host and not schedule.rounds_differently:
        schedule.rounds_differently = _differ(shards)
    if schedule.rounds_differently or not is_host:
        for shard in shards:
            _copy_from_first_holder(shard)


def _updated_copies(step: CompiledStep) -> list[Shard]:
    """The shards that the step updates, of the Parameters of which several ranks hold the same part."""
    found: list[Shard] = []
    for variable, old, new in zip(step.captured.variables, step.graph.state, step.graph.updates, strict=True):
        if new is not old and (shard := state_shard(variable)):
            held = [region for region in shard.placement.regions if all(region)]
            found += [shard] * (len(set(held)) < len(held))
    return found


def _differ(shards: Sequence[Shard]) -> bool:
    reports = join().all_gather_object(_COMPARING, [fingerprints.checksum(shard.array) for shard in shards])
    return any(
        len(set(zip(shard.placement.regions, hashes, strict=True))) > len(set(shard.placement.regions))
        for shard, hashes in zip(shards, zip(*reports, strict=True), strict=True)
    )


def _replicas(step: CompiledStep) -> list[Variable]:
    marked = (variable for variable in step.captured.variables if getattr(variable, "_is_replica", False))
    return sorted(marked, key=describe)


def _compare(variables: Sequence[Variable | None]) -> None:
    """End the job if a Parameter differs. One that the script has since written or dropped is left out."""
    mine = [
        fingerprints.of_value(peek(each)) if each is not None and _is_as_trained(each) else None
        for each in variables
    ]
    reports = join().all_gather_object(_COMPARING, mine)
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
