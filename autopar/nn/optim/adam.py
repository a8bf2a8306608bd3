"""Adam and its variants."""

from collections.abc import Iterable, Sequence
from typing import Any

from ... import ops
from ...common.dtype import float32
from ...common.tensor import Tensor
from .optimizer import Optimizer

__all__ = ["Adam", "AdamW", "AdamWeightDecay"]


class _Moments(Optimizer):
    """Keeps running means of the gradient and of its square."""

    def _start(self, beta1: float, beta2: float, eps: float) -> None:
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1 and eps > 0):
            raise ValueError(
                f"the betas should be in [0, 1) and eps positive, but got {beta1}, {beta2} and {eps}"
            )
        self.beta1, self.beta2, self.eps = beta1, beta2, eps
        self.moment1, self.moment2 = self._state("moment1"), self._state("moment2")

    def _moments(self, index: int, gradient: Tensor) -> tuple[Tensor, Tensor]:
        first, second = self.moment1[index], self.moment2[index]
        return (
            ops.assign(first, first * self.beta1 + gradient * (1 - self.beta1)),
            ops.assign(second, second * self.beta2 + ops.square(gradient) * (1 - self.beta2)),
        )

    def _corrections(self) -> tuple[Tensor, Tensor]:
        """How much of each mean has built up by this step."""
        step = self.global_step.reshape(()).astype(float32)
        return 1 - self.beta1**step, 1 - self.beta2**step


class Adam(_Moments):
    """`weight_decay` is an L2 penalty, and `eps` is added before the bias correction, as in the paper's
    efficient form."""

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        use_locking: bool = False,
        use_nesterov: bool = False,
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self._start(beta1, beta2, eps)
        self.use_nesterov = use_nesterov

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        (first, second), (built1, built2) = self._moments(index, gradient), self._corrections()
        if self.use_nesterov:
            first = first * self.beta1 + gradient * (1 - self.beta1)
        corrected_rate = rate * ops.sqrt(built2) / built1
        ops.assign_sub(self.parameters[index], first * corrected_rate / (ops.sqrt(second) + self.eps))


class AdamWeightDecay(_Moments):
    """Decoupled weight decay, and no bias correction."""

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay)
        self._start(beta1, beta2, eps)

    def decay_weight(self, gradients: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(gradients)

    def _step(self, first: Tensor, second: Tensor, rate: Tensor) -> Tensor:
        return first * rate / (ops.sqrt(second) + self.eps)

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        parameter, decay = self.parameters[index], self._decays[index]
        decayed = parameter * (1 - rate * decay) if decay else parameter
        ops.assign(parameter, decayed - self._step(*self._moments(index, gradient), rate))


class AdamW(AdamWeightDecay):
    """PyTorch's AdamW: bias-corrected, with decoupled decay of every Parameter."""

    _decays_norms = True

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: Any = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, learning_rate, beta1, beta2, eps, weight_decay)

    def _step(self, first: Tensor, second: Tensor, rate: Tensor) -> Tensor:
        built1, built2 = self._corrections()
        return super()._step(first, second * (1 / built2), rate / built1)
