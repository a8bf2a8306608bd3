"""From a graph of the IR to an FX graph."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Proxy
from torch.fx.proxy import GraphAppendingTracer

from ...ir.graph import Graph, Node, Value
from ...ir.primitives.collective import AllToAll, Collective
from ...ir.primitives.creation import Constant
from ...ir.primitives.indexing import CheckIndices
from ...ir.types import TensorType
from . import collectives  # noqa: F401 (registers its rules)
from .decompositions import decomposition
from .dtypes import aten, stored_number, torch_dtype
from .host_calls import runs_on_host
from .index_errors import IndexChecks
from .rules import Context, rule


class FxGraph:
    """An FX graph of `(*state, fault?, *inputs, *constants, host call?)`.

    It updates the state, and returns outputs that share no memory with its arguments. The fault is there if `checks`
    has any, and the host call if a node runs on the host.
    """

    def __init__(
        self, graph: Graph, device: torch.device, checks: IndexChecks, owned: Collection[Value] | None = None
    ) -> None:
        """The `owned` outputs, by default all, are also contiguous and share no memory with the others."""
        self.device, self._checks = device, checks
        self._fx = torch.fx.Graph()
        self._tracer = GraphAppendingTracer(self._fx)
        self.argument_types: list[TensorType] = []
        self.constants: dict[Constant, Proxy] = {}
        self.collectives: list[tuple[Collective, Node]] = []
        """Those that it starts, in order, each with the node of `graph` that it is part of."""
        self._last_argument: torch.fx.Node | None = None
        if any(map(runs_on_host, graph.nodes)):
            self._host_call = Proxy(self._fx.placeholder("host_call"), self._tracer)
        state = [self._argument(value.type) for value in graph.state]
        self._fault = given_fault = self._argument(checks.FAULT) if checks else None
        results = self._inline(graph, [*(self._argument(value.type) for value in graph.inputs), *state])
        outputs, updates = results[: len(graph.outputs)], results[len(graph.outputs) :]

        # Any result may be a view of the state, so it is copied before the first write. Inductor drops the copies
        # that nothing needs.
        for index, (value, x) in enumerate(zip(graph.outputs, outputs, strict=True)):
            if owned is None or value in owned:
                outputs[index] = aten.clone(x, memory_format=torch.contiguous_format)
            elif _may_view_an_argument(x.node):
                outputs[index] = aten.clone(x)
        writes = [
            (old, aten.clone(new) if self._fault is None else checks.unless(self._fault, new, old))
            for old, new in zip(state, updates, strict=True)
            if new is not old
        ]
        self.has_checks = self._fault is not given_fault
        for old, new in (*writes, *[(given_fault, self._fault)] * self.has_checks):
            aten.copy_(old, new)
        self._fx.output(tuple(x.node for x in outputs))
        self.module = GraphModule(torch.nn.Module(), self._fx)

    def full(self, type: TensorType, number: Any) -> Proxy:
        filling = stored_number(number, type.dtype)
        return self._call(
            aten.full.default, type.shape, filling, dtype=torch_dtype(type.dtype), device=self.device
        )

    def arange(self, size: int) -> Proxy:
        return self._call(aten.arange.default, size, dtype=torch.int64, device=self.device)

    def constant(self, constant: Constant) -> Proxy:
        """An argument, so that the compiled code doesn't depend on the data."""
        if constant not in self.constants:
            self.constants[constant] = self._argument(constant.value.type)
        return self.constants[constant]

    def check(self, check: CheckIndices, indices: Proxy) -> None:
        assert self._fault is not None
        self._fault = self._checks.checked(self._fault, check, indices)

    def _inline(self, graph: Graph, arguments: Sequence[Proxy], within: Node | None = None) -> list[Proxy]:
        known = dict(zip((*graph.inputs, *graph.state), arguments, strict=True))
        for node in graph.nodes:
            results = self._results(node, [known[value] for value in node.inputs], within or node)
            known.update(zip(node.outputs, results, strict=True))
        return [known[value] for value in (*graph.outputs, *graph.updates)]

    def _results(self, node: Node, operands: Sequence[Proxy], outermost: Node) -> Sequence[Proxy]:
        primitive, types = node.primitive, [value.type for value in node.outputs]
        if node is outermost and runs_on_host(node):
            results = self._host_call(*operands)
            return [results[index] for index in range(len(types))]
        if not any(type.size for type in types) and not _involves_others(node):
            return [self.full(type, 0) for type in types]
        if body := decomposition(node, self.device):
            return self._inline(body, operands, outermost)
        if isinstance(primitive, Collective):
            self.collectives.append((primitive, outermost))
        found = rule(primitive, Context(self, node.input_types, types[0]), *operands)
        return found if isinstance(found, tuple) else [found]

    def _argument(self, type: TensorType) -> Proxy:
        last = self._last_argument
        with self._fx.inserting_after(last) if last else self._fx.inserting_before():
            self._last_argument = self._fx.placeholder(f"argument{len(self.argument_types)}")
        self.argument_types.append(type)
        return Proxy(self._last_argument, self._tracer)

    def _call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Proxy:
        return self._tracer.create_proxy("call_function", function, arguments, keywords)


def _involves_others(node: Node) -> bool:
    """Whether other ranks may exchange something in this node, even if this one receives nothing."""
    is_collective = isinstance(node.primitive, Collective)
    return isinstance(node.primitive, AllToAll) or (is_collective and node.inputs[0].type.size > 0)


def _may_view_an_argument(node: Any) -> bool:
    while node.op == "call_function" and (node.target is operator.getitem or _is_view(node.target)):
        node = node.args[0]
    return node.op == "placeholder"


def _is_view(op: Any) -> bool:
    overloads = [getattr(op, name) for name in op.overloads()] if hasattr(op, "overloads") else [op]
    return any(getattr(each, "is_view", False) for each in overloads)
