"""Optimizers with PyTorch's arguments and rules. As with `nn`'s, a step is `optimizer(gradients)`."""

import math
from collections.abc import Iterable
from typing import Any

from .. import nn, ops
from ..common.tensor import Tensor
from ..engine.capture.state import depend_on
from ..nn._bounds import number
from ..nn.optim.optimizer import Update
from ..ops.function.updates import running_mean

__all__ = ["SGD", "Adam", "AdamW", "FusedAdamW"]


class _Group(dict[str, Any]):
    """A group's settings. "lr" is a Parameter, and setting it writes to that, so nothing is compiled again."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            self[key].set_data(value)
        else:
            super().__setitem__(key, value)


class _Optimizer(nn.Optimizer):
    """Each of `param_groups` has all the settings, which may be changed between steps."""

    def __init__(self, params: Iterable[Any], **defaults: Any) -> None:
        given = list(params)
        groups = given if given and isinstance(given[0], dict) else [{"params": given}]
        groups = [{**defaults, **group, "params": list(group["params"])} for group in groups]
        if not any(group["params"] for group in groups):
            raise ValueError(f"For '{type(self).__name__}', there are no parameters to optimize")
        super().__init__(defaults["lr"], [{"params": group["params"], "lr": group["lr"]} for group in groups])
        self.param_groups = [
            _Group(group, lr=getattr(self, f"learning_rate_group_{index}"))
            for index, group in enumerate(groups)
        ]
        self._groups = [group for group in self.param_groups for _ in group["params"]]

    def _settings_now(self) -> list[Any]:
        return [
            [item for item in group.items() if item[0] not in ("params", "lr")] for group in self.param_groups
        ]

    def _updater(self) -> Update:
        depend_on((self, "groups"), self._settings_now)
        return self._update

    def _gradient(self, index: int, gradient: Tensor, with_penalty: bool = True) -> Tensor:
        group = self._groups[index]
        decay = number("weight_decay", group["weight_decay"], at_least=0)
        gradient = -gradient if group["maximize"] else gradient
        return gradient + decay * self.parameters[index] if decay and with_penalty else gradient

    def _kept(self, name: str, setting: str) -> Any:
        """State that only some settings need."""
        if not (state := getattr(self, name)):
            raise ValueError(f"a {type(self).__name__} that was made without '{setting}' can't be given it")
        return state


class SGD(_Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        if nesterov and (dampening or not momentum):
            raise ValueError("For 'SGD', 'nesterov' needs a positive 'momentum' and no 'dampening'")
        settings = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, lr=lr, weight_decay=weight_decay, maximize=maximize, **settings)
        has_momentum = any(group["momentum"] for group in self.param_groups)
        self.momentum_buf = self._state("momentum_buf") if has_momentum else ()

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        group, weight, gradient = self._groups[index], self.parameters[index], self._gradient(index, gradient)
        if not (momentum := number("momentum", group["momentum"], at_least=0)):
            ops.apply_gradient_descent(weight, rate, gradient)
            return
        if group["dampening"]:
            gradient = gradient * ops.where(self._step() == 1, 1.0, 1 - group["dampening"])
        ops.apply_momentum(
            weight, self._kept("momentum_buf", "momentum")[index], rate, gradient, momentum, group["nesterov"]
        )


class Adam(_Optimizer):
    _decay_is_penalty = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize
        )
        self.exp_avg, self.exp_avg_sq = self._state("exp_avg"), self._state("exp_avg_sq")
        has_maxima = any(group["amsgrad"] for group in self.param_groups)
        self.max_exp_avg_sq = self._state("max_exp_avg_sq") if has_maxima else ()

    def _update(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        group, weight = self._groups[index], self.parameters[index]
        gradient = self._gradient(index, gradient, self._decay_is_penalty)
        betas = [number("betas", beta, at_least=0, below=1) for beta in group["betas"]]
        mean = ops.assign(self.exp_avg[index], running_mean(self.exp_avg[index], gradient, betas[0]))
        square = ops.assign(
            self.exp_avg_sq[index], running_mean(self.exp_avg_sq[index], gradient.square(), betas[1])
        )
        if group["amsgrad"]:
            largest = self._kept("max_exp_avg_sq", "amsgrad")[index]
            square = ops.assign(largest, ops.maximum(largest, square))
        # The bias corrections go into the scalars, so they cost nothing for each element.
        first, second = (-ops.expm1(self._step() * math.log(beta)) if beta else Tensor(1.0) for beta in betas)
        step = mean / (square.sqrt() + group["eps"] * second.sqrt()) * (second.sqrt() / first)
        decay = 0 if self._decay_is_penalty else group["weight_decay"]
        ops.apply_gradient_descent(weight, rate, step + decay * weight if decay else step)


class AdamW(Adam):
    _decay_is_penalty = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)


FusedAdamW = AdamW
