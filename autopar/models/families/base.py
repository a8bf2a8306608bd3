"""What all families share: reading a config.json into one, and naming a Parameter as its files do."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import msgspec
import numpy as np
from msgspec import Meta

from ... import nn
from ...common.dtype import Type

T = TypeVar("T")
Size = Annotated[int, Meta(ge=1, le=2**24)]
Depth = Annotated[int, Meta(ge=1, le=4096)]
Positive = Annotated[float, Meta(gt=0, le=1e38)]
NotNegative = Annotated[float, Meta(ge=0, le=1e38)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Activation = Literal["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish"]

_LEAVES = {
    r"\.(gamma|embedding_table)$": ".weight",
    r"\.beta$": ".bias",
    r"\.moving_mean$": ".running_mean",
    r"\.moving_variance$": ".running_var",
    r"^head\.": "lm_head.",
}


def our_activation(name: Activation) -> str:
    return "silu" if name == "swish" else "gelu_tanh" if name.startswith("gelu_") else name


def converted(table: Mapping[str, Any], kind: type[T], *within: str) -> T:
    """The table as a Struct. Raises ValueError with the key at fault, under those that the table is `within`."""
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        reason, _, key = str(error).partition(" - at `$.")
        unknown = "^(Invalid enum value|Object contains unknown field)"
        reason = re.sub(unknown, "autopar doesn't implement", reason).replace("`", "'")
        path = ".".join(filter(None, [*within, key.rstrip("`")]))
        raise ValueError(f"{path}: {reason}" if path else reason) from None


class Family(msgspec.Struct, kw_only=True):
    transformers_weights: str | None = None
    """The file of the weights, or of their index, if it hasn't the usual name."""

    renamings: ClassVar[dict[str, Any]]
    """Substitutions, applied in order, from a Parameter's path in our Cell to its name in the files."""
    buffers: ClassVar[str] = r".*\.num_batches_tracked"
    """A pattern for the tensors in the files that aren't weights."""
    prefix: ClassVar[str] = ""
    """The prefix that a file's names lack if the model was saved without its output layer."""
    aliases: ClassVar[dict[str, str]] = {}
    """Other keys for fields. If a config has both, the alias counts."""
    upstreamed: ClassVar[str | None] = None
    """The class of custom code that became transformers' own, and that the family's configs still name."""
    only: ClassVar[dict[str, Any]] = {
        "attention_chunk_size": None,
        "auto_map": None,
        "configuration_files": None,
        "decoder": None,
        "fusion_config": None,
        "generator": None,
        "is_causal": True,
        "is_encoder_decoder": False,
        "kv_sharing_modes": None,
        "num_kv_shared_layers": 0,
        "per_layer_config": None,
        "pruned_heads": None,
        "quantization_config": None,
        "text_config": None,
    }
    """Switches that may have this one value. Those here apply to every family, beside its own."""

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        config = config | {key: config[alias] for alias, key in cls.aliases.items() if alias in config}
        code = config.get("auto_map")
        if isinstance(code, dict) and str(code.get("AutoModelForCausalLM")).split("--")[-1] == cls.upstreamed:
            del config["auto_map"]
        for key, allowed in (Family.only | cls.only).items():
            if (config.get(key, allowed) or None) != (allowed or None):  # null, false and empty all mean off
                raise ValueError(f"{key} is {json.dumps(config[key])}, which autopar doesn't implement")
        return converted(config, cls)

    def build(self, dtype: Type, dropout: float | None) -> nn.Cell:
        raise NotImplementedError

    def respelled(self, name: str, tensor: np.ndarray) -> dict[str, np.ndarray]:
        """A tensor of a file, as the family's files usually hold it."""
        return {} if re.fullmatch(self.buffers, name) else {name: tensor}

    @classmethod
    def stored_name(cls, path: str) -> str:
        for pattern, replacement in (cls.renamings | _LEAVES).items():
            path = re.sub(pattern, replacement, path)
        return path
