"""The kinds of pretrained model: what each one's config.json means, and what its files call the tensors.

A key that changes what transformers computes is a field of its family, with transformers' default, or a switch in
`only`. Where only some of a field's values are implemented, they are its type, so that any other is refused by the
key's name. The tests record which keys transformers reads, and fail on one that isn't accounted for.
"""

from typing import Any

from .base import Family
from .dense import Gemma2, Gemma3, LlamaFamily, Mistral, Phi3, Qwen2, Qwen3, SmolLM3
from .gpt2 import GPT2
from .resnets import TimmResNet, TransformersResNet
from .sparse import Mixtral, Qwen3Moe

BY_MODEL_TYPE: dict[str, type[Family]] = {
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gpt2": GPT2,
    "llama": LlamaFamily,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "resnet": TransformersResNet,
    "smollm3": SmolLM3,
}


def family_of(config: dict[str, Any]) -> Family:
    """Raises ValueError, with the key, for a config that asks for what isn't implemented."""
    kind = config.get("model_type")
    family = BY_MODEL_TYPE.get(str(kind), TimmResNet if "architecture" in config else None)
    if kind == "gemma3":
        raise ValueError(
            "model_type is 'gemma3', which reads images too. To use its text model, load it in transformers, and "
            "save its .model.language_model and its tokenizer into one folder with save_pretrained(DIR)."
        )
    if family is None:
        raise ValueError(f"model_type is {kind!r}, and autopar has: {', '.join(BY_MODEL_TYPE)}")
    return family.of(config)
