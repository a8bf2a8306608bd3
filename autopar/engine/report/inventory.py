"""A plan's tensors and collectives under the user's names, with those of repeated layers taken together."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..ir.attribution import Attribution
from ..ir.graph import Graph, Value
from ..ir.origin import Origin
from ..ir.tags import NodeTags
from ..ir.types import UINT64, TensorType
from ..ir.uses import Pass, uses
from ..planner.cost.cost_model import CostModel
from ..planner.cost.exchanges import exchange_seconds
from ..sharding.pairs import paired_axes
from ..sharding.plan import ShardingPlan
from ..sharding.sharding import Sharding
from ..sharding.spmd_graph import Reshard
from .layer_names import Pattern, patterns


class Placed(NamedTuple):
    name: str
    type: TensorType
    sharding: Sharding
    stage: int = 0

    @property
    def held_bytes(self) -> int:
        return self.sharding.most_bytes(self.type)

    @property
    def sharding_text(self) -> str:
        """The sharding as text, with the mesh axes if two of them are of one size."""
        sizes, used = self.sharding.mesh.shape, [axis for dim in self.sharding.dims for axis in dim.axes]
        is_ambiguous = used and len(set(sizes)) < len(sizes)
        return f"{self.sharding} ({axes_text(used)})" if is_ambiguous else str(self.sharding)


class State(NamedTuple):
    parameters: list[Placed]
    """The parameters, in the order in which the model first reads them."""
    optimizer: list[Placed]
    """The state that only the update reads."""


class Tensors(NamedTuple):
    """Tensors of one type and sharding, whose names differ in a layer's number or an optimizer's prefix."""

    pattern: Pattern
    layers: list[int | None]
    prefixes: list[str]
    members: list[Placed]

    @property
    def name(self) -> str:
        prefix = "{" + ",".join(self.prefixes) + "}" if len(self.prefixes) > 1 else self.prefixes[0]
        return (prefix and f"{prefix}.") + self.pattern.of(self.layers)

    @property
    def held_bytes(self) -> int:
        return most_held(self.members)


class Collectives(NamedTuple):
    """The collectives that one line of the model needs, in any layer. The bytes and the seconds are their totals."""

    kind: str
    axes: tuple[int, ...]
    name: str
    """The tensor's name, if it is a Parameter or an input."""
    type: str
    place: str
    calls: int
    bytes_sent: int
    seconds: float


def most_held(tensors: Iterable[Placed]) -> int:
    """The bytes of the tensors on a device of the stage that has the most."""
    held = Counter[int]()
    for tensor in tensors:
        held[tensor.stage] += tensor.held_bytes
    return max(held.values(), default=0)


def placed_state(graph: Graph, shardings: Sequence[Sharding]) -> State:
    consumers = uses(graph)
    times = {node: time for time, node in enumerate(graph.nodes)}

    def first_read(value: Value) -> int:
        return next((times[use.node] for use in consumers[value] if use.node), len(times))

    state = State([], [])
    pairs = zip(graph.state, shardings, strict=True)
    for value, sharding in sorted(pairs, key=lambda pair: first_read(pair[0])):
        if value.name and value.type != TensorType((), UINT64):  # a key of random numbers is no Parameter
            read = {use.in_pass for use in consumers[value] if use.node}
            group = state.optimizer if read == {Pass.UPDATE} else state.parameters
            group.append(Placed(value.name, value.type, sharding))
    return state


def folded_tensors(tensors: Sequence[Placed], parameters: Sequence[Placed]) -> list[Tensors]:
    """The tensors grouped over layers, in the parameters' order. An optimizer names its state `prefix.parameter`."""
    known = {parameter.name: place for place, parameter in enumerate(parameters)}
    parts = []
    for tensor in tensors:
        prefix, _, rest = tensor.name.partition(".")
        parts.append((prefix, rest) if rest in known and tensor.name not in known else ("", tensor.name))
    found = patterns(name for _, name in parts)
    by_prefix: dict[tuple[Pattern, TensorType, Sharding, str], Tensors] = {}
    pairs = zip(tensors, parts, strict=True)
    for tensor, (prefix, name) in sorted(pairs, key=lambda pair: known.get(pair[1][1], len(known))):
        pattern, layer = found[name]
        group = by_prefix.setdefault(
            (pattern, tensor.type, tensor.sharding, prefix), Tensors(pattern, [], [prefix], [])
        )
        group.layers.append(layer)
        group.members.append(tensor)
    groups: dict[object, Tensors] = {}
    for (*key, prefix), group in by_prefix.items():
        first = groups.setdefault((*key, bool(prefix), frozenset(group.layers)), group)
        if first is not group:
            first.prefixes.append(prefix)
            first.members.extend(group.members)
    order = {pattern: place for place, pattern in enumerate(dict.fromkeys(key[0] for key in by_prefix))}
    return sorted(groups.values(), key=lambda group: order[group.pattern])


def folded_collectives(
    plan: ShardingPlan, reshards: Sequence[Reshard], seconds: Callable[[Reshard], float]
) -> list[Collectives]:
    """The collectives of reshards, grouped over layers."""
    graph = plan.graph
    updated: dict[Value, str] = {new: old.name for old, new in zip(graph.state, graph.updates, strict=True)}
    names = [reshard.source.value.name or updated.get(reshard.source.value, "") for reshard in reshards]
    places = [place_of(reshard.attribution) for reshard in reshards]
    name_patterns, place_patterns = patterns(names), patterns(places)
    groups: dict[object, list[tuple[Reshard, str, str]]] = defaultdict(list)
    for reshard, name, place in zip(reshards, names, places, strict=True):
        what = reshard.step.kind, reshard.step.axes, reshard.source.value.type
        groups[what, name_patterns[name][0], place_patterns[place][0]].append((reshard, name, place))
    found = []
    for members in groups.values():
        first, name, place = members[0]
        name = name_patterns[name][0].of(name_patterns[each][1] for _, each, _ in members)
        place = place_patterns[place][0].of(place_patterns[each][1] for _, _, each in members)
        found.append(
            Collectives(
                first.step.kind.value,
                first.step.axes,
                name,
                str(first.source.value.type),
                place,
                sum(reshard.tags.trip_count for reshard, _, _ in members),
                sum(bytes_sent(reshard) for reshard, _, _ in members),
                sum(seconds(reshard) for reshard, _, _ in members),
            )
        )
    return found


def folded_transfers(plan: ShardingPlan, model: CostModel) -> list[Collectives]:
    """The collectives inside nodes, such as a ring's, grouped over layers."""
    found = []
    for node, strategy in zip(plan.graph.nodes, plan.strategies, strict=True):
        if axes := paired_axes(node, strategy):
            what = axes, "", str(node.inputs[0].type), place_of(node.attribution)
            kernel_seconds, trips = model.kernels.seconds(node, strategy), node.tags.trip_count
            for each, seconds in exchange_seconds(node, strategy, kernel_seconds, plan.cluster).waits:
                calls = trips * each.calls
                found.append(Collectives(each.kind, *what, calls, calls * each.nbytes, trips * seconds))
    places = patterns(each.place for each in found)
    groups: dict[object, list[Collectives]] = defaultdict(list)
    for row in found:
        groups[row.kind, row.axes, row.type, places[row.place][0]].append(row)
    return [
        members[0]._replace(
            place=places[members[0].place][0].of(places[each.place][1] for each in members),
            calls=sum(each.calls for each in members),
            bytes_sent=sum(each.bytes_sent for each in members),
            seconds=sum(each.seconds for each in members),
        )
        for members in groups.values()
    ]


def axes_text(axes: Sequence[int]) -> str:
    return f"{'axes' if len(axes) > 1 else 'axis'} {','.join(map(str, axes))}"


def bytes_sent(reshard: Reshard) -> int:
    return reshard.tags.trip_count * reshard.step.bytes_sent(reshard.source.value.type)


def place_of(attribution: Attribution) -> str:
    """An origin in short: the Cells from the numbered layer on, or else the innermost, by their attributes."""
    origin = attribution.origin
    cells = [cell.partition("-")[0] for cell in origin.cells]
    start = next((depth for depth, cell in enumerate(cells) if cell.isdecimal()), len(cells) - 1)
    file = Path(origin.file)  # without a suffix it is a command's entry point, whose line says nothing
    short = Origin(file.name if file.suffix else "", origin.line, tuple(cells[start:]), origin.op)
    return str(Attribution(short, NodeTags(backward=attribution.tags.backward)))
