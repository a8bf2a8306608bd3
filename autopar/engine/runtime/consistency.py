"""Cross-rank consistency checks before a program first runs: graph, plan, inputs and Parameters."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..capture.state import Variable, peek, write
from ..distributed.transfers import as_bytes, in_chunks
from ..distributed.watchdog.hang_detection import by_rank
from ..distributed.world import ReportedElsewhere, at_user_line, fingerprint_of, join, require_launch
from ..ir.graph import Graph, Node, Value, constant
from ..options import Options
from . import fingerprints
from .eager_collectives import described, is_worldwide
from .shards import describe

_DIFFERENT_VALUES = """{name} is not the same on all ranks, {where}:
{ranks}
The ranks train one model, so every rank must make the same values.
{remedy}"""

_SEED = "Call autopar.set_seed with one seed on every rank, which seeds numpy.random too"


def new_fingerprint() -> int:
    """A fresh fingerprint that all ranks share, having just passed a barrier together."""
    return join().barriers


def require_same_collectives(activity: str, nodes: Sequence[Node]) -> int:
    """Check that ranks with a graph each have the same collectives, and return the fingerprint for their steps.

    It is 0 if no collective spans all ranks: the members of a subgroup have a barrier before each of theirs.
    """
    world = join()
    collectives = [
        described(node.primitive, node.input_types) for node in nodes if is_worldwide(node.primitive)
    ]
    if not collectives:
        return 0
    for column in itertools.zip_longest(*world.all_gather_object(activity, collectives), fillvalue="no more"):
        if not all_equal(column):
            ranks = by_rank(world.all_gather_object(activity, f"has {column[world.rank]} {at_user_line()}"))
            world.stop(f"the ranks' graphs have different collectives. Where they first differ:\n{ranks}")
    return fingerprint_of(activity, collectives)


def all_have(activity: str, fingerprint: int | None) -> bool:
    return all_equal(join().all_gather_object(activity, fingerprint)) and fingerprint is not None


def require_same_graph(activity: str, graph: Graph) -> None:
    world = join()
    mine = fingerprints.of_nodes(graph)
    if all_have(activity, fingerprint_of(mine)):
        return
    columns = itertools.zip_longest(*world.all_gather_object(activity, mine))
    first, hashes = next((index, column) for index, column in enumerate(columns) if not all_equal(column))
    node = graph.nodes[first] if first < len(graph.nodes) else None
    there = f"{node.primitive.name} in {node.attribution}" if node else "its end"
    versions = _numbered(hashes)
    descriptions = world.all_gather_object(activity, f"has {there} (version {versions[world.rank]})")
    world.stop(
        f"the ranks built different graphs {at_user_line()}. Where they first differ:\n{by_rank(descriptions)}\n"
        f"In the automatic modes nothing in a graph may depend on the rank. If a constant is random: {_SEED}."
    )


def from_first_rank(activity: str, make: Callable[[], Any]) -> Any:
    """Run `make` on rank 0 and broadcast its result as JSON. If it raises there, this raises everywhere."""
    world = join()
    try:
        made = make() if world.rank == 0 else None
    except Exception as error:
        world.all_gather_object(activity, {"error": f"{type(error).__name__}: {error}"})
        raise
    report = world.all_gather_object(activity, {"made": made})[0]
    if "error" in report:
        raise ReportedElsewhere(f"rank 0, which plans for all ranks, failed with {report['error']}")
    return report["made"]


def require_same_inputs(activity: str, inputs: Sequence[Value], chosen: Sequence[bool]) -> None:
    remedy = f"{_SEED}. If each rank should pass its own rows, set full_batch=False."
    for index, hashes in _differences(activity, inputs, chosen):
        refuse(f"input {index}", hashes, remedy)


def unify_state(
    activity: str, variables: Sequence[Variable], changed: Sequence[bool], broadcast: bool
) -> None:
    """Make sure that the changed variables are equal on all ranks: broadcast rank 0's, or abort on a difference."""
    world = join()
    for index, hashes in _differences(activity, list(map(peek, variables)), changed):
        if not broadcast:
            refuse(describe(variables[index]), hashes, f"{_SEED}, or set parameter_broadcast=True.")
        value = peek(variables[index])
        array = np.array(value.read(), order="C") if world.rank == 0 else np.empty(value.shape, value.dtype)
        world.all_gather_object(f"began to broadcast {describe(variables[index])}, a {value.type},")
        for chunk in in_chunks(as_bytes(array)):
            world.wait(world.ranks, world.everyone.Bcast, chunk)
        write(variables[index], constant(array))


def broadcast_once(variables: Iterable[Variable], options: Options) -> None:
    """Broadcast rank 0's value of each Parameter that hasn't been yet, for ranks that have a graph each."""
    new = [variable for variable in variables if getattr(variable, "_awaits_broadcast", False)]
    if new and options.ranks > 1:
        require_launch(options.ranks, options.rank)
        unify_state("began to broadcast its Parameters", new, [True] * len(new), broadcast=True)
        for variable in new:
            vars(variable)["_awaits_broadcast"] = False


def _differences(
    activity: str, values: Sequence[Value], chosen: Sequence[bool]
) -> list[tuple[int, Sequence[int | None]]]:
    mine = [
        fingerprints.of_value(value) if take else None for value, take in zip(values, chosen, strict=True)
    ]
    columns = zip(*join().all_gather_object(activity, mine, which=len(mine)), strict=True)
    return [(index, hashes) for index, hashes in enumerate(columns) if not all_equal(hashes)]


def refuse(name: str, hashes: Sequence[int | None], remedy: str, when: str = "") -> None:
    ranks = by_rank(
        "left it as it was" if fingerprint is None else f"made version {number}"
        for fingerprint, number in zip(hashes, _numbered(hashes), strict=True)
    )
    join().stop(_DIFFERENT_VALUES.format(name=name, where=when or at_user_line(), ranks=ranks, remedy=remedy))


def _numbered(hashes: Sequence[Any]) -> list[int]:
    numbers = {fingerprint: number for number, fingerprint in enumerate(dict.fromkeys(hashes), 1)}
    return [numbers[fingerprint] for fingerprint in hashes]


def all_equal(items: Sequence[Any]) -> bool:
    return all(item == items[0] for item in items)
