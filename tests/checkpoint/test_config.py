"""config.json and generation_config.json: their spellings, and what is refused."""

import json

import pytest
from hub_models import edit_json

from transom import TransomError
from transom.checkpoint import open_checkpoint, read_config
from transom.checkpoint.families import FAMILIES

ALTERNATING = ["full_attention", "sliding_attention"] * 2


@pytest.fixture
def config_of(tmp_path):
    def config_of(model_type, **values):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | values))
        return read_config(tmp_path)

    return config_of


@pytest.mark.parametrize("family", ["mistral", "ministral", "mixtral"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("spelling", "windows"),
    [
        ({"sliding_window": None}, [None] * 4),
        ({"sliding_window": 4}, [4] * 4),
        ({"sliding_window": [None, 4]}, [None, 4, None, 4]),
        ({"sliding_window": [4, 4, 4, 8]}, [4, 4, 4, 8]),
        ({"sliding_window": 4, "layer_types": ALTERNATING}, [None, 4, None, 4]),
    ],
    ids=str,
)
def test_windows_in_every_spelling(config_of, family, nested, spelling, windows):
    values = spelling | {"num_hidden_layers": 4}
    config = config_of(family, **{"text_config": values} if nested else values)
    assert [layer.window for layer in config.layers] == windows


def test_an_absent_window_is_not_a_null_one(config_of):
    assert config_of("mistral").windows == (4096,)
    assert config_of("mixtral").windows == (None,)


def test_a_qwen_window_counts_only_when_switched_on(config_of):
    assert config_of("qwen3_moe", sliding_window=8).windows == (None,)
    config = config_of("qwen3", sliding_window=8, use_sliding_window=True, num_hidden_layers=3, max_window_layers=2)
    assert [layer.window for layer in config.layers] == [None, None, 8]


@pytest.mark.parametrize("family", ["mixtral", "olmoe", "qwen3_moe"])
@pytest.mark.parametrize("key", ["num_experts", "num_local_experts"])
def test_experts_are_counted_under_either_name(config_of, family, key):
    assert config_of(family, **{key: 11}).layers[0].experts == 11


def test_null_head_sizes_are_derived(config_of):
    config = config_of("mistral", hidden_size=40, num_attention_heads=4, head_dim=None, num_key_value_heads=None)
    assert (config.head_dim, config.kv_heads) == (10, 4)


def test_yarn_extends_the_context(config_of):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert config_of("qwen3_moe", max_position_embeddings=40960, rope_scaling=yarn).context == 131072


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, 'not "gpt2"'),
        ({"model_type": None}, "model_type must be one of mistral"),
        ({"model_type": "llama"}, "this model_type has no window"),
        ({"architectures": ["MixtralForSequenceClassification"]}, "MixtralForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_act": "relu2"}, 'not "relu2"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor"),
        ({"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'not "dynamic"'),
        ({"rope_scaling": {"factor": 2}}, "add rope_type"),
        ({"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor must be a number"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be a JSON object"),
        ({"rope_parameters": {"full_attention": {}}}, "given for sliding_attention"),
        (
            {
                "layer_types": ALTERNATING[:2],
                "rope_parameters": {"full_attention": {"rope_theta": 10}, "sliding_attention": {"rope_theta": 20}},
            },
            "differs between layer types",
        ),
        ({"layer_types": ["full_attention", "linear_attention"]}, 'not "linear_attention"'),
        ({"layer_types": ALTERNATING}, "each of the 2 layers"),
        ({"layer_types": ALTERNATING[:2], "sliding_window": None}, "layer_types[1] is sliding_attention"),
        ({"sliding_window": [4, 4, 4]}, "divides the 2 layers"),
        ({"sliding_window": []}, "divides the 2 layers"),
        ({"sliding_window": 0}, "sliding_window must be a whole number"),
        ({"Sliding_Window": 4}, "must be spelt 'sliding_window'"),
        ({"hidden_size": "32"}, 'hidden_size must be a whole number from 1 to 1048576, not "32"'),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_local_experts": 10**9}, "num_local_experts"),
        ({"num_experts": 3}, "disagree"),
        ({"num_experts_per_tok": 5}, "only 4 experts"),
        ({"num_key_value_heads": 3}, "3 key/value heads"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "true or false"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(single, refusal, changes, cause):
    edit_json(single / "config.json", **changes)
    message = refusal(single)
    assert message.startswith("FOLDER/config.json")
    assert cause in message


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen3_moe"])
def test_no_value_of_any_key_ends_in_a_traceback(config_of, family):
    values = [None, True, -1, 0, 1.5, 10**400, float("inf"), "a\nb", [], [None], [[1]], {}, {"a\nb": 1}]
    rope = {"rope_type": "yarn", "factor": 2, "mscale": 1, "mscale_all_dim": 1}
    messages = []
    for value in values:
        keys = [*FAMILIES[family].defaults, "text_config", "architectures", "rope_scaling", "rope_parameters"]
        cases = [{key: value} for key in keys] + [{"rope_scaling": rope | {key: value}} for key in [*rope, "beta_fast"]]
        for case in cases:
            try:
                config_of(family, **{"num_hidden_layers": 2} | case)
            except TransomError as error:
                messages.append(str(error))
    assert len(messages) > 100
    assert not [message for message in messages if "\n" in message]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_open(sharded, encoding):
    expected = open_checkpoint(sharded).config
    for file in sharded.glob("*.json"):
        file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert open_checkpoint(sharded).config == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "not valid JSON"), ('{"a": 1,}', "line 1"), ("[" * 100_000, "not valid JSON"), ("[]", "a JSON object")],
    ids=["empty", "comma", "deep", "list"],
)
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors.index.json"])
def test_broken_json_is_refused(sharded, refusal, name, text, cause):
    (sharded / name).write_text(text)
    message = refusal(sharded)
    assert f"FOLDER/{name}" in message
    assert cause in message


@pytest.mark.parametrize(
    ("in_config", "generation", "expected"),
    [
        (2, {"eos_token_id": [2, 7]}, {2, 7}),
        (2, {"eos_token_id": 0}, {0}),
        ([3, 4], {}, {3, 4}),
        (5, None, {5}),
        (None, None, set()),
        ([-1, 9, 50_000], None, {9}),
    ],
)
def test_end_tokens_come_from_the_generation_config_first(single, in_config, generation, expected):
    edit_json(single / "config.json", eos_token_id=in_config)
    (single / "generation_config.json").unlink()
    if generation is not None:
        (single / "generation_config.json").write_text(json.dumps(generation))
    assert open_checkpoint(single).end_tokens == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"temperature": 0, "top_k": 0, "min_p": None}, {"temperature": 0}),
        ({"top_k": -1, "top_p": 0.9, "repetition_penalty": 1.1}, {"top_p": 0.9, "repetition_penalty": 1.1}),
    ],
)
def test_sampling_defaults(single, given, expected):
    edit_json(single / "generation_config.json", **given)
    assert open_checkpoint(single).sampling_defaults == expected


@pytest.mark.parametrize("given", [{"top_p": 7}, {"temperature": "hot"}, {"top_k": 1.5}, {"eos_token_id": "</s>"}])
def test_a_bad_generation_setting_is_refused(single, refusal, given):
    edit_json(single / "generation_config.json", **given)
    assert f"generation_config.json: {next(iter(given))} must be" in refusal(single)
