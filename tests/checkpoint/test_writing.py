"""Models written in the hub's format, read back by transformers and by the engine."""

import json

import pytest
import torch
from hub_models import FAMILIES, edit_json, oracle_logprobs, write_model
from tiny import tiny_config, tiny_model
from transformers import AutoModelForCausalLM

from transom import LLM
from transom.batch import Batch
from transom.checkpoint import open_checkpoint
from transom.checkpoint.hub_writer import write_hub
from transom.config import LayerConfig, ModelConfig, RopeScaling

TOKENS = list(range(6, 46))


def written(folder, config):
    model = tiny_model(config)
    for router in model.routers.values():
        if router.bias is not None:
            router.bias.normal_()
    write_hub(folder, config, lambda name, part: model.state_dict()[name][part], end_tokens=[2])
    return model.logits(model(Batch.of([TOKENS]))[0]).log_softmax(-1)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_written_back_as_itself(family, tmp_path):
    oracle, source = write_model(tmp_path / "in", family), open_checkpoint(tmp_path / "in")
    write_hub(tmp_path / "out", source.config, source.read, model_type=source.model_type, end_tokens=source.end_tokens)
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(again) is type(oracle)
    torch.testing.assert_close(oracle_logprobs(again, TOKENS), oracle_logprobs(oracle, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mixtral", {"windows": (None, None), "activation": "gelu", "tied_embeddings": True}),
        ("mixtral", {"windows": (8, 8), "rope_scaling": RopeScaling("yarn", 4.0, 64, beta_fast=8.0)}),
        ("mistral", {"windows": (None, None), "experts": 1, "rope_scaling": RopeScaling("llama3", 4.0, 16)}),
        ("ministral", {"windows": (8, None), "experts": 1}),
    ],
)
def test_a_new_model_is_written_as_the_family_that_fits(model_type, settings, tmp_path):
    expected = written(tmp_path, tiny_config(**settings))
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert oracle.config.model_type == model_type
    torch.testing.assert_close(oracle_logprobs(oracle, TOKENS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"gated": False, "activation": "gelu"},
        {"selection_bias": True},
        {"selection_bias": True, "renormalise": False},
        {"shared_experts": 2},
        {"top_k": 1, "renormalise": False},
        {"windows": (8, 16)},
        {"windows": (8, None)},
    ],
    ids=str,
)
def test_what_no_family_expresses_is_served_here_and_refused_by_transformers(settings, tmp_path):
    config = tiny_config(**{"windows": (8, 8)} | settings)
    expected, llm = written(tmp_path, config), LLM(tmp_path, precision="float32", threads=1)
    assert llm.config == config
    torch.testing.assert_close(llm.logprobs(TOKENS), expected, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="transom"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_shared_experts_and_a_bias_survive_quantising(tmp_path):
    expected = written(tmp_path, tiny_config(shared_experts=1, selection_bias=True))
    assert (LLM(tmp_path, precision="int8", threads=1).logprobs(TOKENS) - expected).abs().median() < 0.05


def test_format_one_keeps_its_meaning_and_other_forms_are_refused(tmp_path, refusal):
    config = ModelConfig(101, 8, 2, 1, 4, (LayerConfig(6, 4, 8),), gated=False, selection_bias=True)
    written(tmp_path, config)
    sizes = {"vocab_size": 101, "dim": 8, "heads": 2, "kv_heads": 1, "head_dim": 4, "gated": False}
    architecture = sizes | {"selection_bias": True, "layers": [{"hidden": 6, "experts": 4, "window": 8}]}
    file = tmp_path / "config.json"
    file.write_text(json.dumps({"model_type": "transom", "transom_format": 1, "architecture": architecture}))
    assert open_checkpoint(tmp_path).config == config
    for change, cause in [({"gate": True}, "architecture.gate"), ({"head_dim": 2**30}, "head_dim must be at most")]:
        edit_json(file, architecture=architecture | change)
        assert cause in refusal(tmp_path)
    edit_json(file, transom_format=2)
    assert "upgrade" in refusal(tmp_path)
