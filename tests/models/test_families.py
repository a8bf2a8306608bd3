"""Each family of decoders, against transformers."""

import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import autopar
from autopar import Tensor
from autopar.models import Llama, decoding, from_pretrained, generate
from autopar.models.exporting import config_of, stored_weights, write_config, write_weights
from autopar.models.families import BY_MODEL_TYPE
from autopar.models.families.base import Family
from autopar.models.lora import merged_weights
from tests.backends import EXHAUSTIVE
from tests.models import learning, oracle, tiny
from tests.models.oracle import CONFIGS, IDS, LONGROPE, YARN
from tests.mpi import run_ranks

each_family = pytest.mark.parametrize("kind", CONFIGS)
some_families = pytest.mark.parametrize("kind", CONFIGS if EXHAUSTIVE else ["phi3", "mixtral"])


@pytest.fixture(autouse=True)
def eagerly():
    autopar.set_context(mode=autopar.PYNATIVE_MODE)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    for kind, config in CONFIGS.items():
        oracle.save(root / kind, config)
    return root


def assert_close(actual, expected, name=""):
    np.testing.assert_allclose(np.asarray(actual), expected, atol=2e-5, rtol=1e-4, err_msg=name)


def assert_as_transformers(found, folder):
    loss, gradients = oracle.loss_and_gradients(folder)
    expected = {"logits": oracle.logits_of(oracle.load(folder)), "loss": loss} | gradients
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert_close(found[name], array, f"{folder.name}: {name}")


@each_family
def test_logits_and_gradients(root, kind):
    assert_as_transformers(learning.results(from_pretrained(root / kind), IDS), root / kind)


def test_logits_and_gradients_on_two_ranks(root):
    cases = [("gemma2", "megatron")]
    if EXHAUSTIVE:
        cases = list(itertools.product(CONFIGS, ["megatron", "zero3", "auto"]))
    np.save(root / "ids.npy", IDS)
    run_ranks(2, Path(learning.__file__), root, *map(":".join, cases), timeout=900)
    for kind, strategy in cases:
        assert_as_transformers(dict(np.load(root / f"{kind}:{strategy}.npz")), root / kind)


@some_families
def test_packed_examples_have_the_logits_that_they_have_alone(root, kind):
    segments, theirs = np.array([[0] * 3 + [1] * 7, [0] * 6 + [1] * 4]), oracle.load(root / kind)
    packed = from_pretrained(root / kind)(Tensor(IDS[:2]), segments=Tensor(segments)).asnumpy()
    for row, example in np.ndindex(2, 2):
        is_in = segments[row] == example
        assert_close(packed[row, is_in], oracle.logits_of(theirs, IDS[row, is_in][None])[0])


@some_families
def test_generating_past_the_window(root, kind, monkeypatch):
    """Phi-3's text also outgrows its short context, which changes the rotation of all its tokens."""
    model, theirs, text = from_pretrained(root / kind), oracle.load(root / kind), IDS[0, :5].tolist()

    def checked(logits, *_):
        assert_close(logits, oracle.logits_of(theirs, [text])[0, -1])
        text.append(IDS[0, len(text)])
        return text[-1]

    monkeypatch.setattr(decoding, "_sample", checked)
    assert list(generate(model, text, 4)) == IDS[0, 5:9].tolist()
    text = IDS.ravel()[:34].tolist()
    assert_close(decoding.Decoder(model, 34).read(text, 0), oracle.logits_of(theirs, [text])[0, -1])


@some_families
def test_transformers_loads_an_export(root, tmp_path, kind):
    write_config(tmp_path, CONFIGS[kind] | {"transformers_weights": "old.safetensors"}, "float32")
    write_weights(tmp_path, merged_weights(from_pretrained(root / kind)), file_bytes=20000)
    assert_close(oracle.logits_of(oracle.load(tmp_path)), oracle.logits_of(oracle.load(root / kind)))


def test_a_new_mixture_is_exported_as_a_mixtral(tmp_path):
    model = Llama(vocabulary=37, context=16, layers=2, width=16, heads=2, mlp_width=8, experts=4, top_k=3)
    write_config(tmp_path, config_of(model), "float32")
    write_weights(tmp_path, stored_weights(model))
    assert_close(model(Tensor(IDS)), oracle.logits_of(oracle.load(tmp_path)))


@each_family
def test_a_folder_in_the_newest_form(root, tmp_path, kind):
    """It has rope_parameters and layer_types, and the experts are stacked."""
    theirs = oracle.load(root / kind)
    theirs.save_pretrained(tmp_path, save_original_format=False)
    assert_close(from_pretrained(tmp_path)(Tensor(IDS)), oracle.logits_of(theirs))


LINEAR = {"rope_type": "linear", "factor": 3.0, "rope_theta": 20.0}
CHANGES = [
    ("llama", {"rope_scaling": {}, "rope_parameters": LINEAR}),
    ("llama", {"rope_parameters": LINEAR}),
    ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    ("llama", {"rope_scaling": YARN | {"truncate": False, "beta_fast": 4, "beta_slow": 0.5}}),
    ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "factor": None}}),
    ("llama", {"rope_scaling": YARN | {"attention_factor": 0.7}, "original_max_position_embeddings": 9}),
    ("mistral", {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 8}),
    ("qwen2", {"use_sliding_window": False, "attention_bias": False}),
    ("gemma2", {"hidden_act": "relu", "attn_logit_softcapping": None}),
    ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 8.0}}),
    ("gemma3_text", {"rope_scaling": YARN | {"rope_type": "yarn", "truncate": False}, "rope_theta": 30.0}),
    ("phi3", {"rope_scaling": LONGROPE | {"type": "su"}, "original_max_position_embeddings": 10}),
    ("smollm3", {"no_rope_layers": [0, 1]}),
    ("mixtral", {"num_local_experts": 9, "num_experts": 4}),
    ("qwen3_moe", {"num_local_experts": 5, "num_experts": 9, "norm_topk_prob": True}),
    ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}),
]


@pytest.mark.parametrize(("kind", "change"), CHANGES)
def test_a_config_means_what_it_does_to_transformers(root, tmp_path, kind, change):
    (tmp_path / "model.safetensors").symlink_to(root / kind / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[kind] | change))
    assert_close(from_pretrained(tmp_path)(Tensor(IDS)), oracle.logits_of(oracle.load(tmp_path)))


def test_the_aliases_of_gpt2_and_a_named_file_count(tmp_path):
    tiny.save(tmp_path, tiny.GPT2)
    (tmp_path / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    tiny.save(tmp_path, tiny.GPT2, bfloat16=True)
    change = {"num_attention_heads": 2, "transformers_weights": "tuned.safetensors"}
    (tmp_path / "config.json").write_text(json.dumps(tiny.GPT2 | change))
    assert_close(from_pretrained(tmp_path)(Tensor(IDS)), oracle.logits_of(oracle.load(tmp_path)))


def test_the_text_model_of_a_gemma_that_reads_images_loads_as_the_message_says(tmp_path):
    sight = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=dict(CONFIGS["gemma3_text"]), vision_config=sight)
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"save its \.model\.language_model"):
        from_pretrained(tmp_path)
    theirs.model.language_model.save_pretrained(tmp_path)
    assert_close(from_pretrained(tmp_path)(Tensor(IDS)), oracle.logits_of(theirs))


@some_families
def test_an_adapter_beside_the_weights_is_applied(root, tmp_path, kind):
    targets = ["qkv_proj", "gate_up_proj"] if kind == "phi3" else ["q_proj", "o_proj"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, lora_dropout=0.5)
    peft.get_peft_model(oracle.load(root / kind), config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds an adapter alone"):
        from_pretrained(tmp_path)
    shutil.copytree(root / kind, tmp_path, dirs_exist_ok=True)
    expected = oracle.logits_of(oracle.load(tmp_path))
    assert abs(expected - oracle.logits_of(oracle.load(root / kind))).max() > 0.01
    assert_close(from_pretrained(tmp_path).set_train()(Tensor(IDS)), expected)


def test_yarn_stretches_the_context(root):
    assert from_pretrained(root / "llama").context == 160


@each_family
def test_keys_that_are_left_out_have_the_defaults_of_transformers(kind):
    sizes = {"vocab_size": 9, "num_hidden_layers": 7, "hidden_size": 64, "intermediate_size": 4}
    sizes |= {"num_attention_heads": 32}
    spelled_out = transformers.AutoConfig.for_model(kind, **sizes).to_dict()

    def described(config):
        model = BY_MODEL_TYPE[kind].of(config).build(autopar.float32, None)
        plain = (bool, int, float, tuple, type(None))
        settings = [
            {key: x for key, x in vars(cell).items() if isinstance(x, plain) and not key.startswith("_")}
            for _, cell in model.cells_and_names()
        ]
        rotaries = [block.attention.rotary for block in model.blocks]
        return settings, rotaries, {name: x.shape for name, x in model.parameters_and_names()}

    assert described(sizes) == described(spelled_out)


HARMLESS = re.compile(
    r"""_.* | architectures | model_type | transformers_version | dtype | initializer_range | [be]os_token_id
    | id2label | label2id | problem_type | return_dict | output_.* | use_cache | gradient_checkpointing
    | base_model_.*_plan | pretraining_tp | chunk_size_feed_forward | sub_configs_defaults | vision_.*
    | m[lt]p_layer_types | num_heads | embd_pdrop | summary_.* | reorder_and_upcast_attn""",
    re.VERBOSE,
)
"""Keys that transformers reads, but that don't change the logits or the loss."""


@pytest.mark.parametrize("kind", [*CONFIGS, "gpt2"])
def test_every_key_that_transformers_reads_is_accounted_for(tmp_path, monkeypatch, kind):
    config = CONFIGS.get(kind, tiny.GPT2)
    oracle.save(tmp_path, config)
    read, base = set(), transformers.PreTrainedConfig
    original = base.__getattribute__
    monkeypatch.setattr(base, "__getattribute__", lambda self, key: read.add(key) or original(self, key))
    model = oracle.load(tmp_path)
    model(torch.tensor(IDS), labels=torch.tensor(IDS))
    monkeypatch.undo()
    ours, theirs = BY_MODEL_TYPE[kind], type(model.config)
    keys = {key for key in read if key in theirs.__dataclass_fields__ or not hasattr(theirs, key)}
    known = {*ours.__struct_fields__, *ours.only, *Family.only, *ours.aliases}
    known |= {"head_dim", "pad_token_id", "rope_parameters"} if kind == "gpt2" else set()  # its layers don't
    assert "vocab_size" in keys
    assert not [key for key in keys - known if not HARMLESS.fullmatch(key)]
    assert theirs.attribute_map.items() <= {*ours.aliases.items(), *(x[::-1] for x in ours.aliases.items())}
