"""Communication between ranks that each have their own tensors."""

from typing import Any, NamedTuple

from ... import context
from ...common.tensor import Tensor
from ...communication.management import GlobalComm, _members
from ...engine.distributed.world import require_launch
from ...engine.ir.attribution import current_origin
from ...engine.ir.builder import is_tracing
from ...engine.ir.graph import Value
from ...engine.ir.primitives import collective
from ...engine.ir.types import ShapeError
from ...engine.runtime.eager_collectives import Immediate
from .._base import as_tensor, axis_of, int_of, lift, one_of, op

__all__ = ["ReduceOp", "all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter"]

WORLD = GlobalComm.WORLD_COMM_GROUP


class ReduceOp:
    SUM = "sum"
    MAX = "max"
    MIN = "min"
    PROD = "prod"


COMBINATIONS = (ReduceOp.SUM, ReduceOp.MAX, ReduceOp.MIN, ReduceOp.PROD)


class _Group(NamedTuple):
    members: tuple[int, ...]
    rank: int

    @property
    def size(self) -> int:
        return len(self.members)

    def apply(self, kind: type[collective.Collective], x: Tensor, *attributes: Any) -> Tensor:
        primitive = kind(self.members, self.rank, *attributes)
        if self.size == 1:
            return lift(lambda value: value, x)
        if is_tracing():
            return lift(primitive, x)
        require_launch(context._options().ranks, self.rank)
        # The result is no longer this rank's rows, nor surely the same on all ranks.
        return lift(lambda value: _unmarked(Immediate(primitive)(value)), x)


def _unmarked(result: Value) -> Value:
    result.is_global, result.rows = False, None
    return result


def _group(name: str) -> _Group:
    options, origin = context._options(), current_origin()
    members = _members(name, options.ranks)
    if is_tracing() and options.devices > 1:
        raise RuntimeError(
            f"{origin.file}:{origin.line}: For '{origin.op}', there is nothing to communicate: in a graph in "
            f"{context.get_auto_parallel_context('parallel_mode')} mode, a tensor is already that of the whole "
            "batch. Remove the op, and any division by the number of ranks, or use "
            "parallel_mode='hybrid_parallel' to place collectives yourself."
        )
    if options.rank not in members:
        raise ValueError(f"rank {options.rank} is not in the group '{name}', of ranks {list(members)}")
    return _Group(members, options.rank)


def _with_rows(x: Any) -> Tensor:
    if as_tensor(x).ndim == 0:
        raise ShapeError("the input should have at least one dimension, but is a scalar")
    return as_tensor(x)


def _equal_parts(x: Tensor, axis: int, count: int) -> tuple[int, ...]:
    if x.shape[axis] % count:
        raise ShapeError(f"dimension {axis} of shape {x.shape} should divide among the group's {count} ranks")
    return (x.shape[axis] // count,) * count


@op
def all_reduce(x: Tensor, op: str = ReduceOp.SUM, group: str = WORLD) -> Tensor:
    """The ranks' tensors, combined element by element."""
    one_of(op, "op", *COMBINATIONS)
    return _group(group).apply(collective.AllReduce, as_tensor(x), op)


@op
def all_gather(x: Tensor, group: str = WORLD) -> Tensor:
    """The ranks' tensors, which have one shape, joined along dimension 0."""
    x, ranks = _with_rows(x), _group(group)
    return ranks.apply(collective.AllGather, x, x.shape[:1] * ranks.size)


@op
def reduce_scatter(x: Tensor, op: str = ReduceOp.SUM, group: str = WORLD) -> Tensor:
    """This rank's equal share of the rows of `all_reduce(x, op)`."""
    one_of(op, "op", *COMBINATIONS)
    x, ranks = _with_rows(x), _group(group)
    return ranks.apply(collective.ReduceScatter, x, _equal_parts(x, 0, ranks.size), op)


@op
def broadcast(x: Tensor, root_rank: int, group: str = WORLD) -> Tensor:
    """The tensor of `root_rank`, which is a rank of the world, and in the group."""
    members = _members(group, context._options().ranks)
    if int_of(root_rank, "root_rank") not in members:
        raise ValueError(
            f"'root_rank' should be one of the group's ranks {list(members)}, but got {root_rank}"
        )
    return _group(group).apply(collective.BroadcastFrom, as_tensor(x), root_rank)


@op
def all_to_all(x: Tensor, split_dim: int = 0, concat_dim: int = 0, group: str = WORLD) -> Tensor:
    """Cut `x` along `split_dim` into an equal part for each rank, and join what arrives along `concat_dim`."""
    x, ranks = _with_rows(x), _group(group)
    split, concat = axis_of(split_dim, x.ndim), axis_of(concat_dim, x.ndim)
    part = [*x.shape[:split], _equal_parts(x, split, ranks.size)[0], *x.shape[split + 1 :]]
    parts = x.reshape((*part[:split], ranks.size, *part[split:]))
    sent = parts.transpose((split, *range(split), *range(split + 1, parts.ndim)))
    arrived = ranks.apply(collective.AllToAll, sent, (1,) * ranks.size, (1,) * ranks.size)
    part[concat] *= ranks.size
    return arrived.transpose((*range(1, concat + 1), 0, *range(concat + 1, parts.ndim))).reshape(tuple(part))
