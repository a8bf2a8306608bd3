"""Adam and its variants."""

import math
from collections.abc import Iterable
from typing import Any

from ... import ops
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ...ops._settings import typed
from ...ops.function.updates import running_mean
from .._bounds import number
from .optimizer import Named, Optimizer, Update, updated_rows

__all__ = ["Adam", "AdamW", "AdamWeightDecay", "LazyAdam"]


class WithMoments(Optimizer):
    """Keeps running means of the gradient and of its square."""

    def _start(self, beta1: float, beta2: float, eps: float, prefixes: tuple[str, str]) -> None:
        self.beta1 = number("beta1", beta1, at_least=0, below=1)
        self.beta2 = number("beta2", beta2, at_least=0, below=1)
        self.eps = number("eps", eps, above=0)
        self.moment1, self.moment2 = self.moments1, self.moments2 = tuple(map(self._state, prefixes))

    def _tensors(self, index: int) -> tuple[Parameter, Parameter, Parameter]:
        return self.parameters[index], self.moment1[index], self.moment2[index]

    def _powers(self) -> tuple[Tensor, Tensor]:
        """How much of each mean is still its initial zero."""
        return self.beta1 ** self._step(), self.beta2 ** self._step()


class Adam(WithMoments):
    """`weight_decay` is an L2 penalty, and `eps` is added before the bias correction, as in the paper's
    efficient form.

    `use_amsgrad` divides by the largest mean square so far. `use_lazy` updates only the rows that a sparse gradient
    holds. The result is the same with or without `use_locking` and `use_offload`.
    """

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
        use_amsgrad: bool = False,
        *,
        use_lazy: bool = False,
        use_offload: bool = False,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        self._start(beta1, beta2, eps, ("moment1", "moment2"))
        self.use_locking = typed("use_locking", use_locking, bool)
        self.use_nesterov = typed("use_nesterov", use_nesterov, bool)
        self.use_amsgrad = typed("use_amsgrad", use_amsgrad, bool)
        self.use_lazy = typed("use_lazy", use_lazy, bool)
        self.use_offload = typed("use_offload", use_offload, bool)
        shape = (1,) if isinstance(self, LazyAdam) else ()
        self.beta1_power, self.beta2_power = (
            Parameter(ops.ones(shape), requires_grad=False) for _ in range(2)
        )
        if use_amsgrad:
            if use_nesterov or use_lazy:
                raise ValueError(
                    "For 'Adam', 'use_amsgrad' can't be combined with 'use_nesterov' or 'use_lazy'"
                )
            self.vhat = self._state("vhat")

    def _powers(self) -> tuple[Tensor, Tensor]:
        return self.beta1_power.reshape(()), self.beta2_power.reshape(())

    def _updater(self) -> Update:
        ops.assign(self.beta1_power, self.beta1_power * self.beta1)
        ops.assign(self.beta2_power, self.beta2_power * self.beta2)
        return self._update

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        if self.use_amsgrad:
            self._update_by_largest(index, gradient, rate)
            return
        settings = *self._powers(), rate, self.beta1, self.beta2, self.eps
        rows = updated_rows(self.parameters[index], gradient) if self.use_lazy else None
        ops.adam(*self._tensors(index), *settings, gradient, self.use_nesterov, only=rows)

    def _update_by_largest(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        (weight, first, second), (power1, power2) = self._tensors(index), self._powers()
        mean = ops.assign(first, running_mean(first, gradient, self.beta1))
        square = ops.assign(second, running_mean(second, ops.square(gradient), self.beta2))
        largest = ops.assign(self.vhat[index], ops.maximum(self.vhat[index], square))
        corrected = rate * ops.sqrt(1 - power2) / (1 - power1)
        ops.apply_gradient_descent(weight, corrected, mean / (ops.sqrt(largest) + self.eps))

    def _complete(self, values: Named) -> None:
        """The count of steps and the powers follow from each other. MindSpore 1 counts only for a schedule."""
        super()._complete(values)
        steps, power = int(values.get(self.global_step.name, 0)), values.get(self.beta2_power.name)
        if not steps and power is not None and self.beta2:
            steps = round(math.log(max(float(power), 1e-45)) / math.log(self.beta2))
            values[self.global_step.name] = Tensor([steps], self.global_step.dtype)
        for own, beta in ((self.beta1_power, self.beta1), (self.beta2_power, self.beta2)):
            if self.global_step.name in values:
                values.setdefault(own.name, Tensor(beta**steps, own.dtype))


class LazyAdam(Adam):
    """`Adam` with `use_lazy`."""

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
        settings = beta1, beta2, eps, use_locking, use_nesterov, weight_decay, loss_scale
        super().__init__(params, learning_rate, *settings, use_lazy=True)


class AdamWeightDecay(WithMoments):
    """Decoupled weight decay, and no bias correction."""

    _decouples_decay = True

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
        self._start(beta1, beta2, eps, ("adam_m", "adam_v"))

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        settings = rate, self.beta1, self.beta2, self.eps, self._decay(index)
        ops.adam_weight_decay(*self._tensors(index), *settings, gradient)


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

    def _filled(self, beta: float) -> Tensor:
        """`1 - beta ** step`, without the digits that float32 would lose of that."""
        return -ops.expm1(self._step() * math.log(beta)) if beta else Tensor(1.0)

    def _updater(self) -> Update:
        # The corrections go into the scalars, so they cost nothing for each element.
        root = ops.sqrt(self._filled(self.beta2))
        correction, eps = root / self._filled(self.beta1), self.eps * root

        def update(index: int, gradient: Tensor, rate: Tensor) -> None:
            decay = self._decay(index) / correction if self.decay_flags[index] else 0.0
            settings = rate * correction, self.beta1, self.beta2, eps, decay
            ops.adam_weight_decay(*self._tensors(index), *settings, gradient)

        return update
