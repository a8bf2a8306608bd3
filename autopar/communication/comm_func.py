"""Collectives as functions that give new tensors. Those that take `async_op` also give a handle, or None."""

from .. import ops
from .._namespace import leave_out_names
from ..common.tensor import Tensor
from ..ops import ReduceOp
from .management import GlobalComm

__all__ = ["all_gather_into_tensor", "all_reduce", "barrier", "broadcast", "reduce_scatter_tensor"]

leave_out_names(
    __name__,
    "P2POp", "all_to_all_single_with_output_shape", "all_to_all_v_c", "all_to_all_with_output_shape",
    "batch_isend_irecv", "gather_into_tensor", "irecv", "isend", "recv", "reduce", "scatter_tensor", "send",
)  # fmt: skip

_WORLD = GlobalComm.WORLD_COMM_GROUP


class CommHandle:
    """What `async_op=True` gives. Later ops see the result without it, so there is nothing to wait for."""

    def wait(self) -> None: ...


Result = tuple[Tensor, CommHandle | None]


def handle(async_op: bool) -> CommHandle | None:
    return CommHandle() if async_op else None


def all_reduce(tensor: Tensor, op: str = ReduceOp.SUM, group: str = _WORLD, async_op: bool = False) -> Result:
    return ops.all_reduce(tensor, op, group), handle(async_op)


def all_gather_into_tensor(tensor: Tensor, group: str = _WORLD, async_op: bool = False) -> Result:
    return ops.all_gather(tensor, group), handle(async_op)


def reduce_scatter_tensor(
    tensor: Tensor, op: str = ReduceOp.SUM, group: str = _WORLD, async_op: bool = False
) -> Result:
    return ops.reduce_scatter(tensor, op, group), handle(async_op)


def broadcast(tensor: Tensor, src: int = 0, group: str = _WORLD) -> Tensor:
    return ops.broadcast(tensor, src, group)


def barrier(group: str = _WORLD) -> None:
    ops.all_reduce(ops.zeros(1), group=group)
