"""The update rules as op classes, for scripts that write their own optimizer step.

They take the arguments of the functions in `ops.function.updates`. `use_locking` changes nothing, for
updates never overlap.
"""

from dataclasses import dataclass
from typing import Any

from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from .._settings import Configured
from ..function import updates as U
from ..function._operands import widened
from ..function.creation import ones
from ..function.indexing import checked
from ..function.scattering import unsorted_segment_sum
from ..function.updates import State
from ..primitive import Primitive

__all__ = [
    "SGD",
    "Adam",
    "AdamWeightDecay",
    "ApplyAdaMax",
    "ApplyAdadelta",
    "ApplyAdagrad",
    "ApplyAdagradV2",
    "ApplyAddSign",
    "ApplyCenteredRMSProp",
    "ApplyFtrl",
    "ApplyGradientDescent",
    "ApplyMomentum",
    "ApplyPowerSign",
    "ApplyProximalAdagrad",
    "ApplyProximalGradientDescent",
    "ApplyRMSProp",
    "FusedSparseAdam",
    "FusedSparseFtrl",
    "FusedSparseLazyAdam",
    "FusedSparseProximalAdagrad",
    "SparseApplyAdagrad",
    "SparseApplyAdagradV2",
    "SparseApplyFtrl",
    "SparseApplyFtrlV2",
    "SparseApplyProximalAdagrad",
]


@dataclass(eq=False)
class _Locking(Configured):
    use_locking: bool = False


class ApplyGradientDescent(Primitive):
    def compute(self, *inputs: Any) -> Tensor:
        return U.apply_gradient_descent(*inputs)[0]


@dataclass(eq=False)
class ApplyMomentum(Configured):
    use_nesterov: bool = False
    use_locking: bool = False
    gradient_scale: float = 1.0

    def compute(
        self, variable: Tensor, accumulation: Tensor, lr: Any, gradient: Tensor, momentum: Any
    ) -> Tensor:
        scaled = gradient * self.gradient_scale
        return U.apply_momentum(variable, accumulation, lr, scaled, momentum, self.use_nesterov)[0]


@dataclass(eq=False)
class SGD(Configured):
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def check(self) -> None:
        if self.nesterov and self.dampening:
            raise ValueError(f"'dampening' should be 0 with 'nesterov', but got {self.dampening}")

    def compute(self, *inputs: Any) -> Tensor:
        return U.sgd(*inputs, self.dampening, self.weight_decay, self.nesterov)[0]


@dataclass(eq=False)
class Adam(_Locking):
    use_nesterov: bool = False

    def compute(self, *inputs: Any) -> State:
        return U.adam(*inputs, use_nesterov=self.use_nesterov)


class AdamWeightDecay(_Locking):
    compute = staticmethod(U.adam_weight_decay)


class ApplyAdaMax(Primitive):
    compute = staticmethod(U.apply_ada_max)


class ApplyRMSProp(_Locking):
    def compute(self, *inputs: Any) -> Tensor:
        return U.apply_rms_prop(*inputs)[0]


class ApplyCenteredRMSProp(_Locking):
    def compute(self, *inputs: Any) -> Tensor:
        return U.apply_centered_rms_prop(*inputs)[0]


@dataclass(eq=False)
class ApplyAdagrad(Configured):
    update_slots: bool = True

    def compute(self, *inputs: Any) -> State:
        return U.apply_adagrad(*inputs, update_slots=self.update_slots)


@dataclass(eq=False)
class ApplyAdagradV2(Configured):
    epsilon: float
    update_slots: bool = True

    def compute(self, *inputs: Any) -> State:
        return U.apply_adagrad(*inputs, epsilon=self.epsilon, update_slots=self.update_slots)


class ApplyAdadelta(Primitive):
    compute = staticmethod(U.apply_adadelta)


class ApplyFtrl(_Locking):
    def compute(self, *inputs: Any) -> Tensor:
        return U.apply_ftrl(*inputs)[0]


class ApplyAddSign(Primitive):
    compute = staticmethod(U.apply_add_sign)


class ApplyPowerSign(Primitive):
    compute = staticmethod(U.apply_power_sign)


class ApplyProximalAdagrad(_Locking):
    compute = staticmethod(U.apply_proximal_adagrad)


class ApplyProximalGradientDescent(Primitive):
    def compute(self, *inputs: Any) -> Tensor:
        return U.apply_proximal_gradient_descent(*inputs)[0]


def _dense(var: Tensor, grad: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of all of `var`, from that of its rows `indices`, and the mask of those rows."""
    if indices.ndim != 1 or not var.ndim or grad.shape != indices.shape + var.shape[1:]:
        raise ShapeError(
            f"the gradient should have a row of 'var' {var.shape} for each of 'indices' {indices.shape}, "
            f"but has shape {grad.shape}"
        )
    rows = checked(indices, range(len(var)))
    counts = unsorted_segment_sum(ones(indices.shape + (1,) * (var.ndim - 1)), rows, len(var))
    return unsorted_segment_sum(widened(grad), rows, len(var)), counts > 0


class FusedSparseAdam(Adam):
    """The last two inputs are some rows' gradients, and their indices. The other rows' gradients are zero."""

    def compute(self, *inputs: Any) -> State:
        return super().compute(*inputs[:-2], _dense(inputs[0], *inputs[-2:])[0])


class FusedSparseLazyAdam(Adam):
    """Like the sparse ops below, it leaves alone the rows that `indices` doesn't name."""

    def compute(self, *inputs: Any) -> State:
        gradient, rows = _dense(inputs[0], *inputs[-2:])
        return U.adam(*inputs[:-2], gradient, use_nesterov=self.use_nesterov, only=rows)


class SparseApplyProximalAdagrad(_Locking):
    def compute(self, *inputs: Any) -> State:
        gradient, rows = _dense(inputs[0], *inputs[-2:])
        return U.apply_proximal_adagrad(*inputs[:-2], gradient, only=rows)


class FusedSparseProximalAdagrad(SparseApplyProximalAdagrad):
    pass


class _SparseAdagrad(Configured):
    lr: float
    update_slots: bool

    def compute(self, var: Tensor, accum: Tensor, grad: Tensor, indices: Tensor) -> State:
        (gradient, rows), epsilon = _dense(var, grad, indices), self.attrs.get("epsilon", 0.0)
        return U.apply_adagrad(var, accum, self.lr, gradient, epsilon, self.update_slots, only=rows)


@dataclass(eq=False)
class SparseApplyAdagrad(_SparseAdagrad):
    lr: float
    update_slots: bool = True
    use_locking: bool = False


@dataclass(eq=False)
class SparseApplyAdagradV2(_SparseAdagrad):
    lr: float
    epsilon: float
    use_locking: bool = False
    update_slots: bool = True


class _SparseFtrl(Configured):
    lr: float
    l1: float
    l2: float
    lr_power: float

    def check(self) -> None:
        if self.lr <= 0 or self.l1 < 0 or self.l2 < 0 or self.lr_power > 0:
            raise ValueError("it should be that lr > 0, l1 >= 0, l2 >= 0 and lr_power <= 0")

    def compute(self, var: Tensor, accum: Tensor, linear: Tensor, grad: Tensor, indices: Tensor) -> State:
        gradient, rows = _dense(var, grad, indices)
        settings = self.lr, self.l1, self.l2, self.lr_power, self.attrs.get("l2_shrinkage", 0.0)
        return U.apply_ftrl(var, accum, linear, gradient, *settings, only=rows)


@dataclass(eq=False)
class SparseApplyFtrl(_SparseFtrl):
    lr: float
    l1: float
    l2: float
    lr_power: float
    use_locking: bool = False


class FusedSparseFtrl(SparseApplyFtrl):
    pass


@dataclass(eq=False)
class SparseApplyFtrlV2(_SparseFtrl):
    lr: float
    l1: float
    l2: float
    l2_shrinkage: float
    lr_power: float
    use_locking: bool = False
