"""The nodes that run in Python between compiled segments: messages, experts, control flow and users' code."""

from collections.abc import Callable, Sequence

import torch

from ...ir.graph import Graph, Node
from ...ir.primitive import Opaque
from ...ir.primitives.collective import Collective, Start, Wait
from ...ir.primitives.control import ControlFlow
from ...ir.primitives.experts import ExpertsBase
from ...ir.primitives.pipeline import Receive, Send
from ...ir.primitives.token_exchange import TokenExchange
from ..base import Channels, Executable
from .device import TorchDevice
from .experts import exchange_call, experts_call
from .in_flight import starting, waiting

HostCall = Callable[..., Sequence[torch.Tensor]]


def runs_on_host(node: Node) -> bool:
    primitive = node.primitive
    if isinstance(primitive, Collective):
        return isinstance(primitive, Start | Wait | TokenExchange)
    return isinstance(primitive, Send | Receive | Opaque | ExpertsBase)


def host_call(
    node: Node, device: TorchDevice, channels: Channels | None, load: Callable[[Graph], Executable]
) -> HostCall:
    """The node as a function of tensors. Its results are contiguous, and have memory of their own."""
    primitive = node.primitive

    def send(block: torch.Tensor) -> Sequence[torch.Tensor]:
        assert channels and isinstance(primitive, Send)
        channels.send(primitive.channel, block)
        return ()

    def receive() -> Sequence[torch.Tensor]:
        assert channels and isinstance(primitive, Receive)
        channels.receive(primitive.channel, block := device.empty(primitive.type))
        return (block,)

    bodies = {body: load(body) for body in primitive.bodies.values()}

    def run_body(body: Graph, operands: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        results = bodies[body].run(operands, ())
        device.synchronize()  # as reading the next condition would, but under the watchdog
        return results

    def interpret(*operands: torch.Tensor) -> Sequence[torch.Tensor]:
        assert isinstance(primitive, ControlFlow)
        device.synchronize()
        results = primitive.interpret(run_body, *operands)
        return [result.clone(memory_format=torch.contiguous_format) for result in results]

    def reference_kernel(*operands: torch.Tensor) -> Sequence[torch.Tensor]:
        arrays = [device.to_host(x, value.dtype) for x, value in zip(operands, node.inputs, strict=True)]
        return [device.from_host(result.copy()) for result in primitive.results(*arrays)]

    match primitive:
        case Start():
            return starting(node, device)
        case Wait():
            return waiting(node)
        case Send():
            return send
        case Receive():
            return receive
        case ExpertsBase():
            return experts_call(node, device)
        case TokenExchange():
            return exchange_call(node, device)
        case ControlFlow():
            return interpret
    return reference_kernel
