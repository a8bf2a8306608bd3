"""Normalization layers."""

from collections.abc import Sequence
from typing import Any, ClassVar

from ... import ops
from ...common.dtype import Type, float32, float64
from ...common.initializer import initializer
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ...ops._base import call_as
from ...ops._settings import at_least, fraction, typed
from ...ops.function._operands import require_ndim, widened
from ..cell import Cell
from ._weights import weight_of

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
]


def _moving_average(init: Any, size: int, dtype: Type, name: str) -> Parameter:
    """It has at least 32 bits: with 16, a step's small change would be rounded away."""
    start = initializer(init, size, float64 if dtype == float64 else float32)
    return Parameter(widened(start), name, requires_grad=False)


class _BatchNorm(Cell):
    """Normalizes by the batch's statistics in training, and otherwise by moving averages of them.

    `momentum` weights the old average. `use_batch_statistics`, unless None, decides in place of `training`.
    In the automatic modes the statistics are the whole batch's, however it is split.
    """

    _dimensions: ClassVar[tuple[int, ...]]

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
        data_format: str = "NCHW",
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        self.num_features, self.eps = at_least("num_features", num_features), eps
        if not isinstance(use_batch_statistics, bool | None):
            raise ValueError(
                f"'use_batch_statistics' should be bool or None, but got {use_batch_statistics!r}"
            )
        self.use_batch_statistics, self.format = use_batch_statistics, data_format
        vars(self).update(gamma_init=gamma_init, beta_init=beta_init)  # a Parameter here is not its own
        vars(self).update(moving_mean_init=moving_mean_init, moving_var_init=moving_var_init)
        self.momentum = 1 - fraction("momentum", momentum)  # as in MindSpore, the new value's weight
        held = self._holder()
        held.moving_mean = _moving_average(moving_mean_init, num_features, dtype, "mean")
        held.moving_variance = _moving_average(moving_var_init, num_features, dtype, "variance")
        held.gamma = weight_of(gamma_init, (num_features,), dtype)
        held.beta = weight_of(beta_init, (num_features,), dtype)
        held.gamma.requires_grad = held.beta.requires_grad = typed("affine", affine, bool)
        self.bn_train = ops.BatchNorm(True, eps, self.momentum, data_format)
        self.bn_infer = ops.BatchNorm(False, eps, data_format=data_format)

    def _holder(self) -> Any:
        """The Cell whose attributes the Parameters are."""
        return self

    def construct(self, x: Tensor) -> Tensor:
        call_as(type(self).__name__, require_ndim, "x", x, *self._dimensions)
        by_batch = self.training if self.use_batch_statistics is None else self.use_batch_statistics
        normalize = self.bn_train if by_batch else self.bn_infer
        held = self._holder()
        return normalize(x, held.gamma, held.beta, held.moving_mean, held.moving_variance)[0]

    def extend_repr(self) -> str:
        return f"num_features={self.num_features}, eps={self.eps}"


class BatchNorm1d(_BatchNorm):
    _dimensions = (2, 3)


class BatchNorm2d(_BatchNorm):
    _dimensions = (4,)


class BatchNorm3d(_BatchNorm):
    """Batch normalization of five dimensions. As in MindSpore, its Parameters are those of an inner Cell, `bn2d`."""

    _dimensions = (5,)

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
        dtype: Type = float32,
    ) -> None:
        self.bn2d = Cell()
        initializers = gamma_init, beta_init, moving_mean_init, moving_var_init
        super().__init__(
            num_features, eps, momentum, affine, *initializers, use_batch_statistics, dtype=dtype
        )
        self.update_parameters_name()

    def _holder(self) -> Cell:
        return self.bn2d

    @property
    def _aliases(self) -> dict[str, str]:
        """For each name that release 0.1 gave one of its Parameters, the name now."""
        names = [parameter.name for parameter in self.get_parameters()]
        aliases = {"".join(name.rsplit("bn2d.", 1)): name for name in names}
        return aliases | {alias.removeprefix("moving_"): name for alias, name in aliases.items()}


class LayerNorm(Cell):
    """Normalizes the axes from `begin_norm_axis` on; `normalized_shape` is that from `begin_params_axis` on."""

    def __init__(
        self,
        normalized_shape: Sequence[int],
        begin_norm_axis: int = -1,
        begin_params_axis: int = -1,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        epsilon: float = 1e-7,
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        if not isinstance(normalized_shape, tuple | list):
            raise TypeError(
                f"For 'LayerNorm', 'normalized_shape' should be a tuple, but got {normalized_shape!r}"
            )
        self.normalized_shape, self.epsilon = tuple(normalized_shape), epsilon
        self.gamma = weight_of(gamma_init, normalized_shape, dtype)
        self.beta = weight_of(beta_init, normalized_shape, dtype)
        self.begin_norm_axis, self.begin_params_axis = begin_norm_axis, begin_params_axis
        self.layer_norm = ops.LayerNorm(begin_norm_axis, begin_params_axis, epsilon)

    def construct(self, x: Tensor) -> Tensor:
        return self.layer_norm(x, self.gamma, self.beta)[0]

    def extend_repr(self) -> str:
        return f"normalized_shape={self.normalized_shape}, epsilon={self.epsilon}"


class GroupNorm(Cell):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        if at_least("num_channels", num_channels) % at_least("num_groups", num_groups):
            raise ValueError(
                f"For 'GroupNorm', {num_channels} channels can't be divided into {num_groups} groups"
            )
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, typed("eps", eps, float)
        self.gamma = weight_of(gamma_init, (num_channels,), dtype)
        self.beta = weight_of(beta_init, (num_channels,), dtype)
        self.affine = self.gamma.requires_grad = self.beta.requires_grad = typed("affine", affine, bool)

    def construct(self, x: Tensor) -> Tensor:
        return ops.group_norm(x, self.num_groups, self.gamma, self.beta, self.eps)


class InstanceNorm2d(Cell):
    """Normalizes each channel of each sample by its own statistics, in and out of training.

    As in MindSpore it has moving averages, which it never reads; `momentum` weights the new value.
    """

    _rank: ClassVar[int] = 2

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        self.num_features, self.eps = at_least("num_features", num_features), typed("eps", eps, float)
        self.momentum = fraction("momentum", momentum)
        self.moving_mean = _moving_average("zeros", num_features, dtype, "mean")
        self.moving_variance = _moving_average("ones", num_features, dtype, "variance")
        self.gamma, self.beta = (weight_of(init, num_features, dtype) for init in (gamma_init, beta_init))
        self.gamma.requires_grad = self.beta.requires_grad = typed("affine", affine, bool)

    def construct(self, x: Tensor) -> Tensor:
        call_as(type(self).__name__, require_ndim, "x", x, self._rank + 2)
        y = ops.group_norm(x, self.num_features, self.gamma, self.beta, self.eps)
        if self.training:
            axes, wide = tuple(range(2, x.ndim)), ops.stop_gradient(widened(x))
            for old, new in (
                (self.moving_mean, wide.mean(axes)),
                (self.moving_variance, ops.var(wide, axes, 1)),
            ):
                old.set_data(old + (new.mean(0) - old) * self.momentum)
        return y


class InstanceNorm1d(InstanceNorm2d):
    _rank = 1


class InstanceNorm3d(InstanceNorm2d):
    _rank = 3


class RMSNorm(Cell):
    """Divides by the root mean square over the last axes, and multiplies by `gamma`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-6,
        gamma_init: Any = "ones",
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        self.eps = typed("eps", eps, float)
        self.gamma = weight_of(gamma_init, normalized_shape, dtype)

    def construct(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.gamma, self.eps)[0]
