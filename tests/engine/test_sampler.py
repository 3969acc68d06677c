import math

import numpy as np
import pytest
import torch

from transom import TransomError
from transom.engine import Sampling, sampler
from transom.engine.sampler import Sampler, describe


def draws(logits, count, **options):
    chooser = Sampler(Sampling(seed=0, **options).with_defaults({}), [0], len(logits), None)
    return [chooser.choose(logits, position) for position in range(count)]


@pytest.mark.parametrize("spread", [0.3, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"top_p": 0.9},
        {"top_p": 0.05},
        {"top_k": 600},
        {"min_p": 0.4},
        {"temperature": 1.5, "top_k": 900, "top_p": 0.8, "min_p": 0.01, "repetition_penalty": 1.7},
    ],
)
def test_tokens_follow_the_distribution_that_transformers_samples(options, spread, monkeypatch):
    from transformers.generation import logits_process as warp

    logits = np.random.default_rng(0).normal(0, spread, 3000).astype(np.float32)
    prompt = list(range(0, 3000, 7))
    stages = {
        "repetition_penalty": warp.RepetitionPenaltyLogitsProcessor,
        "temperature": warp.TemperatureLogitsWarper,
        "top_k": warp.TopKLogitsWarper,
        "top_p": warp.TopPLogitsWarper,
        "min_p": warp.MinPLogitsWarper,
    }
    expected = torch.tensor(logits, dtype=torch.float64)[None]
    for name, stage in stages.items():
        expected = stage(options[name])(torch.tensor([prompt]), expected) if name in options else expected
    expected = expected[0].softmax(0).numpy()
    # The middle of each token's share of [0, 1) must pick that token.
    likely = np.flatnonzero(expected > 1e-4)[::5]
    middles = (expected.cumsum() - expected / 2)[likely]
    monkeypatch.setattr(sampler, "_uniform", lambda seed, position: middles[position])
    sampling, before = Sampling(**options).with_defaults({}), logits.copy()
    assert [Sampler(sampling, prompt, 3000, None).choose(logits, i) for i in range(len(likely))] == likely.tolist()
    assert (logits == before).all()


def test_draws_at_different_positions_are_independent():
    shares = np.array([0.5, 0.3, 0.2])
    tokens = np.array(draws(np.log(shares).astype(np.float32), 6000))
    pairs = np.bincount(3 * tokens[1:] + tokens[:-1]) / 5999
    assert pairs == pytest.approx(np.outer(shares, shares).ravel(), abs=0.02)


@pytest.mark.parametrize("uniform", [0.0, 1.0])
def test_a_forbidden_token_is_never_drawn(uniform, monkeypatch):
    logits = np.full(1000, -math.inf, np.float32)
    logits[[300, 700]] = 0
    monkeypatch.setattr(sampler, "_uniform", lambda *_: uniform)
    assert draws(logits, 1) == [700 if uniform else 300]


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1e-40}, {"top_p": 0}, {"top_k": 1}])
def test_the_narrowest_settings_are_greedy(options):
    assert set(draws(np.float32([1, 1.01, 1]), 30, **options)) == {1}


def test_penalties_count_the_output_and_biases_add():
    logits = np.float32([3, 1.75, 0])
    assert draws(logits, 5, temperature=0, frequency_penalty=1) == [0, 0, 1, 0, 1]
    assert draws(logits, 4, temperature=0, presence_penalty=2) == [0, 1, 0, 0]
    assert draws(logits, 3, temperature=0, repetition_penalty=2) == [1, 0, 0]  # 0 is in the prompt
    assert draws(logits, 1, temperature=0, logit_bias={2: 3.5}) == [2]


def test_alternatives_are_the_likeliest_first():
    logits = np.log(np.float32([0.1, 0.6, 0.3])) + 5
    found = describe(logits, 0, 9)
    assert [token for token, _ in found.top] == [1, 2, 0]
    assert np.exp([found.logprob, found.top[0][1]]) == pytest.approx([0.1, 0.6], rel=1e-5)
    assert describe(logits, 0, 0).top == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", math.nan),
        ("temperature", "hot"),
        ("top_p", 1.5),
        ("top_k", 2.5),
        ("max_tokens", -1),
        ("max_tokens", True),
        ("repetition_penalty", 0),
        ("stop", [""]),
        ("stop", 3),
        ("logit_bias", {"1": 1}),
        ("logit_bias", {1: math.inf}),
    ],
)
def test_a_wrong_setting_is_refused_by_name(name, value):
    with pytest.raises(TransomError, match=name):
        Sampling(**{name: value})


def test_only_unset_values_take_the_checkpoints_defaults():
    sampling = Sampling(temperature=0, stop="end").with_defaults({"temperature": 0.6, "top_p": 0.9})
    assert (sampling.temperature, sampling.top_p, sampling.top_k, sampling.stop) == (0, 0.9, 0, ("end",))
