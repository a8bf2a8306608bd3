"""The Llama-like families without experts. Each has its own keys and defaults, and the options that they set."""

import math
from typing import Any, ClassVar

from .base import Activation, Positive, Share, Size, our_activation
from .decoder import DecoderFamily
from .rope import RopeConfig


def biases(in_attention: bool, in_mlp: bool = False) -> list[str]:
    return ["query", "key", "value", "output"] * in_attention + ["gate", "up", "down"] * in_mlp


class LlamaFamily(DecoderFamily):
    max_position_embeddings: Size = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    reads_layer_types: ClassVar[bool] = False

    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"biases": biases(self.attention_bias, self.mlp_bias)}
        # transformers keeps to a Llama's window only in generating. Up to that length, it hides nothing.
        if self.sliding_window:
            options["context"] = min(self.sliding_window, self.max_position_embeddings)
        return options


class Mistral(DecoderFamily):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096


class Qwen2(DecoderFamily):
    num_key_value_heads: Size | None = 32
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28

    def options(self) -> dict[str, Any]:
        return {"biases": ["query", "key", "value"]}

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def slides(self, layer: int) -> bool:
        return self.window() is not None and layer >= self.max_window_layers


class Qwen3(Qwen2):
    head_dim: Size | None = 128
    attention_bias: bool = False

    def options(self) -> dict[str, Any]:
        return {"biases": biases(self.attention_bias), "qk_norm": True}


class SmolLM3(DecoderFamily):
    num_key_value_heads: Size | None = 4
    rope_theta: Positive = 2e6
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 128004
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    no_rope_layers: tuple[int, ...] | None = None
    """Despite its name, 1 for each layer that has rotary positions."""
    no_rope_layer_interval: Size = 4

    def options(self) -> dict[str, Any]:
        return {"biases": biases(self.attention_bias, self.mlp_bias)}

    def rotates(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval != 0
        if layer >= len(self.no_rope_layers):
            raise ValueError("no_rope_layers should have an entry for each layer")
        return self.no_rope_layers[layer] != 0

    def slides(self, layer: int) -> bool:
        return self.use_sliding_window and self.sliding_window is not None and not self.rotates(layer)

    def rope(self, layer: int, slides: bool) -> RopeConfig | None:
        return super().rope(layer, slides) if self.rotates(layer) else None


class Phi3(DecoderFamily):
    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size | None = 4096
    rms_norm_eps: Positive = 1e-5
    pad_token_id: int | None = 32000
    resid_pdrop: Share = 0.0

    upstreamed: ClassVar[str | None] = "modeling_phi3.Phi3ForCausalLM"
    reads_layer_types: ClassVar[bool] = False
    rotates_partly: ClassVar[bool] = True

    def options(self) -> dict[str, Any]:
        return {"fused": True, "dropout": self.resid_pdrop}

    def rope_in(self, table: dict[str, Any], key: str) -> RopeConfig:
        is_longrope = table.get("rope_type", table.get("type")) in ("su", "yarn")  # its earlier names here
        return super().rope_in(table | {"rope_type": "longrope"} if is_longrope else table, key)


class Gemma2(DecoderFamily):
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 8192
    sliding_window: Size | None = 4096
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0
    hidden_activation: Activation = "gelu_pytorch_tanh"
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256.0
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0

    only: ClassVar[dict[str, Any]] = {"use_bidirectional_attention": False}
    renamings: ClassVar[dict[str, Any]] = DecoderFamily.renamings | {
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }

    def options(self) -> dict[str, Any]:
        return {
            "activation": our_activation(self.hidden_activation),
            "biases": biases(self.attention_bias),
            "output_norms": True,
            "zero_centered_norms": True,
            "embedding_scale": math.sqrt(self.hidden_size),
            "attention_scale": self.query_pre_attn_scalar**-0.5,
            "attention_softcap": self.attn_logit_softcapping,
            "logit_softcap": self.final_logit_softcapping,
        }

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0


class Gemma3(Gemma2):
    max_position_embeddings: Size = 131072
    rope_theta: Positive = 1e6
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    rope_local_base_freq: Positive = 1e4
    sliding_window_pattern: Size = 6

    only: ClassVar[dict[str, Any]] = Gemma2.only | {"attn_logit_softcapping": None}

    def options(self) -> dict[str, Any]:
        return super().options() | {"qk_norm": True}

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rope(self, layer: int, slides: bool) -> RopeConfig | None:
        """Each type of layer has its own table, and `rope_scaling` is added to that of the full ones."""
        tables, kind = self.rope_parameters or {}, "sliding_attention" if slides else "full_attention"
        if not all(key.endswith("_attention") and isinstance(x, dict | None) for key, x in tables.items()):
            raise ValueError("rope_parameters should hold a table for full_attention and sliding_attention")
        table = {"rope_type": "default"} if tables.get(kind) is None else tables[kind]
        scaling = {} if slides else self.rope_scaling or {}
        base = {"rope_theta": self.rope_local_base_freq if slides else self.rope_theta}
        key = "rope_scaling" if scaling else f"rope_parameters.{kind}"
        return self.rope_in(
            base | table | scaling | {"truncate": True}, key
        )  # as transformers always does here
