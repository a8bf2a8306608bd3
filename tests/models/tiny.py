"""Small random models in Hugging Face's format, and what they compute, in NumPy and by the files' names."""

import json
import math

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file, save_file
from scipy.special import erf, expit, softmax

GPT2 = {"model_type": "gpt2", "vocab_size": 37, "n_positions": 48, "n_layer": 2, "n_embd": 12, "n_head": 3}
GPT2 |= {"eos_token_id": 0, "bos_token_id": 0}
LLAMA = {
    "model_type": "llama",
    "vocab_size": 37,
    "max_position_embeddings": 48,
    "num_hidden_layers": 2,
    "hidden_size": 24,
    "intermediate_size": 10,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50.0,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
}
RESNET = {
    "model_type": "resnet",
    "depths": [2, 1],
    "hidden_sizes": [8, 12],
    "embedding_size": 4,
    "layer_type": "bottleneck",
    "id2label": {"0": "a", "1": "b", "2": "c"},
}
ACTIVATIONS = {
    "gelu_new": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
    "silu": lambda x: x * expit(x),
    "relu": lambda x: np.maximum(x, 0),
}


class Drawn(dict):
    """Weights that are drawn when the reference first asks for them."""

    def __init__(self, dtype=np.float32):
        self.random, self.dtype = np.random.default_rng(0), dtype

    def __call__(self, name, *shape):
        if name not in self:
            values = self.random.normal(0, 0.3, shape)
            self[name] = (1 + abs(values) if name.endswith("_var") else values).astype(self.dtype)
        assert self[name].shape == shape
        return self[name].astype(np.float64)


def _attended(query, key, value):
    """Of one head, a position at a time."""
    scores = query @ key.T / math.sqrt(query.shape[1])
    return np.array([softmax(scores[at, : at + 1]) @ value[: at + 1] for at in range(len(query))])


def gpt2(config, weight, ids):
    width, vocabulary = config["n_embd"], config["vocab_size"]

    def linear(name, x, outputs):
        return x @ weight(f"{name}.weight", x.shape[1], outputs) + weight(f"{name}.bias", outputs)

    def norm(name, x):
        spread = np.sqrt(x.var(1, keepdims=True) + config.get("layer_norm_epsilon", 1e-5))
        return (x - x.mean(1, keepdims=True)) / spread * weight(f"{name}.weight", width) + weight(
            f"{name}.bias", width
        )

    table = weight("transformer.wte.weight", vocabulary, width)
    x = table[ids] + weight("transformer.wpe.weight", config["n_positions"], width)[: len(ids)]
    for block in (f"transformer.h.{index}" for index in range(config["n_layer"])):
        fused = linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x), 3 * width)
        heads = fused.reshape(len(ids), 3, config["n_head"], -1).transpose(2, 1, 0, 3)
        x = x + linear(f"{block}.attn.c_proj", np.hstack([_attended(*head) for head in heads]), width)
        inner = linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x), config.get("n_inner") or 4 * width)
        x = x + linear(
            f"{block}.mlp.c_proj", ACTIVATIONS[config.get("activation_function", "gelu_new")](inner), width
        )
    head = table if config.get("tie_word_embeddings", True) else weight("lm_head.weight", vocabulary, width)
    return norm("transformer.ln_f", x) @ head.T


def _rates(config, size):
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rates = scaling.get("rope_theta", config["rope_theta"]) ** (-np.arange(0, size, 2) / size)
    slow = rates / scaling.get("factor", 1)
    if scaling.get("rope_type") != "llama3":
        return slow
    turns = scaling["original_max_position_embeddings"] * rates / (2 * np.pi)
    return slow + (rates - slow) * np.interp(
        turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1]
    )


def llama(config, weight, ids):
    width, heads, shared = config["hidden_size"], config["num_attention_heads"], config["num_key_value_heads"]
    size = config.get("head_dim", width // heads)

    def linear(name, x, outputs):
        has_bias = config.get("mlp_bias" if ".mlp." in name else "attention_bias")
        bias = weight(f"{name}_proj.bias", outputs) if has_bias else 0
        return x @ weight(f"{name}_proj.weight", outputs, x.shape[1]).T + bias

    def norm(name, x):
        return (
            x
            / np.sqrt((x**2).mean(1, keepdims=True) + config["rms_norm_eps"])
            * weight(f"{name}.weight", width)
        )

    def turned(x):
        pairs = x[:, : size // 2] + 1j * x[:, size // 2 :]
        pairs = pairs * np.exp(1j * np.outer(range(len(ids)), _rates(config, size)))
        return np.hstack([pairs.real, pairs.imag])

    table = weight("model.embed_tokens.weight", config["vocab_size"], width)
    x = table[ids]
    for block in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        normed = norm(f"{block}.input_layernorm", x)
        query, key, value = (
            np.repeat(
                np.hsplit(linear(f"{block}.self_attn.{part}", normed, count * size), count), heads // count, 0
            )
            for part, count in zip("qkv", (heads, shared, shared), strict=True)
        )
        mixed = [_attended(turned(query[head]), turned(key[head]), value[head]) for head in range(heads)]
        x = x + linear(f"{block}.self_attn.o", np.hstack(mixed), width)
        normed = norm(f"{block}.post_attention_layernorm", x)
        gate, up = (
            linear(f"{block}.mlp.{part}", normed, config["intermediate_size"]) for part in ("gate", "up")
        )
        x = x + linear(f"{block}.mlp.down", ACTIVATIONS[config.get("hidden_act", "silu")](gate) * up, width)
    head = table if config["tie_word_embeddings"] else weight("lm_head.weight", *table.shape)
    return norm("model.norm", x) @ head.T


def resnet(config, weight, image):
    def windows(x, size, stride, fill=0.0):
        padded = np.pad(x, [(0, 0), *[(size // 2, size // 2)] * 2], constant_values=fill)
        return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]

    def layer(name, x, outputs, size, stride):
        kernel = weight(f"{name}.convolution.weight", outputs, len(x), size, size)
        scale, shift, mean, variance = (
            weight(f"{name}.normalization.{part}", outputs)[:, None, None]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        x = np.einsum("chwij,ocij->ohw", windows(x, size, stride), kernel)
        return (x - mean) / np.sqrt(variance + 1e-5) * scale + shift

    x = layer("resnet.embedder.embedder", image, config["embedding_size"], 7, 2).clip(0)
    x = windows(x, 3, 2, -np.inf).max((3, 4))
    for stage, (depth, width) in enumerate(zip(config["depths"], config["hidden_sizes"], strict=True)):
        for index in range(depth):
            block, stride, y = f"resnet.encoder.stages.{stage}.layers.{index}", 1 + (stage > index == 0), x
            narrow = [(width // 4, 1, 1), (width // 4, 3, stride), (width, 1, 1)]
            plain = [(width, 3, stride), (width, 3, 1)]
            for place, sizes in enumerate(plain if config["layer_type"] == "basic" else narrow):
                y = layer(f"{block}.layer.{place}", y.clip(0) if place else y, *sizes)
            x = (y + (x if x.shape == y.shape else layer(f"{block}.shortcut", x, width, 1, stride))).clip(0)
    classes = len(config["id2label"])
    return weight("classifier.1.weight", classes, len(x)) @ x.mean((1, 2)) + weight(
        "classifier.1.bias", classes
    )


def inputs_for(config):
    random = np.random.default_rng(1)
    is_image = config["model_type"] == "resnet"
    return (
        random.normal(size=(4, 3, 18, 18)).astype(np.float32) if is_image else random.integers(0, 37, (4, 9))
    )


def logits_of(config, weights, inputs):
    return np.array([globals()[config["model_type"]](config, weights, row) for row in inputs])


def logits_in(folder, inputs):
    """By the reference, of the model that is saved here. It must use every tensor, and need no other."""
    stored, weights = load_file(folder / "model.safetensors"), Drawn()
    weights.update(stored)
    logits = logits_of(json.loads((folder / "config.json").read_text()), weights, inputs)
    assert weights.keys() == stored.keys()
    return logits


def save(folder, config, files=1, bfloat16=False):
    """Gives the weights."""
    weights = Drawn(ml_dtypes.bfloat16 if bfloat16 else np.float32)
    logits_of(config, weights, inputs_for(config)[:1])
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    places = {name: f"model-{index % files}-of-{files}.safetensors" for index, name in enumerate(weights)}
    if files == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return weights
    for file in set(places.values()):
        save_file(
            {name: weights[name] for name in weights if places[name] == file}, folder / file, {"format": "pt"}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return weights
