"""Batch normalization over ranks that each have their own tensors."""

from collections.abc import Sequence
from typing import Any

from ... import context, ops
from ...common.dtype import Type, float32, float64
from ...common.tensor import Tensor
from ...communication.management import GlobalComm, create_group
from ...ops._base import call_as
from ...ops.function._operands import per_channel, require_ndim, widened
from .normalization import _BatchNorm

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(_BatchNorm):
    """Normalizes by the statistics of all ranks' rows, or of those of the rank's group in `process_groups`.

    In the automatic modes every batch normalization does so, and there are no groups.
    """

    _dimensions = (2, 3, 4, 5)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.9,
        affine: bool = True,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        moving_mean_init: Any = "zeros",
        moving_var_init: Any = "ones",
        use_batch_statistics: bool | None = None,
        process_groups: Sequence[Sequence[int]] | None = None,
        dtype: Type = float32,
    ) -> None:
        initializers = gamma_init, beta_init, moving_mean_init, moving_var_init
        super().__init__(
            num_features, eps, momentum, affine, *initializers, use_batch_statistics, dtype=dtype
        )
        self.process_groups, self.group_name = process_groups, GlobalComm.WORLD_COMM_GROUP
        if process_groups is not None:
            options = context._options()
            if sorted(rank for group in process_groups for rank in group) != list(range(options.ranks)):
                raise ValueError(
                    f"'process_groups' should have each of the {options.ranks} ranks once, but got {process_groups}"
                )
            own = sorted(next(group for group in process_groups if options.rank in group))
            self.group_name = f"sync_batch_norm_{'_'.join(map(str, own))}"
            create_group(self.group_name, own)

    def construct(self, x: Tensor) -> Tensor:
        options = context._options()
        by_batch = self.training if self.use_batch_statistics is None else self.use_batch_statistics
        if by_batch and options.tensors_are_global and len(self.process_groups or ()) > 1:
            raise ValueError(
                "For 'SyncBatchNorm', the automatic modes give no rank rows of its own: remove 'process_groups', "
                "or use parallel_mode='data_parallel'"
            )
        if not by_batch or options.tensors_are_global or options.ranks == 1:
            return super().construct(x)
        call_as("SyncBatchNorm", require_ndim, "x", x, *self._dimensions)
        held, wide = self._holder(), widened(x)
        centre, variance, count = self._moments(x)
        unbiased = variance * count / ops.maximum(count - 1, 1)
        for old, new in ((held.moving_mean, centre), (held.moving_variance, unbiased)):
            old.set_data(old + (ops.stop_gradient(new) - old) * self.momentum)
        centre, scale, shift = (
            call_as("SyncBatchNorm", per_channel, "gamma", vector.astype(wide.dtype), x)
            for vector in (centre, held.gamma / ops.sqrt(variance + self.eps), held.beta)
        )
        return ((wide - centre) * scale + shift).astype(x.dtype)

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each channel's mean, variance and number of elements, from one collective. The ranks' batches may differ."""
        precise, axes = x.astype(float64), (0, *range(2, x.ndim))
        sums = [precise.sum(axes), ops.square(precise).sum(axes)]
        sums.append(ops.full_like(sums[0], x.size // x.shape[1]))
        total, squares, count = ops.all_reduce(ops.stack(sums), group=self.group_name)
        centre = total / count
        return centre, ops.maximum(squares / count - ops.square(centre), 0), count
