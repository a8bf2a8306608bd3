"""What ranks settle before a program first runs: its inputs' shapes, its graph, its plan, its Parameters."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..capture.state import Variable, peek, write
from ..distributed.transfers import Regions, as_bytes, in_pieces
from ..distributed.watchdog.hang_detection import by_rank
from ..distributed.world import ReportedElsewhere, at_user_line, fingerprint_of, join, require_launch
from ..ir.graph import Graph, Node, Value, constant
from ..options import Options
from . import fingerprints
from .call import is_rows
from .eager_collectives import described, is_worldwide
from .input_sharding import sliced_sharding, slices_of, whole_type
from .placements import Placement
from .shards import describe, split_shard

_DIFFERENT_VALUES = """{name} is not the same on all ranks, {where}:
{ranks}
In the automatic modes a script means what it would on one device, so every rank must make the same values.
{remedy}"""

_SEED = "Call autopar.set_seed with one seed on every rank, which seeds numpy.random too"


def global_inputs(
    activity: str, inputs: Sequence[Value], options: Options
) -> tuple[list[Value], list[Regions | None]]:
    """Each input as a whole, and the block of it that each rank has, unless all have all of it."""
    world = join()
    shards, slices = list(map(split_shard, inputs)), slices_of(inputs, options)
    are_rows = [is_rows(value, options) and not cut for value, cut in zip(inputs, slices, strict=True)]
    alike = [
        (str(value.dtype), value.shape[rows:], rows, shard and str(shard.placement.sharding))
        for value, rows, shard in zip(inputs, are_rows, shards, strict=True)
    ]
    reports = world.all_gather_object(activity, (alike, [value.shape for value in inputs]))
    if not _all_equal([common for common, _ in reports]):
        passed = f"passed ({', '.join(str(value.type) for value in inputs)}) {at_user_line()}"
        world.stop(
            f"the ranks' inputs don't fit together:\n{by_rank(world.all_gather_object(activity, passed))}\n"
            "They must have the same shapes and dtypes, and a result of a compiled call must be one on every "
            "rank. With full_batch=False, the numbers of rows may differ."
        )
    whole, arrivals = list(inputs), [shard.placement.regions if shard else None for shard in shards]
    for index in itertools.compress(range(len(inputs)), are_rows):
        edges = [0, *itertools.accumulate(shapes[index][0] for _, shapes in reports)]
        own = inputs[index].type
        whole[index] = Value(own.resized(0, edges[-1]))
        arrivals[index] = tuple((range(*pair), *own.region[1:]) for pair in itertools.pairwise(edges))
    for index, cut in enumerate(slices):
        if cut:
            whole[index] = Value(type := whole_type(inputs[index].type, cut))
            arrivals[index] = Placement(type, sliced_sharding(type, cut, world.size), world.rank).regions
    return whole, arrivals


def new_token() -> int:
    """A token that the ranks share, having just agreed, and that they never had before."""
    return join().barriers


def require_same_collectives(activity: str, nodes: Sequence[Node]) -> int:
    """For ranks that have a graph each. Gives a token for them to agree on before each step.

    That is 0 if no collective takes in all ranks: the members of a smaller group meet at each of its own.
    """
    world = join()
    collectives = [
        described(node.primitive, node.input_types) for node in nodes if is_worldwide(node.primitive)
    ]
    if not collectives:
        return 0
    for column in itertools.zip_longest(*world.all_gather_object(activity, collectives), fillvalue="no more"):
        if not _all_equal(column):
            ranks = by_rank(world.all_gather_object(activity, f"has {column[world.rank]} {at_user_line()}"))
            world.stop(f"the ranks' graphs have different collectives. Where they first differ:\n{ranks}")
    return fingerprint_of(activity, collectives)


def all_have(activity: str, token: int | None) -> bool:
    return _all_equal(join().all_gather_object(activity, token)) and token is not None


def require_same_graph(activity: str, graph: Graph) -> None:
    world = join()
    mine = fingerprints.of_nodes(graph)
    if all_have(activity, fingerprint_of(mine)):
        return
    columns = itertools.zip_longest(*world.all_gather_object(activity, mine))
    first, tokens = next((index, column) for index, column in enumerate(columns) if not _all_equal(column))
    node = graph.nodes[first] if first < len(graph.nodes) else None
    there = f"{node.primitive.name} in {node.attribution}" if node else "its end"
    versions = _numbered(tokens)
    places = world.all_gather_object(activity, f"has {there} (version {versions[world.rank]})")
    world.stop(
        f"the ranks built different graphs {at_user_line()}. Where they first differ:\n{by_rank(places)}\n"
        f"In the automatic modes nothing in a graph may depend on the rank. If a constant is random: {_SEED}."
    )


def from_first_rank(activity: str, make: Callable[[], Any]) -> Any:
    """What `make` gives on rank 0, by way of JSON. If it raises there, this raises everywhere."""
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
    for index, tokens in _differences(activity, inputs, chosen):
        _refuse(f"input {index}", tokens, remedy)


def unify_state(
    activity: str, variables: Sequence[Variable], changed: Sequence[bool], broadcast: bool
) -> None:
    """See that the changed variables are alike on all ranks: by taking rank 0's, or by ending the job."""
    world = join()
    for index, tokens in _differences(activity, list(map(peek, variables)), changed):
        if not broadcast:
            _refuse(describe(variables[index]), tokens, f"{_SEED}, or set parameter_broadcast=True.")
        value = peek(variables[index])
        array = np.array(value.read(), order="C") if world.rank == 0 else np.empty(value.shape, value.dtype)
        world.all_gather_object(f"began to broadcast {describe(variables[index])}, a {value.type},")
        for piece in in_pieces(as_bytes(array)):
            world.wait(world.ranks, world.everyone.Bcast, piece)
        write(variables[index], constant(array))


def broadcast_once(variables: Iterable[Variable], options: Options) -> None:
    """For ranks that have a graph each: give them rank 0's value of each Parameter that they haven't yet."""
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
    return [(index, tokens) for index, tokens in enumerate(columns) if not _all_equal(tokens)]


def _refuse(name: str, tokens: Sequence[int | None], remedy: str) -> None:
    ranks = by_rank(
        "left it as it was" if token is None else f"made version {number}"
        for token, number in zip(tokens, _numbered(tokens), strict=True)
    )
    join().stop(_DIFFERENT_VALUES.format(name=name, where=at_user_line(), ranks=ranks, remedy=remedy))


def _numbered(tokens: Sequence[Any]) -> list[int]:
    numbers = {token: number for number, token in enumerate(dict.fromkeys(tokens), 1)}
    return [numbers[token] for token in tokens]


def _all_equal(items: Sequence[Any]) -> bool:
    return all(item == items[0] for item in items)
