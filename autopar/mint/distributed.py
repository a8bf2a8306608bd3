"""Collectives that write to their tensors, as PyTorch's do. A group is a name, and None is all ranks."""

from collections.abc import Sequence
from typing import Any

from .. import communication, ops
from .._namespace import leave_out_names
from ..common.tensor import Tensor
from ..communication import GlobalComm, comm_func
from ..ops import ReduceOp

__all__ = [
    "ReduceOp", "all_gather", "all_gather_into_tensor", "all_reduce", "all_to_all", "all_to_all_single", "barrier",
    "broadcast", "destroy_process_group", "gather", "get_backend", "get_global_rank", "get_group_rank",
    "get_process_group_ranks", "get_rank", "get_world_size", "init_process_group", "is_available",
    "is_initialized", "new_group", "reduce", "reduce_scatter", "reduce_scatter_tensor", "scatter",
]  # fmt: skip

leave_out_names(
    __name__,
    "P2POp", "TCPStore", "all_gather_into_tensor_uneven", "all_gather_object", "batch_isend_irecv",
    "broadcast_object_list", "gather_object", "irecv", "isend", "recv", "recv_object_list",
    "reduce_scatter_tensor_uneven", "scatter_object_list", "send", "send_object_list",
)  # fmt: skip

Group = str | None
Tensors = Sequence[Tensor]


def _name(group: Group) -> str:
    return group or GlobalComm.WORLD_COMM_GROUP


def _deliver(
    async_op: bool, targets: Tensors = (), result: Tensor | None = None
) -> comm_func.CommHandle | None:
    """Write equal parts of the result to the targets."""
    if targets and result is not None:
        if {target.size * len(targets) for target in targets} != {result.size}:
            shapes = [target.shape for target in targets]
            raise ValueError(f"a collective's result of shape {result.shape} doesn't fit tensors of {shapes}")
        for target, part in zip(targets, result.reshape(len(targets), -1), strict=True):
            target.copy_(part.reshape(target.shape))
    return comm_func.handle(async_op)


def init_process_group(
    backend: str | None = None,
    init_method: Any = None,
    timeout: Any = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: Any = None,
) -> None:
    """`communication.init`. The launcher connects the ranks, so `world_size` and `rank` are only checked."""
    communication.init(backend)
    if world_size not in (-1, get_world_size()) or rank not in (-1, get_rank()):
        raise ValueError(
            f"this is rank {get_rank()} of {get_world_size()}, not {rank} of {world_size}: use `autopar run -n`"
        )


def destroy_process_group(group: Group = None) -> None:
    if group is None:
        communication.release()
    elif group:
        communication.destroy_group(group)


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return GlobalComm.INITED


def get_backend(group: Group = None) -> str:
    return GlobalComm.BACKEND


def get_rank(group: Group = None) -> int:
    """-1 outside the group."""
    members, rank = get_process_group_ranks(group), communication.get_rank()
    return members.index(rank) if rank in members else -1


def get_world_size(group: Group = None) -> int:
    return communication.get_group_size(_name(group))


def get_global_rank(group: Group, group_rank: int) -> int:
    return communication.get_world_rank_from_group_rank(_name(group), group_rank)


def get_group_rank(group: Group, global_rank: int) -> int:
    return communication.get_group_rank_from_world_rank(global_rank, _name(group))


def get_process_group_ranks(group: Group = None) -> list[int]:
    return [get_global_rank(group, rank) for rank in range(get_world_size(group))]


def new_group(
    ranks: Sequence[int] | None = None,
    timeout: Any = None,
    backend: Any = None,
    pg_options: Any = None,
    use_local_synchronization: bool = False,
    group_desc: Any = None,
) -> str:
    members = sorted(get_process_group_ranks() if ranks is None else ranks)
    communication.create_group(name := "ranks_" + "_".join(map(str, members)), members)
    return name


def barrier(group: Group = None, async_op: bool = False, device_ids: Any = None) -> Any:
    comm_func.barrier(_name(group))
    return _deliver(async_op)


def all_reduce(tensor: Tensor, op: str = ReduceOp.SUM, group: Group = None, async_op: bool = False) -> Any:
    return _deliver(async_op, [tensor], ops.all_reduce(tensor, op, _name(group)))


def reduce(
    tensor: Tensor, dst: int, op: str = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Any:
    return _deliver(async_op, [tensor] * _is_here(dst, group), ops.all_reduce(tensor, op, _name(group)))


def broadcast(tensor: Tensor, src: int, group: Group = None, async_op: bool = False) -> Any:
    return _deliver(async_op, [tensor], ops.broadcast(tensor, src, _name(group)))


def all_gather(tensor_list: Tensors, tensor: Tensor, group: Group = None, async_op: bool = False) -> Any:
    return _deliver(async_op, tensor_list, ops.all_gather(tensor[None], _name(group)))


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> Any:
    return all_gather([output_tensor], input_tensor, group, async_op)


def gather(
    tensor: Tensor, gather_list: Tensors, dst: int = 0, group: Group = None, async_op: bool = False
) -> Any:
    return all_gather(gather_list if _is_here(dst, group) else (), tensor, group, async_op)


def scatter(
    tensor: Tensor, scatter_list: Tensors, src: int = 0, group: Group = None, async_op: bool = False
) -> Any:
    parts = ops.stack(list(scatter_list) if _is_here(src, group) else [tensor] * get_world_size(group))
    return _deliver(async_op, [tensor], ops.broadcast(parts, src, _name(group))[get_rank(group)])


def reduce_scatter_tensor(
    output: Tensor, input: Tensor, op: str = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Any:
    return _deliver(async_op, [output], ops.reduce_scatter(input, op, _name(group)))


def reduce_scatter(
    output: Tensor, input_list: Tensors, op: str = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Any:
    return reduce_scatter_tensor(output, ops.stack(input_list), op, group, async_op)


def all_to_all(
    output_tensor_list: Tensors, input_tensor_list: Tensors, group: Group = None, async_op: bool = False
) -> Any:
    """The tensors must have one shape."""
    return _deliver(
        async_op, output_tensor_list, ops.all_to_all(ops.stack(input_tensor_list), group=_name(group))
    )


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> Any:
    if len({*(output_split_sizes or ()), *(input_split_sizes or ())}) > 1:
        raise NotImplementedError(
            "For 'all_to_all_single', autopar sends only equal parts: pad them to one size"
        )
    return _deliver(async_op, [output], ops.all_to_all(input, group=_name(group)))


def _is_here(global_rank: int, group: Group) -> bool:
    return get_group_rank(group, global_rank) == get_rank(group)
