"""GPT-2's config and names."""

from typing import Any, ClassVar

from ... import nn
from ...common.dtype import Type
from ..gpt import GPT
from .base import Activation, Depth, Family, Positive, Share, Size, our_activation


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
    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    only: ClassVar[dict[str, Any]] = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
        "sliding_window": None,
        "layer_types": None,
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
            activation=our_activation(self.activation_function),
            tie_embeddings=self.tie_word_embeddings,
            gpt2_layout=True,
            dtype=dtype,
        )
