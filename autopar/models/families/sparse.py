"""The Llama-like families whose MLPs are mixtures of experts."""

import re
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta

from ..naming import unstacked
from .base import NotNegative, Positive, Size
from .decoder import DecoderFamily
from .dense import biases

Count = Annotated[int, Meta(ge=1, le=4096)]


class SparseFamily(DecoderFamily):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    router_aux_loss_coef: NotNegative = 0.001
    output_router_logits: bool = False
    """Only with this does transformers add the balancing loss."""

    reads_layer_types: ClassVar[bool] = False

    def options(self) -> dict[str, Any]:
        return {
            "experts": self.num_local_experts,
            "top_k": self.num_experts_per_tok,
            "balancing_weight": self.router_aux_loss_coef if self.output_router_logits else 0.0,
        }

    def respelled(self, name: str, tensor: np.ndarray) -> dict[str, np.ndarray]:
        """Files hold a tensor for each expert, unless they are a copy of the stacks that transformers computes with."""
        found = re.fullmatch(r".*layers\.(\d+)\.mlp\.(?:gate\.weight|experts\.(gate_up|down)_proj)", name)
        if not found or tensor.ndim != (3 if found[2] else 2):
            return super().respelled(name, tensor)
        paths = found[2].split("_") if found[2] else ["router.weight"]
        names = [self.stored_name(f"blocks.{found[1]}.mlp.{path}") for path in paths]
        return dict(unstacked(zip(names, np.array_split(tensor, len(names), 1), strict=True)))


class Mixtral(SparseFamily):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6

    aliases: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts"}
    only: ClassVar[dict[str, Any]] = {"router_jitter_noise": 0}
    renamings: ClassVar[dict[str, Any]] = DecoderFamily.renamings | {
        r"\.mlp\.": ".block_sparse_moe.",
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
    }


class Qwen3Moe(SparseFamily):
    num_key_value_heads: Size | None = 4
    num_experts_per_tok: Count = 8
    num_experts: Count = 128
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] | None = None
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: int | None = 4096

    aliases: ClassVar[dict[str, str]] = {"num_local_experts": "num_experts"}

    def options(self) -> dict[str, Any]:
        step, dense = self.decoder_sparse_step, self.mlp_only_layers or ()
        is_sparse = [(x + 1) % step == 0 and x not in dense for x in range(self.num_hidden_layers)]
        return super().options() | {
            "experts": [self.num_experts * has_them for has_them in is_sparse],
            "expert_width": self.moe_intermediate_size,
            "normalize_top_k": self.norm_topk_prob,
            "biases": biases(self.attention_bias),
            "qk_norm": True,
        }

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None
