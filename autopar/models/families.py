"""The kinds of pretrained model: what each one's config.json means, and what its files call the tensors.

A key that changes what a model computes is a field here. Where only some of its values are implemented, they are
its type, so that any other is refused by the key's name.
"""

import math
import re
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from .. import nn
from ..common.dtype import Type
from .gpt import GPT
from .llama import Llama, rope_frequencies
from .resnet import ResNet

Size = Annotated[int, Meta(ge=1, le=2**24)]
Depth = Annotated[int, Meta(ge=1, le=4096)]
Positive = Annotated[float, Meta(gt=0, le=1e38)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Activation = Literal["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish"]

_OUR_ACTIVATIONS = {"swish": "silu"} | dict.fromkeys(
    ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh"
)
_LEAVES = {
    r"\.(gamma|embedding_table)$": ".weight",
    r"\.beta$": ".bias",
    r"\.moving_mean$": ".running_mean",
    r"\.moving_variance$": ".running_var",
    r"^head\.": "lm_head.",
}


class Family(msgspec.Struct, kw_only=True):
    renamings: ClassVar[dict[str, Any]]
    """Substitutions, applied in order, from a Parameter's path in our Cell to its name in the files."""
    buffers: ClassVar[str] = r".*\.num_batches_tracked"
    """A pattern for the tensors in the files that aren't weights."""
    prefix: ClassVar[str] = ""
    """The prefix that a file's names lack if the model was saved without its output layer."""
    only: ClassVar[dict[str, Any]] = {"quantization_config": None, "pruned_heads": {}, "auto_map": {}}
    """Switches that may have this one value, or null."""

    def build(self, dtype: Type, dropout: float | None) -> nn.Cell:
        raise NotImplementedError

    @classmethod
    def stored_name(cls, path: str) -> str:
        for pattern, replacement in (cls.renamings | _LEAVES).items():
            path = re.sub(pattern, replacement, path)
        return path


class GPT2(Family):
    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_layer: Depth = 12
    n_embd: Size = 768
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: Activation = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    resid_pdrop: Share = 0.1
    attn_pdrop: Share = 0.1
    embd_pdrop: Share = 0.1
    tie_word_embeddings: bool = True

    prefix: ClassVar[str] = "transformer."
    buffers: ClassVar[str] = r".*\.attn\.(bias|masked_bias)"
    only: ClassVar[dict[str, Any]] = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }
    renamings: ClassVar[dict[str, Any]] = {
        "^tokens": "transformer.wte",
        "^positions": "transformer.wpe",
        "^blocks": "transformer.h",
        "^norm": "transformer.ln_f",
        "attention_norm": "ln_1",
        "mlp_norm": "ln_2",
        "attention.query_key_value": "attn.c_attn",
        "attention.output": "attn.c_proj",
        "expand": "mlp.c_fc",
        "project": "mlp.c_proj",
    }

    def build(self, dtype: Type, dropout: float | None) -> nn.Cell:
        return GPT(
            vocabulary=self.vocab_size,
            context=self.n_positions,
            layers=self.n_layer,
            width=self.n_embd,
            heads=self.n_head,
            mlp_width=self.n_inner,
            dropout=self.resid_pdrop if dropout is None else dropout,
            attention_dropout=self.attn_pdrop if dropout is None else dropout,
            embedding_dropout=self.embd_pdrop if dropout is None else dropout,
            epsilon=self.layer_norm_epsilon,
            activation=_OUR_ACTIVATIONS.get(self.activation_function, self.activation_function),
            tie_embeddings=self.tie_word_embeddings,
            gpt2_layout=True,
            dtype=dtype,
        )


class RopeConfig(msgspec.Struct):
    rope_type: Literal["default", "linear", "llama3"] | None = None
    type: Literal["default", "linear", "llama3"] = "default"
    """The older name of `rope_type`."""
    rope_theta: Positive | None = None
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Size | None = None
    partial_rotary_factor: Annotated[float, Meta(ge=1, le=1)] = 1.0

    def scaling(self, rate: float, context: int) -> float:
        kind = self.rope_type or self.type
        if kind != "llama3":
            return self.factor if kind == "linear" else 1.0
        # Llama 3's RoPE scaling: high frequencies are kept, low ones take the whole factor, and the rest are
        # interpolated.
        turns = (self.original_max_position_embeddings or context) * rate / math.tau
        low, high = self.low_freq_factor, self.high_freq_factor
        kept = 1.0 if turns >= high else 0.0 if turns <= low else (turns - low) / (high - low)
        return 1 / (kept + (1 - kept) / self.factor)


class LlamaFamily(Family):
    vocab_size: Size
    num_hidden_layers: Depth
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    sliding_window: Size | None = None
    hidden_act: Activation = "silu"
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    rope_scaling: RopeConfig | None = None
    rope_parameters: RopeConfig | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_dropout: Share = 0.0
    tie_word_embeddings: bool = False

    prefix: ClassVar[str] = "model."
    buffers: ClassVar[str] = r".*rotary_emb\.inv_freq"
    only: ClassVar[dict[str, Any]] = {"rope_interleaved": False, "partial_rotary_factor": 1}
    renamings: ClassVar[dict[str, Any]] = {
        "^tokens": "model.embed_tokens",
        "^blocks": "model.layers",
        "^norm": "model.norm",
        "attention_norm": "input_layernorm",
        r"attention\.([qkvo])[a-z]+": r"self_attn.\1_proj",
        "mlp_norm": "post_attention_layernorm",
        r"mlp\.([a-z]+)": r"mlp.\1_proj",
    }

    def build(self, dtype: Type, dropout: float | None) -> nn.Cell:
        rotary, context = (
            self.rope_scaling or self.rope_parameters or RopeConfig(),
            self.max_position_embeddings,
        )
        base = rotary.rope_theta or self.rope_theta
        head_width = self.head_dim or self.hidden_size // self.num_attention_heads
        return Llama(
            vocabulary=self.vocab_size,
            context=min(context, self.sliding_window or context),  # up to there, a window hides nothing
            layers=self.num_hidden_layers,
            width=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_width=head_width,
            mlp_width=self.intermediate_size,
            rotary_base=base,
            rotary_slowing=[rotary.scaling(rate, context) for rate in rope_frequencies(base, head_width)],
            epsilon=self.rms_norm_eps,
            activation=_OUR_ACTIVATIONS.get(self.hidden_act, self.hidden_act),
            biases=["query", "key", "value", "output"] * self.attention_bias
            + ["gate", "up", "down"] * self.mlp_bias,
            attention_dropout=self.attention_dropout if dropout is None else dropout,
            tie_embeddings=self.tie_word_embeddings,
            dtype=dtype,
        )


class TransformersResNet(Family):
    depths: tuple[Depth, ...] = (3, 4, 6, 3)
    hidden_sizes: tuple[Size, ...] = (256, 512, 1024, 2048)
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    embedding_size: Size = 64
    num_channels: Size = 3
    id2label: dict[str, Any] = {}

    only: ClassVar[dict[str, Any]] = {
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    }
    renamings: ClassVar[dict[str, Any]] = {
        "^stem": "resnet.embedder.embedder",
        r"\.layers\.": ".layer.",
        r"^stages\.(\d+)": r"resnet.encoder.stages.\1.layers",
        r"\.norm\.": ".normalization.",
        "^fc": "classifier.1",
    }

    def build(self, dtype: Type, dropout: float | None) -> nn.Cell:
        return ResNet(
            classes=len(self.id2label) or 2,  # a config leaves out the labels of two classes
            depths=self.depths,
            widths=self.hidden_sizes,
            bottleneck=self.layer_type == "bottleneck",
            channels=self.num_channels,
            stem_width=self.embedding_size,
            dtype=dtype,
        )


class TimmResNet(Family):
    architecture: Literal["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"]
    num_classes: Size = 1000

    only: ClassVar[dict[str, Any]] = {"global_pool": "avg", "model_args": {}}
    renamings: ClassVar[dict[str, Any]] = {
        "^stem": "layers.0",
        r"^stages\.(\d+)": lambda found: f"layer{int(found[1]) + 1}",
        r"layers\.(\d)\.convolution": lambda found: f"conv{int(found[1]) + 1}",
        r"layers\.(\d)\.norm": lambda found: f"bn{int(found[1]) + 1}",
        "shortcut.convolution": "downsample.0",
        "shortcut.norm": "downsample.1",
    }

    def build(self, dtype: Type, dropout: float | None) -> nn.Cell:
        layers = int(self.architecture.removeprefix("resnet"))
        depths = {18: (2, 2, 2, 2), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}.get(layers, (3, 4, 6, 3))
        widths = [(256 if layers >= 50 else 64) << stage for stage in range(4)]
        return ResNet(
            classes=self.num_classes, depths=depths, widths=widths, bottleneck=layers >= 50, dtype=dtype
        )


_BY_MODEL_TYPE: dict[str, type[Family]] = {
    "gpt2": GPT2,
    "llama": LlamaFamily,
    "mistral": LlamaFamily,
    "resnet": TransformersResNet,
}


def family_of(config: dict[str, Any]) -> Family:
    """Raises ValueError, with the key, for a config that asks for what isn't implemented."""
    kind = config.get("model_type")
    family = _BY_MODEL_TYPE.get(str(kind), TimmResNet if "architecture" in config else None)
    if family is None:
        raise ValueError(f"model_type is {kind!r}, and autopar has: {', '.join(_BY_MODEL_TYPE)}")
    if kind == "mistral":
        config = {"sliding_window": 4096, "num_key_value_heads": 8} | config
    for key, allowed in (Family.only | family.only).items():
        if config.get(key) not in (None, allowed):
            raise ValueError(f"{key} is {config[key]!r}, which autopar doesn't implement")
    try:
        return msgspec.convert(config, family)
    except msgspec.ValidationError as error:
        reason, _, key = str(error).partition(" - at `$.")
        reason = re.sub("^Invalid enum value", "autopar doesn't implement", reason).replace("`", "'")
        raise ValueError(": ".join(filter(None, [key.rstrip("`"), reason]))) from None
