"""Adapters pass between autopar and PEFT, and compute the same in both."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

from autopar import Tensor, context, nn
from autopar.models import add_lora, from_pretrained, load_adapter, save_adapter
from tests.models import tiny

IDS = tiny.inputs_for(tiny.LLAMA)


@pytest.fixture(autouse=True)
def without_compiling(fresh_context):
    context.set_context(mode=context.PYNATIVE_MODE)


def base_in(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def logits_in(model):
    return model.eval()(torch.tensor(IDS)).logits.detach().numpy()


def written_by_peft(folder, config, **settings):
    """PEFT's model, whose adapter changes it. The base model is in folder/base and the adapter in folder/adapter."""
    tiny.save(folder / "base", config)
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **settings)
    model = peft.get_peft_model(base_in(folder / "base"), lora)
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (tiny.LLAMA, {"target_modules": "all-linear", "lora_dropout": 0.5}),
        (tiny.LLAMA, {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": 0, "use_rslora": True}),
        (tiny.GPT2, {"target_modules": r".*(c_attn|mlp\.c_proj)", "fan_in_fan_out": True}),
    ],
)
def test_an_adapter_comes_from_peft_and_goes_back(tmp_path, config, settings):
    expected = logits_in(written_by_peft(tmp_path, config, **settings))
    assert abs(expected - logits_in(base_in(tmp_path / "base"))).max() > 0.01
    model = load_adapter(from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    np.testing.assert_allclose(model(Tensor(IDS)), expected, atol=2e-5)
    save_adapter(model, tmp_path / "again", str(tmp_path / "base"))
    again = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "again")
    np.testing.assert_allclose(logits_in(again), expected, atol=2e-5)
    assert sum("lora_" in name for name in again.state_dict()) == len(model.trainable_params())
    assert again.peft_config["default"].lora_dropout == settings.get("lora_dropout", 0)
    with pytest.raises(FileExistsError):
        save_adapter(model, tmp_path / "again")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    written_by_peft(
        folder := tmp_path_factory.mktemp("peft"), tiny.LLAMA, target_modules=["q_proj", "v_proj"]
    )
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "doesn't implement use_dora = true"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"a_later_variant": True}, "a_later_variant"),
        ({"r": "3"}, r"adapter_config.json: .*\.r"),
        ({"r": 4}, r"lora_A.weight is \(3, 24\) there, and \(4, 24\) here"),
        ({"target_modules": ["q_proj"]}, "v_proj.lora_A.weight, which adapter_config.json doesn't target"),
        ({"target_modules": "("}, "adapter_config.json: missing"),
        ({"layers_to_transform": [1]}, "layers.0.* doesn't target"),
    ],
)
def test_what_peft_would_read_otherwise_is_refused(plain, tmp_path, change, message):
    config = shutil.copytree(plain / "adapter", tmp_path / "adapter") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        load_adapter(from_pretrained(plain / "base"), config.parent)


def test_pickles_and_other_models_are_refused(plain, tmp_path):
    tiny.save(tmp_path / "gpt2", tiny.GPT2)
    with pytest.raises(ValueError, match="can't be added to this model"):
        load_adapter(from_pretrained(tmp_path / "gpt2"), plain / "adapter")
    folder = shutil.copytree(plain / "adapter", tmp_path / "adapter")
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(ValueError, match="never read"):
        load_adapter(from_pretrained(plain / "base"), folder)


def test_dropout_takes_the_corrections_inputs_in_training_only():
    """With identities for the adapter, the correction is the dropped input itself."""
    net = add_lora(nn.SequentialCell([nn.Dense(64, 64, "ones", has_bias=False)]), 64, 64, dropout=0.25)
    for parameter in net.trainable_params():
        parameter.set_data(np.eye(64))
    x = Tensor(np.ones((64, 64), np.float32))
    np.testing.assert_array_equal(net(x), 65)
    correction = net.set_train()(x).asnumpy() - 64
    assert np.unique(correction) == pytest.approx([0, 4 / 3], abs=1e-4)
    assert (correction == 0).mean() == pytest.approx(0.25, abs=0.03)
