"""Every family and spelling computes what transformers computes."""

import json

import pytest
import torch
import transformers
from hub_models import FAMILIES, VOCAB_SIZE, edit_json, oracle_logprobs, write_model
from safetensors.torch import load_file, save_file

from transom.batch import Batch
from transom.checkpoint import families, load_model, open_checkpoint, read_config
from transom.ops import Ops

TOKENS = torch.randint(VOCAB_SIZE, (300,), generator=torch.Generator().manual_seed(0))  # the windows are 8
SPARSE = ["mixtral", "granitemoe", "olmoe", "qwen3_moe"]


def assert_agrees(folder, oracle):
    model = load_model(open_checkpoint(folder), Ops(), "float32")
    ours = model.logits(model(Batch.of([TOKENS]))[0]).log_softmax(-1)
    theirs = oracle_logprobs(oracle, TOKENS)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert torch.equal(ours.argmax(-1), theirs.argmax(-1))


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family_agrees_with_transformers(tmp_path, family):
    assert_agrees(tmp_path, write_model(tmp_path, family, shard_size="60KB"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": None}),
        ("mistral", {"hidden_size": 40, "head_dim": 8}),
        ("mistral", {"hidden_size": 40, "head_dim": None}),
        ("mixtral", {"sliding_window": None, "tie_word_embeddings": True}),
        ("mixtral", {"num_local_experts": 1, "num_experts_per_tok": 1}),
        ("mixtral", {"num_local_experts": 12, "num_experts_per_tok": 1}),
        ("granite", {"attention_bias": True, "mlp_bias": True}),
        ("granitemoe", {"attention_bias": True, "tie_word_embeddings": False}),
        ("granitemoe", {"num_local_experts": 1, "num_experts_per_tok": 1}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, "rms_norm_eps": 0.01}),
        *(("llama", {"hidden_act": act}) for act in ("swish", "gelu", "gelu_new", "gelu_pytorch_tanh")),
        ("olmoe", {"norm_topk_prob": True, "clip_qkv": None, "attention_bias": True}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 8, "norm_topk_prob": True, "head_dim": 16}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "num_hidden_layers": 4, "mlp_only_layers": [3]}),
    ],
    ids=str,
)
def test_each_setting_agrees_with_transformers(tmp_path, family, settings):
    assert_agrees(tmp_path, write_model(tmp_path, family, **settings))


YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 3.0},
        YARN | {"rope_type": "llama3", "low_freq_factor": 1.5, "high_freq_factor": 4.0},
        YARN,
        YARN | {"beta_fast": 4.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"attention_factor": 0.8},
        YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
        YARN | {"mscale": 2.0},
        {"rope_type": "yarn", "factor": 4.0},
    ],
    ids=str,
)
def test_rope_scaling_agrees_with_transformers_in_every_spelling(tmp_path, scaling):
    parameters = scaling | {"rope_theta": 500.0}
    assert_agrees(tmp_path, write_model(tmp_path, "llama", head_dim=16, rope_parameters=parameters))
    expected = read_config(tmp_path)
    oldest = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
    for spelling in (
        {"rope_parameters": None, "rope_theta": 500, "rope_scaling": scaling},
        {"rope_parameters": None, "rope_theta": 500, "rope_scaling": oldest},
        {"rope_parameters": {"full_attention": parameters}, "rope_theta": 7, "rope_scaling": None},
    ):
        edit_json(tmp_path / "config.json", **spelling)
        assert read_config(tmp_path) == expected


@pytest.mark.parametrize("family", SPARSE)
def test_fused_experts_agree_with_transformers(tmp_path, family):
    oracle = write_model(tmp_path, family)
    published = set(load_file(tmp_path / "model.safetensors"))
    fused = {name: parameter.data for name, parameter in oracle.named_parameters()}
    assert set(fused) != published
    save_file(fused, tmp_path / "model.safetensors")
    assert_agrees(tmp_path, oracle)


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_take_the_defaults_of_transformers(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    from_defaults = read_config(tmp_path)
    theirs = transformers.AutoConfig.for_model(family)
    theirs.to_json_file(tmp_path / "config.json", use_diff=False)
    assert read_config(tmp_path) == from_defaults
    assert families.FAMILIES[family].defaults["eos_token_id"] == theirs.eos_token_id


def test_a_tied_model_that_also_stores_a_head_uses_it(tmp_path):
    oracle = write_model(tmp_path, "llama", tie_word_embeddings=False)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_agrees(tmp_path, oracle)


def test_a_tied_model_may_store_only_its_head(tmp_path):
    oracle = write_model(tmp_path, "llama", tie_word_embeddings=True)
    rewrite(tmp_path, lambda old: {name.replace("model.embed_tokens", "lm_head"): old[name] for name in old})
    assert_agrees(tmp_path, oracle)


def test_old_rotary_buffers_are_ignored(tmp_path):
    oracle = write_model(tmp_path, "llama")
    rewrite(tmp_path, lambda old: old | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    assert_agrees(tmp_path, oracle)


@pytest.mark.parametrize(
    "rename",
    [lambda name: f"language_model.{name}", lambda name: name.replace("model.", "model.language_model.")],
    ids=["published", "in memory"],
)
def test_the_language_model_of_a_nested_checkpoint_opens(tmp_path, rename):
    oracle = write_model(tmp_path, "mistral")
    text_config = json.loads((tmp_path / "config.json").read_text())
    del text_config["architectures"]
    outer = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"]}
    (tmp_path / "config.json").write_text(json.dumps(outer | {"text_config": text_config}))
    rewrite(tmp_path, lambda old: {rename(name): old[name] for name in old} | {"vision_tower.ln.weight": torch.ones(2)})
    assert_agrees(tmp_path, oracle)


def test_published_granite_has_its_published_shape():
    config = read_config("ibm-granite/granite-3.1-1b-a400m-instruct")
    assert (config.dim, config.heads, config.kv_heads, config.head_dim, config.top_k) == (1024, 16, 8, 64, 8)
    assert [(layer.hidden, layer.experts, layer.window) for layer in config.layers] == [(512, 32, None)] * 24
    assert (config.embedding_scale, config.attention_scale, config.logit_scale) == (12, 0.015625, 1 / 6)
