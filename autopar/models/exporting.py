"""Writing a language model in Hugging Face's format."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ..common.stored import UNSEALED, seal
from .families import family_of
from .families.gpt2 import GPT2
from .gpt import GPT
from .llama import Llama
from .naming import Named, unstacked
from .pretrained import INDEX, WEIGHTS


def config_of(model: GPT | Llama) -> dict[str, Any]:
    """The config.json of a model built from its sizes alone: with the usual activation, and no biases or scaling."""
    block, (vocabulary, width) = model.blocks[0], model.tokens.embedding_table.shape
    shared: dict[str, Any] = {"vocab_size": vocabulary, "tie_word_embeddings": model.head is None}
    if isinstance(model, GPT):
        return shared | {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "n_positions": model.context,
            "n_layer": len(model.blocks),
            "n_embd": width,
            "n_head": block.attention.heads,
            "n_inner": block.expand.out_channels,
            "layer_norm_epsilon": model.norm.epsilon,
            "resid_pdrop": block.dropout.p,
            "attn_pdrop": block.attention.dropout,
            "embd_pdrop": model.dropout.p,
        }
    if model.experts:
        shared |= {
            "model_type": "mixtral",
            "architectures": ["MixtralForCausalLM"],
            "num_local_experts": model.experts,
            "num_experts_per_tok": model.top_k,
            "router_aux_loss_coef": model.balancing_weight,
            "intermediate_size": block.mlp.up.shape[1],
        }
    else:
        shared |= {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "intermediate_size": block.mlp.up.out_channels,
        }
    return shared | {
        "max_position_embeddings": model.context,
        "num_hidden_layers": len(model.blocks),
        "hidden_size": width,
        "num_attention_heads": width // model.head_width,
        "num_key_value_heads": block.attention.kv_heads,
        "rms_norm_eps": model.norm.eps,
        "rope_theta": model.rotary_base,
    }


def stored_weights(model: GPT | Llama) -> Iterator[Named]:
    """The weights of such a model, with the names and shapes of its family's files."""
    parameters, family = dict(model.parameters_and_names()), family_of(config_of(model))
    for path, parameter in parameters.items():
        array = parameter.asnumpy()
        if isinstance(model, Llama):
            yield family.stored_name(path), array
        elif ".query." in path:
            others = [parameters[path.replace("query", part)].asnumpy() for part in ("key", "value")]
            yield (
                GPT2.stored_name(path.replace("query", "query_key_value")),
                np.concatenate([array, *others]).T,
            )
        elif ".key." not in path and ".value." not in path:
            yield GPT2.stored_name(path), array.T if path.startswith("blocks") else array


def write_config(folder: Path, config: dict[str, Any], dtype: str) -> None:
    """Write the config.json for weights of this dtype, without the keys that name files of the original folder."""
    kept = {key: value for key, value in config.items() if key not in ("transformers_weights", "auto_map")}
    # Readers take their precision from here, under one name or the other.
    kept |= dict.fromkeys(["dtype", "torch_dtype"], dtype)
    (folder / "config.json").write_text(json.dumps(kept, indent=2) + "\n")


def _parts(weights: Iterable[Named], most_bytes: int) -> Iterator[dict[str, np.ndarray]]:
    part: dict[str, np.ndarray] = {}
    for name, array in weights:
        if part and sum(each.nbytes for each in part.values()) + array.nbytes > most_bytes:
            yield part
            part.clear()
        part[name] = np.ascontiguousarray(array)
    yield part


def write_weights(folder: Path, weights: Iterable[Named], file_bytes: int = 2**31) -> None:
    """Write safetensors shards beside the folder's config.json. Only one file's worth is in memory at a time."""
    names, total = [], 0
    for index, part in enumerate(_parts(unstacked(weights), file_bytes)):
        try:
            safetensors.numpy.save_file(part, folder / f"{index}.part", UNSEALED)
        except safetensors.SafetensorError as error:
            raise OSError(f"the weights can't be written: {error}") from None
        shutil.copymode(folder / "config.json", folder / f"{index}.part")  # the library's are private
        seal(folder / f"{index}.part")
        names.append(list(part))
        total += sum(array.nbytes for array in part.values())
    weight_map: dict[str, str] = {}
    for index, held in enumerate(names):
        file = f"model-{index + 1:05}-of-{len(names):05}.safetensors" if names[1:] else WEIGHTS
        (folder / f"{index}.part").rename(folder / file)
        weight_map |= dict.fromkeys(held, file)
    if names[1:]:
        (folder / INDEX).write_text(
            json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2)
        )
