"""Loading: from the parts of a step to calls of compiled regions."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...distributed.world import join
from ...ir.graph import Graph, Node, Value
from ...ir.tags import Part
from ...ir.types import Shape
from ...util.gc import collector_paused
from ..base import Channels, Executable
from .device import TorchDevice, compiles
from .fx_graph import FxGraph
from .host_calls import host_call, runs_on_host
from .index_errors import IndexChecks
from .process_groups import process_group
from .progress import progress
from .regions import Instance, Region, instances, structure
from .segments import host_operands, segments

FAULT = Value(IndexChecks.FAULT)

Strides = tuple[int, ...]


class _Code(NamedTuple):
    """A region, for one layout of its arguments."""

    fx: FxGraph
    run: Callable[[list[Any]], Sequence[Any]]
    """It may empty its list, to free each argument after its last use."""
    strides: Sequence[Strides | None]
    """Those of its outputs, if it is compiled."""


@dataclass(eq=False, slots=True)
class Call:
    """A segment, ready to run on a table of tensors."""

    region: Region
    function: Callable[[list[Any]], Sequence[Any]]
    arguments: tuple[Value, ...]
    constants: list[Any]
    results: tuple[Value | None, ...]
    on_host: bool
    has_checks: bool
    collectives: list[Node]
    last_uses: list[Value] = field(default_factory=list)

    def run(self, tensors: dict[Any, Any]) -> None:
        arguments = [*map(tensors.__getitem__, self.arguments), *self.constants]
        for value in self.last_uses:
            del tensors[value]
        tensors.update(zip(self.results, self.function(arguments), strict=True))
        tensors.pop(None, None)


class Loader:
    def __init__(
        self,
        device: TorchDevice,
        checks: IndexChecks,
        channels: Channels | None,
        load_body: Callable[[Graph], Executable],
    ) -> None:
        self._device, self._checks, self._channels, self._new_body = device, checks, channels, load_body
        self._upload = functools.cache(lambda constant: device.from_host(constant.value.read()))
        self._bodies: dict[Hashable, Executable] = {}
        self._codes: dict[tuple[Region, tuple[Strides, ...]], _Code] = {}
        self._strides: dict[Value | None, Strides | None] = {}
        """The layout in which each value leaves its segment, which is whatever Inductor chose."""

    def calls(self, parts: Mapping[Part, Graph], outputs: Sequence[Value]) -> dict[Part, list[Call]]:
        cut = {part: segments(graph) for part, graph in parts.items()}
        owned = {*outputs, *(value for graph in parts.values() for value in host_operands(graph))}
        owned -= {
            x for graph in parts.values() for node in graph.nodes if runs_on_host(node) for x in node.outputs
        }
        found = instances([segment for own in cut.values() for segment in own], owned)
        calls: dict[Part, list[Call]] = {part: [] for part in parts}
        regions, done = {instance.region for instance in found.values()}, set[Region]()
        with progress(f"compiling for {self._device.name}", len(regions)) as advance:
            for part, own in cut.items():
                for segment in own:
                    calls[part].append(self._call(segment, found[segment]))
                    done.add(found[segment].region)
                    advance(len(done))
        return calls

    def _call(self, segment: Graph, instance: Instance) -> Call:
        region, given = instance.region, len(segment.inputs)
        values = (*segment.inputs, *region.graph.inputs[given:])
        key = region, tuple(_layout(x.shape, self._strides.get(x)) for x in values)
        if key not in self._codes:
            self._codes[key] = self._code(*key)
        fx, run, strides = self._codes[key]
        self._strides.update(zip(instance.outputs, strides, strict=False))
        host_nodes = list(filter(runs_on_host, segment.nodes))
        constants = [
            *map(self._upload, instance.constants),
            *map(self._upload, fx.constants),
            *(host_call(node, self._device, self._channels, self._load_body) for node in host_nodes),
        ]
        return Call(
            region,
            run,
            (*segment.state, *[FAULT] * bool(self._checks), *segment.inputs),
            constants,
            instance.outputs,
            bool(host_nodes),
            fx.has_checks,
            [instance.nodes[node] for _, node in fx.collectives],
        )

    @collector_paused
    def _code(self, region: Region, layouts: tuple[Strides, ...]) -> _Code:
        device, graph = self._device.torch, region.graph
        fx = FxGraph(graph, device, self._checks, region.owned)
        groups = dict.fromkeys(collective.group for collective, _ in fx.collectives)
        for ranks in groups:  # Inductor looks them up
            process_group(ranks, device)
        code = _Code(fx, lambda arguments: fx.module.forward(*arguments), ())
        if compiles() and not any(map(runs_on_host, graph.nodes)):
            from .inductor import compile_graph  # which takes seconds to import

            strides = dict(enumerate(layouts, len(graph.state) + bool(self._checks)))
            compiled = compile_graph(fx.module, fx.argument_types, device, strides)
            code = _with_contiguous(region, _Code(fx, *compiled))
        run: Callable[..., Any] = (
            join().watched(sorted(set().union(*groups)), code.run) if groups else code.run
        )
        return code._replace(run=run)

    def _load_body(self, body: Graph) -> Executable:
        if (key := structure(body)) not in self._bodies:
            self._bodies[key] = self._new_body(body)
        return self._bodies[key]


def _with_contiguous(region: Region, code: _Code) -> _Code:
    """Copies the owned outputs that Inductor has padded, or has laid out for a convolution."""
    wrong = {
        index
        for index, (x, strides) in enumerate(zip(region.graph.outputs, code.strides, strict=True))
        if x in region.owned and _layout(x.shape, strides) != _layout(x.shape)
    }

    def run(arguments: list[Any]) -> list[torch.Tensor]:
        return [x.contiguous() if index in wrong else x for index, x in enumerate(code.run(arguments))]

    strides = [None if index in wrong else each for index, each in enumerate(code.strides)]
    return _Code(code.fx, run, strides) if wrong else code


def _layout(shape: Shape, strides: Strides | None = None) -> Strides:
    """The strides, or contiguous ones by default and wherever a stride is of no consequence."""
    return tuple(
        strides[axis] if strides and size > 1 and all(shape) else math.prod(shape[axis + 1 :])
        for axis, size in enumerate(shape)
    )
