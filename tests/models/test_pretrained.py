import json
import pickle

import numpy as np
import pytest
from safetensors.numpy import save_file

import autopar
from autopar import Tensor, nn
from autopar.models import add_lora, from_pretrained, generate
from autopar.models.decoding import Decoder
from autopar.models.exporting import write_weights
from autopar.models.lora import merged_weights
from tests.models import tiny
from tests.models.tiny import GPT2, LLAMA, RESNET
from tests.mpi import run_ranks

STRETCHED = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "gpt2": GPT2,
    "gpt2, unusual": GPT2
    | {"n_inner": 7, "activation_function": "gelu", "layer_norm_epsilon": 0.1, "tie_word_embeddings": False},
    "llama": LLAMA | {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama, unusual": LLAMA
    | {
        "head_dim": 8,
        "attention_bias": True,
        "mlp_bias": True,
        "hidden_act": "relu",
        "tie_word_embeddings": False,
    }
    | {"rope_parameters": STRETCHED | {"rope_theta": 20.0, "original_max_position_embeddings": 30}},
    "resnet": RESNET,
    "resnet, basic": RESNET | {"layer_type": "basic", "embedding_size": 8},
}
each_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
each_language_model = pytest.mark.parametrize("config", [GPT2, LLAMA], ids=["gpt2", "llama"])


@pytest.fixture
def eagerly():
    autopar.set_context(mode=autopar.PYNATIVE_MODE)


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, atol=2e-5, rtol=1e-4)


@each_config
def test_the_model_computes_what_its_files_describe(tmp_path, eagerly, config):
    weights, inputs = tiny.save(tmp_path, config, files=2, bfloat16=True), tiny.inputs_for(config)
    model = from_pretrained(tmp_path)
    assert_close(model(Tensor(inputs)), tiny.logits_of(config, weights, inputs))
    found = {name: (held.name, held.shape, held.dtype) for name, held in model.parameters_and_names()}
    assert found == {name: (name, array.shape, autopar.float32) for name, array in weights.items()}


def test_the_references_agree_with_transformers(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    for name, config in CONFIGS.items():
        weights, inputs = tiny.save(tmp_path / name, config), tiny.inputs_for(config)
        kind = (
            transformers.AutoModelForImageClassification
            if "resnet" in name
            else transformers.AutoModelForCausalLM
        )
        logits = kind.from_pretrained(tmp_path / name)(torch.tensor(inputs)).logits.detach()
        assert_close(logits.numpy(), tiny.logits_of(config, weights, inputs))


def test_names_are_kept_inside_another_cell(tmp_path):
    weights = tiny.save(tmp_path, GPT2)
    outer = nn.SequentialCell({"outer": nn.SequentialCell({"inner": from_pretrained(tmp_path)})})
    assert outer.parameters_dict().keys() == {f"outer.inner.{name}" for name in weights}


def test_a_layer_that_is_replaced_takes_its_parameters_with_it(tmp_path):
    weights, model = tiny.save(tmp_path, RESNET), from_pretrained(tmp_path)
    model.fc = nn.Dense(12, 2)
    assert model.parameters_dict().keys() == {name.replace("classifier.1", "fc") for name in weights}


def test_an_old_gpt2_file_has_masks_no_prefix_and_a_copy_of_the_table(tmp_path, eagerly):
    weights, inputs = tiny.save(tmp_path, GPT2), tiny.inputs_for(GPT2)
    stored = {name.removeprefix("transformer."): array for name, array in weights.items()}
    stored |= {"h.0.attn.bias": np.ones((1, 1, 48, 48), bool), "lm_head.weight": stored["wte.weight"]}
    save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(GPT2, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert_close(from_pretrained(tmp_path)(Tensor(inputs)), tiny.logits_of(GPT2, weights, inputs))


@pytest.mark.parametrize("config", [GPT2, LLAMA | {"attention_dropout": 0.5}])
def test_dropout_is_off_unless_it_is_asked_for(tmp_path, eagerly, config):
    weights, inputs = tiny.save(tmp_path, config), tiny.inputs_for(config)
    expected, dropping = tiny.logits_of(config, weights, inputs), from_pretrained(tmp_path, dropout=None)
    assert_close(from_pretrained(tmp_path).set_train()(Tensor(inputs)), expected)
    assert_close(dropping(Tensor(inputs)), expected)
    assert abs(dropping.set_train()(Tensor(inputs)).asnumpy() - expected).max() > 1e-3


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        (GPT2, {"model_type": "bert"}, "model_type is 'bert'"),
        (GPT2, {"activation_function": "mish"}, "activation_function: .*'mish'"),
        (GPT2, {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (GPT2, {"quantization_config": {"bits": 4}}, "quantization_config"),
        (GPT2, {"n_layer": 3}, "transformer.h.2.* which the weights lack"),
        (GPT2, {"n_layer": 1}, "no place for transformer.h.1"),
        (GPT2, {"n_layer": "2"}, "n_layer"),
        (GPT2, {"vocab_size": 38}, r"wte.weight is \(37, 12\), but .* \(38, 12\)"),
        (LLAMA, {"rope_scaling": {"rope_type": "axial"}}, "rope_scaling.rope_type: .*'axial'"),
        (LLAMA, {"rope_scaling": {"mrope_section": [1, 1]}}, "rope_scaling: .*'mrope_section'"),
        (LLAMA, {"rope_scaling": {"type": "longrope"}}, "short_factor and long_factor should each have 2"),
        (LLAMA, {"is_causal": False}, "is_causal is false"),
        (GPT2, {"is_causal": None}, "is_causal is null"),
        (LLAMA, {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        (LLAMA, {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        (LLAMA, {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types disagrees"),
        (LLAMA, {"model_type": "mistral", "layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        (LLAMA, {"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "not in use"),
        (LLAMA | {"attention_bias": True}, {"model_type": "mistral"}, "no place for .*bias"),
        (LLAMA, {"transformers_weights": "../model.safetensors"}, "transformers_weights should name"),
        (LLAMA, {"transformers_weights": "adapter_model.bin"}, "transformers_weights should name"),
        (LLAMA, {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        (LLAMA | {"tie_word_embeddings": False}, {"tie_word_embeddings": True}, "lm_head.weight differs"),
        (RESNET, {"downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
        (RESNET, {"model_type": None, "architecture": "resnet50d"}, "architecture: .*'resnet50d'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, config, change, message):
    tiny.save(tmp_path, config)
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path)


def test_a_window_in_the_config_of_a_llama_is_its_longest_input(tmp_path):
    tiny.save(tmp_path, LLAMA)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"sliding_window": 8}))
    with pytest.raises(ValueError, match="context is 8 tokens, but it was given 9"):
        from_pretrained(tmp_path)(Tensor(tiny.inputs_for(LLAMA)))


def test_a_tied_head_must_equal_the_table_to_its_last_element(tmp_path):
    weights = tiny.save(tmp_path, LLAMA | {"vocab_size": 2500})
    head = weights["model.embed_tokens.weight"].copy()
    head[-1, -1] += 1
    save_file(weights | {"lm_head.weight": head}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lm_head\.weight differs"):
        from_pretrained(tmp_path)


def test_a_tensor_under_two_names_is_refused(tmp_path):
    weights = tiny.save(tmp_path, LLAMA)
    save_file(weights | {"norm.weight": -weights["model.norm.weight"]}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"model\.norm\.weight twice"):
        from_pretrained(tmp_path)


def test_unusable_weights_are_named(tmp_path):
    tiny.save(tmp_path, GPT2, files=2)
    part = tmp_path / "model-1-of-2.safetensors"
    part.write_bytes(part.read_bytes()[:-4])
    with pytest.raises(ValueError, match=f"{part.name} can't be read"):
        from_pretrained(tmp_path)
    part.unlink()
    with pytest.raises(ValueError, match=f"{part.name}: No such file"):
        from_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(ValueError, match=r"Pickled weights.*save_pretrained"):
        from_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(ValueError, match="is no model's folder"):
        from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="neither a folder nor the name of a model"):
        from_pretrained(tmp_path / "absent")


@pytest.mark.parametrize(("config", "target"), [(GPT2, "attn.c_proj"), (LLAMA, "k_proj")])
def test_lora_starts_as_the_model_and_merges_into_it(tmp_path, eagerly, config, target):
    weights, inputs = tiny.save(tmp_path, config), tiny.inputs_for(config)
    model = add_lora(from_pretrained(tmp_path), rank=2, alpha=6.0, targets=[target])
    before = tiny.logits_of(config, weights, inputs)
    assert_close(model(Tensor(inputs)), before)
    adapters = {parameter.name: parameter for parameter in model.trainable_params()}
    stems = [name.removesuffix("weight") for name in weights if name.endswith(f"{target}.weight")]
    assert adapters.keys() == {f"{stem}lora_{side}.weight" for stem in stems for side in "AB"}
    for parameter in adapters.values():
        parameter.set_data(weights.random.normal(0, 0.3, parameter.shape))
    for stem in stems:
        change = 3 * adapters[f"{stem}lora_B.weight"].asnumpy() @ adapters[f"{stem}lora_A.weight"].asnumpy()
        weights[f"{stem}weight"] += change.T if config is GPT2 else change
    after = tiny.logits_of(config, weights, inputs)
    assert abs(after - before).max() > 1e-3
    assert_close(model(Tensor(inputs)), after)

    (merged := tmp_path / "merged").mkdir()
    (merged / "config.json").write_text(json.dumps(config))
    write_weights(merged, merged_weights(model), file_bytes=8000)
    assert len(list(merged.glob("*.safetensors"))) > 1
    assert_close(from_pretrained(merged)(Tensor(inputs)), after)
    with pytest.raises(ValueError, match=r"ends in 'proj'. They end in: (c_attn|down_proj)"):
        add_lora(from_pretrained(tmp_path), targets=["proj"])


@each_language_model
def test_a_cache_gives_the_logits_of_the_whole_text_from_two_graphs(tmp_path, config):
    weights, tokens = tiny.save(tmp_path, config), np.random.default_rng(0).integers(0, 37, 40).tolist()
    (expected,) = tiny.logits_of(config, weights, [tokens])
    decoder = Decoder(from_pretrained(tmp_path), 40)
    assert_close(decoder.read(tokens[:34], 0), expected[33])
    graph = decoder._compiled().latest
    for at in range(34, 40):
        assert_close(decoder.read(tokens[at : at + 1], at), expected[at])
    assert decoder._compiled().latest is graph


def test_sampling_takes_the_likeliest_and_goes_on_past_the_context(tmp_path, eagerly):
    config = LLAMA | {"max_position_embeddings": 6, "tie_word_embeddings": False}
    weights, model = tiny.save(tmp_path, config), from_pretrained(tmp_path)
    tokens = [3, 1, 4, *generate(model, [3, 1, 4], 7, temperature=0)]
    starts = [0, 0, 0, 0, 4, 4, 4]
    windows = [tokens[start:end] for end, start in enumerate(starts, 3)]
    assert tokens[3:] == [tiny.logits_of(config, weights, [window])[0, -1].argmax() for window in windows]
    drawn = {next(generate(model, [3], 1, temperature=9, top_k=2, seed=seed)) for seed in range(12)}
    assert drawn == set(tiny.logits_of(config, weights, [[3]])[0, 0].argsort()[-2:])


def test_three_ranks_compute_and_learn_as_one(tmp_path):
    expected = {}
    for config in (GPT2, LLAMA, RESNET):
        name, inputs = config["model_type"], tiny.inputs_for(config)
        expected[name] = tiny.logits_of(config, tiny.save(tmp_path / name, config, 2, True), inputs)
        np.save(tmp_path / name / "inputs.npy", inputs)
    script = """
        import json, sys
        import numpy as np
        from autopar import communication, context, models, nn, ops

        def loss_of(logits, labels):
            return ops.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1))

        communication.init()
        ranks, found = communication.get_group_size(), {}
        context.set_auto_parallel_context(
            parallel_mode="auto_parallel", device_num=ranks, full_batch=True, strategy="zero3"
        )
        if ranks == 1:
            context.reset_auto_parallel_context()
            context.set_context(mode=context.PYNATIVE_MODE)
        for name in ("gpt2", "llama", "resnet"):
            model, inputs = models.from_pretrained(f"{sys.argv[1]}/{name}"), np.load(f"{sys.argv[1]}/{name}/inputs.npy")
            labels = np.array([0, 1, 2, 1]) if name == "resnet" else np.roll(inputs, -1, 1)
            logits = model(inputs).tolist()
            step = nn.TrainOneStepCell(nn.WithLossCell(model, loss_of), nn.SGD(model.trainable_params(), 0.1))
            found[name] = logits, [float(step.set_train()(inputs, labels)) for _ in range(3)]
        if communication.get_rank() == 0:
            print(json.dumps(found))
    """
    one, three = (json.loads(run_ranks(ranks, script, tmp_path).stdout) for ranks in (None, 3))
    for name, (logits, losses) in three.items():
        assert_close(logits, expected[name])
        assert_close(losses, one[name][1])
        assert losses[2] < losses[0]


def test_a_model_from_the_hub():
    hub, name = pytest.importorskip("huggingface_hub"), "timm/resnet18.a1_in1k"
    try:
        hub.hf_hub_download(name, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{name} can't be downloaded: {error!r:.200}")
    model = from_pretrained(name)
    assert sum(parameter.size for parameter in model.trainable_params()) == 11_689_512
    assert model.parameters_dict()["layer2.0.downsample.1.running_var"].shape == (128,)
    # A grating of black and white lines is a window screen, to ImageNet.
    lines = np.arange(224) % 8 < 2
    image = np.broadcast_to(np.where(lines | lines[:, None], -2, 2), (1, 3, 224, 224)).astype(np.float32)
    assert model(Tensor(image)).asnumpy().argmax() == 904
