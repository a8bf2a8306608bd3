"""How `Model` and `amp.build_train_network` scale the loss."""

from ..nn import Cell, DynamicLossScaleUpdateCell, FixedLossScaleUpdateCell
from ..nn._bounds import number
from ..ops._settings import at_least, typed

__all__ = ["DynamicLossScaleManager", "FixedLossScaleManager", "LossScaleManager"]


class LossScaleManager:
    loss_scale: float

    def get_loss_scale(self) -> float:
        return self.loss_scale

    def update_loss_scale(self, overflow: bool) -> None:
        """Take note of a step."""

    def get_update_cell(self) -> Cell | None:
        """What updates the scale within the graph. With None, overflows aren't looked for."""
        return None

    def get_drop_overflow_update(self) -> bool:
        return True


class FixedLossScaleManager(LossScaleManager):
    """Without `drop_overflow_update` the gradients stay scaled: give the optimizer the same `loss_scale`."""

    def __init__(self, loss_scale: float = 128.0, drop_overflow_update: bool = True) -> None:
        self.loss_scale = number("loss_scale", loss_scale, at_least=1)
        self._drops = typed("drop_overflow_update", drop_overflow_update, bool)

    def get_update_cell(self) -> Cell | None:
        return FixedLossScaleUpdateCell(self.loss_scale) if self._drops else None

    def get_drop_overflow_update(self) -> bool:
        return self._drops


class DynamicLossScaleManager(LossScaleManager):
    """Scales as `nn.DynamicLossScaleUpdateCell` does. `update_loss_scale` is that rule in plain Python."""

    def __init__(
        self, init_loss_scale: float = 2**24, scale_factor: float = 2, scale_window: int = 2000
    ) -> None:
        self.loss_scale = number("init_loss_scale", init_loss_scale, at_least=1)
        self.scale_factor = number("scale_factor", scale_factor, above=0)
        self.scale_window = at_least("scale_window", scale_window)
        self._calm_steps = 0

    def update_loss_scale(self, overflow: bool) -> None:
        self._calm_steps = 0 if overflow else (self._calm_steps + 1) % self.scale_window
        if overflow:
            self.loss_scale = max(self.loss_scale / self.scale_factor, 1.0)
        elif not self._calm_steps:
            self.loss_scale *= self.scale_factor

    def get_update_cell(self) -> Cell:
        return DynamicLossScaleUpdateCell(self.loss_scale, self.scale_factor, self.scale_window)
