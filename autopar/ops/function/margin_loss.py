"""Losses with a margin. A `target` is 1 or -1."""

from ...common.tensor import Tensor
from .._base import op
from .activation import log1p_exp, relu
from .elementwise import minimum, where
from .loss import reduced
from .statistics import cosine_similarity, vector_norm

__all__ = [
    "cosine_embedding_loss", "hinge_embedding_loss", "margin_ranking_loss", "soft_margin_loss",
    "triplet_margin_loss",
]  # fmt: skip


@op
def soft_margin_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return reduced(log1p_exp(-input * target), reduction)


@op
def hinge_embedding_loss(
    inputs: Tensor, targets: Tensor, margin: float = 1.0, reduction: str = "mean"
) -> Tensor:
    return reduced(where(targets == 1, inputs, relu(margin - inputs)), reduction)


@op
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: str = "mean"
) -> Tensor:
    return reduced(relu(margin - target * (input1 - input2)), reduction)


@op
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: str = "mean"
) -> Tensor:
    cosine = cosine_similarity(input1, input2, -1)
    return reduced(where(target == 1, 1 - cosine, relu(cosine - margin)), reduction)


@op
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    def distance(x: Tensor, y: Tensor) -> Tensor:
        return vector_norm(x - y + eps, p, -1)

    far = distance(anchor, negative)
    far = minimum(far, distance(positive, negative)) if swap else far
    return reduced(relu(margin + distance(anchor, positive) - far), reduction)
