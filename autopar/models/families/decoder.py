"""The keys that the configs of all Llama-like families have, and the `Llama` that they describe."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from ... import nn
from ...common.dtype import Type
from ..llama import Llama
from .base import Activation, Depth, Family, Positive, Share, Size, converted, our_activation
from .rope import RopeConfig


class DecoderFamily(Family, kw_only=True):
    vocab_size: Size
    num_hidden_layers: Depth
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 32768
    original_max_position_embeddings: Size | None = None
    sliding_window: Size | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    hidden_act: Activation = "silu"
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: Positive | None = None
    attention_dropout: Share | None = 0.0
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None

    prefix: ClassVar[str] = "model."
    buffers: ClassVar[str] = r".*rotary_emb\.inv_freq"
    only: ClassVar[dict[str, Any]] = {"rope_interleaved": False}
    renamings: ClassVar[dict[str, Any]] = {
        "^tokens": "model.embed_tokens",
        "^blocks": "model.layers",
        "^norm": "model.norm",
        "attention_norm": "input_layernorm",
        r"attention\.([qk])[a-z]+_norm": r"self_attn.\1_norm",
        r"attention\.query_key_value": "self_attn.qkv_proj",
        r"attention\.([qkvo])[a-z]+": r"self_attn.\1_proj",
        "mlp_norm": "post_attention_layernorm",
        r"mlp\.(gate_up|gate|up|down)\.": r"mlp.\1_proj.",
        r"mlp\.(gate|up|down)$": r"mlp.experts.\1_proj.weight",
        r"mlp\.router": "mlp.gate",
    }
    reads_layer_types: ClassVar[bool] = True
    rotates_partly: ClassVar[bool] = False

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        family = super().of(config)
        family.ropes()  # so that a fault is found before the weights are downloaded
        return family

    def options(self) -> dict[str, Any]:
        """The arguments of `Llama` that are particular to the family."""
        return {}

    def window(self) -> int | None:
        return self.sliding_window

    def slides(self, layer: int) -> bool:
        """Whether the layer has the window, unless `layer_types` says."""
        return self.window() is not None

    def rope(self, layer: int, slides: bool) -> RopeConfig | None:
        key = "rope_scaling" if self.rope_scaling else "rope_parameters"
        table = {"rope_theta": self.rope_theta} | (getattr(self, key) or {})
        if self.original_max_position_embeddings:
            table["original_max_position_embeddings"] = self.original_max_position_embeddings
        return self.rope_in(table, key)

    def rope_in(self, table: dict[str, Any], key: str) -> RopeConfig:
        table = {"rope_type": table.get("type", "default")} | table
        table.pop("type", None)
        table.setdefault("partial_rotary_factor", self.partial_rotary_factor or 1.0)
        rope = converted(table, RopeConfig, key)
        if rope.partial_rotary_factor != 1 and not self.rotates_partly:
            raise ValueError("partial_rotary_factor should be 1, since this family rotates whole heads")
        return rope

    def windows(self) -> Sequence[int | None]:
        usual = [self.slides(layer) for layer in range(self.num_hidden_layers)]
        given = usual if self.layer_types is None else [x == "sliding_attention" for x in self.layer_types]
        if len(given) != len(usual):
            raise ValueError(f"layer_types has {len(given)} entries, but num_hidden_layers is {len(usual)}")
        if given != usual and not self.reads_layer_types:
            raise ValueError("layer_types disagrees with sliding_window, which decides in this family")
        if any(given) and self.window() is None:
            raise ValueError("layer_types has sliding layers, but sliding_window is null or not in use")
        return [self.window() if slides else None for slides in given]

    def ropes(self) -> list[RopeConfig | None]:
        return [self.rope(layer, window is not None) for layer, window in enumerate(self.windows())]

    def build(self, dtype: Type, dropout: float | None) -> nn.Cell:
        head_width = self.head_dim or self.hidden_size // self.num_attention_heads
        declared, ropes, padding = self.max_position_embeddings, self.ropes(), self.pad_token_id
        is_token = padding is not None and -self.vocab_size <= padding < self.vocab_size
        options: dict[str, Any] = {
            "context": max((rope.context(declared) for rope in ropes if rope), default=declared),
            "activation": our_activation(self.hidden_act),
            "attention_dropout": self.attention_dropout or 0.0,
        } | self.options()
        if dropout is not None:
            options |= dict.fromkeys(options.keys() & {"dropout", "attention_dropout"}, dropout)
        return Llama(
            vocabulary=self.vocab_size,
            layers=self.num_hidden_layers,
            width=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_width=head_width,
            mlp_width=self.intermediate_size,
            window=self.windows(),
            rotary=[rope.rotary(head_width, declared) if rope else None for rope in ropes],
            epsilon=self.rms_norm_eps,
            tie_embeddings=self.tie_word_embeddings,
            padding_token=(padding or 0) % self.vocab_size if is_token else None,
            dtype=dtype,
            **options,
        )
