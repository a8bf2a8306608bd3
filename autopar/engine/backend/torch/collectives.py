"""Lowering rules for collectives, as PyTorch's functional ones."""

from typing import Any

import torch
from torch.fx import Proxy

from ...ir.primitives.collective import AllGather, AllReduce, AllToAll, BroadcastFrom, ReduceScatter
from .dtypes import aten
from .process_groups import group_name
from .rules import Context, rule

c10d: Any = torch.ops._c10d_functional


@rule.register
def _(primitive: AllReduce, context: Context, x: Proxy) -> Proxy:
    return _collective(c10d.all_reduce, primitive.group, x, "sum")


@rule.register
def _(primitive: AllGather, context: Context, x: Proxy) -> Proxy:
    return _collective(c10d.all_gather_into_tensor, primitive.group, x, len(primitive.group))


@rule.register
def _(primitive: ReduceScatter, context: Context, x: Proxy) -> Proxy:
    return _collective(c10d.reduce_scatter_tensor, primitive.group, x, "sum", len(primitive.group))


@rule.register
def _(primitive: AllToAll, context: Context, x: Proxy) -> Proxy:
    return _collective(
        c10d.all_to_all_single, primitive.group, x, list(primitive.receive), list(primitive.send)
    )


@rule.register
def _(primitive: BroadcastFrom, context: Context, x: Proxy) -> Proxy:
    return _collective(c10d.broadcast, primitive.group, x, primitive.group.index(primitive.root))


def _collective(start: Any, group: tuple[int, ...], x: Proxy, *arguments: Any) -> Proxy:
    return c10d.wait_tensor(start(aten.contiguous(x), *arguments, group_name(group)))
