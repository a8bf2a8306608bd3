"""Small random checkpoints of each family, and what transformers computes from them."""

import copy
import json

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file

SIZES = {
    "vocab_size": 37,
    "max_position_embeddings": 48,
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 3,
    "bos_token_id": 1,
    "eos_token_id": None,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [1.5, 4.0, 9.0]}
_OWN = {
    "llama": {"rope_theta": 30.0, "rope_scaling": YARN},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1, "rope_scaling": YARN},
    "qwen3": {"head_dim": 6, "tie_word_embeddings": True},
    "gemma2": {
        "head_dim": 6,
        "sliding_window": 4,
        "query_pre_attn_scalar": 3,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": {
        "head_dim": 6,
        "sliding_window": 4,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 20.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {
        "sliding_window": 7,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 6,
        "rope_scaling": LONGROPE,
        "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
    },
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 4},
    "mixtral": {"num_local_experts": 4, "sliding_window": 4, "output_router_logits": True},
    "qwen3_moe": {
        "num_hidden_layers": 3,
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 4,
        "mlp_only_layers": [1],
        "output_router_logits": True,
        "router_aux_loss_coef": 0.5,
    },
}
CONFIGS = {kind: {"model_type": kind} | SIZES | own for kind, own in _OWN.items()}
"""With the keys that published models have, which are older than those that transformers now writes."""

IDS = np.random.default_rng(0).integers(0, 37, (4, 10))
IDS[:, 2] = SIZES["pad_token_id"]


def save(folder, config, **options):
    torch.manual_seed(0)
    known = transformers.AutoConfig.for_model(**copy.deepcopy(config) | {"auto_map": {}})
    model = transformers.AutoModelForCausalLM.from_config(known)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, 0.7 if "norm" in name else 0, 0.2)
    model.save_pretrained(folder, **options)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=False, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def logits_of(model, ids=IDS):
    return model(torch.tensor(ids), use_cache=False).logits.detach().numpy()


def loss_and_gradients(folder):
    """The gradients have the files' names, since transformers saves them as it would weights."""
    model, ids = load(folder), torch.tensor(IDS)
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(folder / "gradients")
    return loss.item(), load_file(folder / "gradients" / "model.safetensors")
