"""Mixed precision: float32 weights, computation in float16, and a scaled loss."""

import types
import warnings
from collections.abc import Callable
from typing import Any

from .. import nn
from ..common.dtype import Type, float16, float32, float_type
from ..common.tensor import Tensor
from ..engine.capture.convert import convert
from ..engine.capture.trees import map_leaves
from ..nn.layer.conv import _Conv
from ..nn.layer.normalization import _BatchNorm
from ..nn.layer.recurrent import _OneStep
from ..nn.wrap.loss_scale import all_finite
from ..ops.function._operands import widened
from ._loss_scalers import DynamicLossScaler, StaticLossScaler
from .loss_scale_manager import DynamicLossScaleManager, FixedLossScaleManager, LossScaleManager

__all__ = [
    "DynamicLossScaleManager",
    "DynamicLossScaler",
    "FixedLossScaleManager",
    "LossScaleManager",
    "StaticLossScaler",
    "all_finite",
    "auto_mixed_precision",
    "build_train_network",
]

_LEVELS = ("O0", "O1", "O2", "O3", "auto")
_SELECTIVE = ("O1", "auto")


class _WithFloat32Loss(nn.WithLossCell):
    def construct(self, data: Any, label: Any) -> Tensor:
        return self._loss_fn(*map_leaves(widened, (self._backbone(data), label)))


class _WithFloat32Results(nn.Cell):
    def __init__(self, backbone: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self._backbone = backbone

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        return map_leaves(widened, self._backbone(*args, **kwargs))


def settings_of(level: str, boost_level: str, overrides: dict[str, Any]) -> dict[str, Any]:
    if level not in _LEVELS:
        raise ValueError(f"the level of mixed precision should be one of {_LEVELS}, but got {level!r}")
    if boost_level != "O0":
        warnings.warn(f"boost_level={boost_level!r} has no effect in autopar", stacklevel=3)
    settings = {
        "cast_model_type": float32 if level == "O0" else float16,
        "keep_batchnorm_fp32": level == "O2",
        "loss_scale_manager": DynamicLossScaleManager() if level == "O2" else None,
    }
    if unknown := set(overrides) - set(settings):
        raise ValueError(f"there is no argument {sorted(unknown)}: the others are {list(settings)}")
    settings |= {**overrides, "level": level}
    if settings["cast_model_type"] not in float_type:
        raise ValueError(f"'cast_model_type' should be one of {float_type}: {settings['cast_model_type']!r}")
    if not isinstance(manager := settings["loss_scale_manager"], LossScaleManager | None):
        raise TypeError(f"'loss_scale_manager' should be a LossScaleManager or None, but got {manager!r}")
    return settings


def _construct_and_cast(cell: Any, *args: Any, **kwargs: Any) -> Any:
    results = convert(type(cell).construct)(cell, *args, **kwargs)
    return map_leaves(lambda y: y.astype(cell._result_type) if y.dtype in float_type else y, results)


def _compute_in(cell: Any, inner: Type, outer: Type) -> None:
    """Have a Cell compute in another type than the network around it. It keeps its place, and so its names."""
    cell.to_float(inner)
    cell._result_type, cell.construct = outer, types.MethodType(_construct_and_cast, cell)


def _cast(network: nn.Cell, settings: dict[str, Any]) -> None:
    half, is_selective = settings["cast_model_type"], settings["level"] in _SELECTIVE
    if not is_selective:
        network.to_float(half)
    for _, cell in network.cells_and_names():
        if is_selective:
            if (
                isinstance(cell, nn.Dense | nn.MixtureOfExperts | _Conv | _OneStep)
                and cell._float_type is None
            ):
                _compute_in(cell, half, float32)
        elif settings["keep_batchnorm_fp32"] and isinstance(cell, _BatchNorm | nn.LayerNorm):
            _compute_in(cell, float32, half)


def auto_mixed_precision(network: nn.Cell, amp_level: str = "O0", dtype: Type = float16) -> nn.Cell:
    """Have the network compute as `build_train_network` does at this level. Gives a Cell whose results are float32."""
    settings = settings_of(amp_level, "O0", {"cast_model_type": dtype})
    if amp_level == "O0":
        return network
    _cast(network, settings)
    return network if amp_level in _SELECTIVE else _WithFloat32Results(network)


def cast_with_loss(
    network: nn.Cell, loss_fn: Callable[..., Tensor] | None, settings: dict[str, Any]
) -> nn.Cell:
    """Have the network compute in the chosen type. Gives it with its loss, which is in float32."""
    is_cast = settings["cast_model_type"] is not float32
    if is_cast:
        _cast(network, settings)
    return (
        network if loss_fn is None else (_WithFloat32Loss if is_cast else nn.WithLossCell)(network, loss_fn)
    )


def build_train_network(
    network: nn.Cell,
    optimizer: nn.Optimizer,
    loss_fn: Callable[..., Tensor] | None = None,
    level: str = "O0",
    boost_level: str = "O0",
    **kwargs: Any,
) -> nn.TrainOneStepCell:
    """A Cell that takes a step of training.

    Level "O0" changes nothing. "O1" and "auto" compute dense layers, convolutions and recurrent cells in float16,
    and "O3" everything. "O2" spares batch and layer normalization, and scales the loss dynamically.
    `cast_model_type`, `keep_batchnorm_fp32` and `loss_scale_manager` override the level.
    """
    if not isinstance(network, nn.Cell) or not isinstance(optimizer, nn.Cell):
        kinds = f"{type(network).__name__} and {type(optimizer).__name__}"
        raise TypeError(f"training takes a Cell and an Optimizer, but got {kinds}")
    settings = settings_of(level, boost_level, kwargs)
    network, manager = cast_with_loss(network, loss_fn, settings), settings["loss_scale_manager"]
    if manager is not None and (update := manager.get_update_cell()) is not None:
        return nn.TrainOneStepWithLossScaleCell(network, optimizer, update).set_train()
    return nn.TrainOneStepCell(network, optimizer, manager.get_loss_scale() if manager else 1.0).set_train()
