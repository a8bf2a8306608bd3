"""The sparse mixture of experts, and its balancing loss."""

from typing import Any

from ... import ops
from ...common.dtype import Type, float32, int32
from ...common.initializer import Uniform, for_stack
from ...common.tensor import Tensor
from ...engine.ir.primitives.expert_kernels import ACTIVATIONS
from ...engine.ir.primitives.experts import Experts
from ...engine.ir.types import ShapeError
from ...ops._base import call_as, lift, op
from ...ops._settings import at_least, choice, typed
from ...ops.function._operands import like, require_ndim, widened
from ..cell import Cell
from ._weights import weight_of
from .basic import Dense

__all__ = ["MixtureOfExperts", "balancing_loss"]


class MixtureOfExperts(Cell):
    """A top-k mixture of gated MLPs, as in Mixtral. No token is dropped, and only its chosen experts compute.

    A softmax of `router` gives each token's probabilities. Its `top_k` likeliest experts are weighted by theirs,
    which `normalize` scales to add up to 1. `gate`, `up` and `down` stack the experts' weights, each laid out as a
    Dense's, and start as those do. `activation` is "silu", "gelu", "gelu_tanh" or "relu".

    `layer(x, mask=None)` takes `[batch, ..., width]`, and returns a result of that shape and the load, `[batch, 2,
    experts]`: how many of each row's tokens chose each expert, and the sum of their probabilities. Tokens whose
    `mask` is 0 are left out of it. Add up the layers' loads for `balancing_loss`.
    """

    def __init__(
        self,
        width: int,
        expert_width: int,
        experts: int,
        top_k: int,
        *,
        normalize: bool = True,
        activation: str = "silu",
        weight_init: Any = None,
        down_init: Any = None,
        router_init: Any = None,
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        self.width, self.expert_width = at_least("width", width), at_least("expert_width", expert_width)
        self.experts, self.top_k = at_least("experts", experts), at_least("top_k", top_k)
        if top_k > experts:
            raise ValueError(f"'top_k' should be at most 'experts', but got {top_k} and {experts}")
        self.normalize = typed("normalize", normalize, bool)
        self.activation = choice("activation", activation, ACTIVATIONS)
        self.router = Dense(width, experts, router_init, has_bias=False, dtype=dtype)

        def stack(init: Any, outputs: int, inputs: int) -> Tensor:
            each = Uniform(inputs**-0.5) if init is None else for_stack(init, (outputs, inputs))
            return weight_of(each, (experts, outputs, inputs), dtype)

        self.gate = stack(weight_init, expert_width, width)
        self.up = stack(weight_init, expert_width, width)
        self.down = stack(down_init, width, expert_width)

    def construct(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        call_as("MixtureOfExperts", self._check, x, mask)
        probabilities = ops.softmax(widened(self.router(x)), -1)
        shares, choices = ops.topk(probabilities, self.top_k)
        if self.normalize:
            shares = shares / shares.sum(-1, keepdims=True)
        weights = [like(weight, x) for weight in (self.gate, self.up, self.down)]
        y = call_as("Experts", lift, Experts(self.activation), x, choices, shares, *weights)
        return y, self._load(probabilities, choices, mask)

    def _check(self, x: Tensor, mask: Tensor | None) -> None:
        if x.ndim < 2 or x.shape[-1] != self.width:
            raise ShapeError(f"the input should be [batch, ..., {self.width}], but has shape {x.shape}")
        if mask is not None and mask.shape != x.shape[:-1]:
            raise ShapeError(f"'mask' should have shape {x.shape[:-1]}, but has shape {mask.shape}")

    def _load(self, probabilities: Tensor, choices: Tensor, mask: Tensor | None) -> Tensor:
        is_chosen = choices.unsqueeze(-1) == ops.arange(self.experts, dtype=int32)
        load = ops.stack([is_chosen.astype(probabilities.dtype).sum(-2), probabilities], -2)
        if mask is not None:
            load = ops.where(mask.reshape(*mask.shape, 1, 1) != 0, load, 0.0)
        return load.sum(tuple(range(1, load.ndim - 2))) if load.ndim > 3 else load

    def extend_repr(self) -> str:
        return f"width={self.width}, expert_width={self.expert_width}, experts={self.experts}, top_k={self.top_k}"


@op
def balancing_loss(load: Tensor, groups: int = 1) -> Tensor:
    """The auxiliary loss of transformers' Mixtral, from the sum of the loads that `MixtureOfExperts` layers return.

    It is `experts * sum(f * p)`, where `f` is the fraction of all layers' tokens that chose an expert, and `p` is its
    mean probability. Even routing gives `top_k`. With `groups`, it is the mean loss of that many equal parts of the
    batch. Make that a multiple of `grad_accumulation_step`, since a micro-batch can't wait for the others' counts.
    """
    require_ndim("load", load, 3)
    batch, rows, experts = load.shape
    if rows != 2:
        raise ShapeError(f"'load' should be [batch, 2, experts], but has shape {load.shape}")
    if batch % at_least("groups", groups):
        raise ValueError(f"'groups' should divide the batch, but got {groups} and {batch}")
    totals = load.reshape(groups, batch // groups, rows, experts).sum(1)
    counts, probabilities = totals[:, 0], totals[:, 1]
    # Each token's probabilities add up to 1. A group without tokens has no loss.
    tokens = ops.maximum(ops.stop_gradient(probabilities).sum(-1, keepdims=True), 0.5)
    return (counts / tokens * (probabilities / tokens)).sum() * (experts / groups)
