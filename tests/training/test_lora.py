"""Adapters: trained here and read by PEFT, and the other way round."""

import math

import peft
import pytest
import torch
from hub_models import edit_json, oracle_logprobs, write_model
from safetensors.torch import save_file
from training.runs import small

from transom import LLM, TransomError
from transom.batch import Batch
from transom.checkpoint import open_checkpoint
from transom.training import train
from transom.training.loop import Run

TOKENS = list(range(6, 46))


def served(*arguments, **options):
    return LLM(*arguments, kernels="reference", threads=1, **options).logprobs(TOKENS)


def assert_near(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


def tuned(corpus, out, model, **lora):
    run = Run(small(corpus, out, model=model, learning_rate=0.02, lora={"rank": 2} | lora))
    before = run.validation_loss()
    assert run.train()["validation_loss"] < before
    return run.model.eval().requires_grad_(False)


def logprobs(model):
    return model.logits(model(Batch.of([TOKENS]))[0]).log_softmax(-1)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *((family, ["attention", "experts"]) for family in ("mixtral", "granitemoe", "qwen3_moe", "llama")),
        ("granitemoe", ["down"]),
        ("mixtral", ["value", "up"]),
    ],
)
def test_peft_and_the_engine_agree_with_the_trained_adapter(family, targets, corpus, tmp_path):
    oracle = write_model(tmp_path / "base", family, tokenizer=True)
    untuned = oracle_logprobs(oracle, TOKENS)
    expected = logprobs(tuned(corpus, tmp_path / "run", tmp_path / "base", targets=targets))
    assert (expected - untuned).abs().max() > 0.05
    assert_near(oracle_logprobs(peft.PeftModel.from_pretrained(oracle, tmp_path / "run"), TOKENS), expected)
    assert_near(served(tmp_path / "base", adapter=tmp_path / "run"), expected)
    assert_near(served(tmp_path / "run"), expected)


def test_a_model_of_no_family_takes_an_adapter_too(corpus, tmp_path):
    train(small(corpus, tmp_path / "base", architecture={"gated": False, "shared_experts": 1, "experts": [1, 4]}))
    assert_near(logprobs(tuned(corpus, tmp_path / "run", tmp_path / "base")), served(tmp_path / "run"))
    with pytest.raises(TransomError, match="'gate', and this model has no such matrix"):
        tuned(corpus, tmp_path / "other", tmp_path / "base", targets="gate")


@pytest.mark.parametrize(("family", "base", "bits"), [("granitemoe", "int8", 8), ("mixtral", "int4", 4)])
def test_stacked_experts_are_adapted_over_a_quantised_base(family, base, bits, corpus, tmp_path):
    write_model(tmp_path / "base", family, tokenizer=True, num_hidden_layers=1, hidden_size=64, intermediate_size=128)
    model = tuned(corpus, tmp_path / "run", tmp_path / "base", targets="experts", base=base)
    assert sum(weight.numel() for name, weight in model.named_parameters() if "lora" in name) == 4608
    down = model.blocks[0].moe.experts.down.weight
    assert 8 * down.panels.nbytes / math.prod(down.shape) < 1.15 * bits
    again = Run(
        small(
            corpus,
            tmp_path / "run",
            model=tmp_path / "base",
            learning_rate=0.02,
            lora={"rank": 2, "targets": "experts", "base": base},
        )
    )
    again.train()
    assert torch.equal(logprobs(again.model.eval()), logprobs(model))
    assert (served(tmp_path / "run") - logprobs(model)).abs().median() < 2 ** (2 - bits)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "down_proj", "lm_head"], "use_rslora": True}),
        ("mixtral", {"target_modules": "all-linear", "rank_pattern": {"k_proj": 5}, "alpha_pattern": {"o_proj": 1}}),
        ("granitemoe", {"target_modules": [], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}),
        ("granitemoe", {"target_modules": [], "target_parameters": ["gate_up_proj"]}),
    ],
)
def test_adapters_that_peft_wrote_are_merged_as_it_merges_them(family, settings, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, **settings)
    oracle = peft.get_peft_model(write_model(tmp_path / "base", family), config)
    oracle.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert_near(served(tmp_path / "base", adapter=tmp_path / "adapter"), oracle_logprobs(oracle, TOKENS))


@pytest.fixture
def one_expert(tmp_path):
    """An adapter as PEFT wrote it when each expert was a module."""
    a, b, key = torch.randn(2, 32), torch.randn(48, 2), "base_model.model.model.layers.1.block_sparse_moe.experts.2.w3"
    peft.LoraConfig(r=2, lora_alpha=6, target_modules=["w3"]).save_pretrained(tmp_path)
    save_file({f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}, tmp_path / "adapter_model.safetensors")
    return 3 * b @ a


def test_an_adapter_of_single_experts_changes_those_alone_and_the_fingerprint(mixtral, one_expert, tmp_path):
    base, adapted, name = open_checkpoint(mixtral), open_checkpoint(mixtral, tmp_path), "blocks.1.moe.experts.up.weight"
    change = adapted.read(name, slice(1, 3)) - base.read(name, slice(1, 3))
    assert_near(change, torch.stack((0 * one_expert, one_expert)))
    edit_json(tmp_path / "adapter_config.json", lora_alpha=7)
    assert len({base.fingerprint, adapted.fingerprint, open_checkpoint(mixtral, tmp_path).fingerprint}) == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"use_dora": True}, "use_dora"), ({"init_lora_weights": "pissa"}, "pissa"), ({"r": 4}, "has shape")],
)
def test_an_adapter_that_would_merge_wrongly_is_refused(change, cause, mixtral, one_expert, tmp_path):
    edit_json(tmp_path / "adapter_config.json", **change)
    with pytest.raises(TransomError, match=cause):
        open_checkpoint(mixtral, tmp_path)


def test_an_adapter_for_another_model_or_for_none_is_refused(one_expert, tmp_path):
    write_model(tmp_path / "llama", "llama")
    with pytest.raises(TransomError, match="not a LoRA pair for a matrix of"):
        open_checkpoint(tmp_path / "llama", tmp_path)
    with pytest.raises(TransomError, match="give this adapter beside its model"):
        open_checkpoint(tmp_path)
