"""Writing a model in the hub's format: as a family that transformers knows, or else as a type that it refuses."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from transom.checkpoint.families import FAMILIES
from transom.checkpoint.files import LazyTensor, write_json, write_tensors
from transom.checkpoint.hub import CONFIG, GENERATION, WEIGHTS
from transom.checkpoint.hub_config import LAYER_TYPES, OWN_FORMAT, OWN_TYPE, HubConfig
from transom.checkpoint.names import TensorNames, parameter_shapes
from transom.checkpoint.settings import Settings
from transom.config import ModelConfig, RopeScaling
from transom.errors import TransomError

Read = Callable[[str, slice], Tensor]  # as `Checkpoint.read`
Parts = list[tuple[str, slice]]  # runs of parameters, which laid end to end make one stored tensor


def write_hub(
    folder: Path,
    config: ModelConfig,
    read: Read,
    *,
    dtype: torch.dtype = torch.float32,
    model_type: str | None = None,
    start_token: int | None = None,
    end_tokens: Collection[int] = (),
    sampling_defaults: Mapping[str, Any] | None = None,
) -> None:
    """Write the weights, one matrix at a time, and both configs. `model_type` is the family to try first."""
    values = hub_settings(config, model_type)
    names = FAMILIES[values["model_type"]].names if values["model_type"] in FAMILIES else None

    def pieces(parts: Parts) -> Iterator[Tensor]:
        return (read(*part) for part in parts)

    tensors = {
        name: LazyTensor(shape, dtype, partial(pieces, parts))
        for name, (shape, parts) in _layout(config, names).items()
    }
    write_tensors(folder / WEIGHTS, tensors)
    ends = sorted(end_tokens)
    tokens = {"bos_token_id": start_token, "eos_token_id": ends[0] if len(ends) == 1 else ends or None}
    sampling = dict(sampling_defaults or {})
    if sampling:  # transformers calls sampling settings beside `do_sample: false` a mistake
        sampling = {"do_sample": False} if sampling.get("temperature") == 0 else sampling | {"do_sample": True}
    write_json(folder / GENERATION, tokens | sampling)
    write_json(folder / CONFIG, values | tokens | {"pad_token_id": None, "dtype": str(dtype).removeprefix("torch.")})


def hub_settings(config: ModelConfig, preferred: str | None = None) -> dict[str, Any]:
    """config.json. A family fits when its spelling of the model reads back as the same model."""
    for model_type in sorted(FAMILIES, key=lambda name: name != preferred):
        if all(FAMILIES[model_type].names.layouts(layer.experts) for layer in config.layers):
            values = _spelt_as(model_type, config)
            with suppress(TransomError):
                if _alike(HubConfig(Settings(values, Path(CONFIG))).model, config):
                    return values
    return {"model_type": OWN_TYPE, "transom_format": OWN_FORMAT, "architecture": asdict(config)}


def _alike(read: ModelConfig, meant: ModelConfig) -> bool:
    if all(layer.experts == 1 for layer in meant.layers):
        meant = replace(meant, top_k=read.top_k, renormalise=read.renormalise, selection_bias=False, shared_experts=0)
    scales = [(config.attention_scale or config.head_dim**-0.5, config.logit_scale) for config in (read, meant)]
    same_scales = all(map(math.isclose, *scales))
    return same_scales and replace(meant, attention_scale=read.attention_scale, logit_scale=read.logit_scale) == read


def _spelt_as(model_type: str, config: ModelConfig) -> dict[str, Any]:
    family = FAMILIES[model_type]
    sparse = max(config.layers, key=lambda layer: layer.experts)
    window = next(filter(None, config.windows), None)
    known = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.dim,
        "intermediate_size": min(config.layers, key=lambda layer: layer.experts).hidden,
        "moe_intermediate_size": sparse.hidden,
        "num_hidden_layers": len(config.layers),
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": config.activation.replace("gelu_tanh", "gelu_pytorch_tanh"),
        "max_position_embeddings": config.context,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "tie_word_embeddings": config.tied_embeddings,
        "attention_bias": config.attention_bias,
        "mlp_bias": config.mlp_bias,
        "clip_qkv": config.clip_qkv,
        "sliding_window": window,
        "use_sliding_window": window is not None,
        "max_window_layers": 0,
        "num_local_experts": sparse.experts,
        "num_experts_per_tok": config.top_k,
        "norm_topk_prob": config.renormalise,
        "mlp_only_layers": [index for index, layer in enumerate(config.layers) if layer.experts == 1],
        "embedding_multiplier": config.embedding_scale,
        "attention_multiplier": config.attention_scale or config.head_dim**-0.5,
        "residual_multiplier": config.residual_scale,
        "logits_scaling": 1 / config.logit_scale,
    }
    if family.mixed_windows:
        known["layer_types"] = [LAYER_TYPES[layer.window is not None] for layer in config.layers]
    values = {key: value for key, value in known.items() if key in family.defaults}
    if "norm_topk_prob" in values:  # the families that have this key also count their experts under another
        values["num_experts"] = values.pop("num_local_experts")
    if config.rope_scaling:
        values["rope_scaling"] = _rope_settings(config.rope_scaling)
    return {"architectures": [f"{family.title}ForCausalLM"], "model_type": model_type, **values}


def _rope_settings(scaling: RopeScaling) -> dict[str, Any]:
    keys = {
        "linear": (),
        "llama3": ("low_freq_factor", "high_freq_factor"),
        "yarn": ("beta_fast", "beta_slow", "truncate", "attention_factor"),
    }[scaling.kind]
    values = {key: value for key in ("factor", *keys) if (value := getattr(scaling, key)) is not None}
    original = {"original_max_position_embeddings": scaling.original_context} if keys else {}
    return {"rope_type": scaling.kind, **values, **original}


def _layout(config: ModelConfig, names: TensorNames | None) -> dict[str, tuple[tuple[int, ...], Parts]]:
    """Each stored tensor's shape and parts: `match_parameters` in reverse."""
    stored: dict[str, tuple[tuple[int, ...], Parts]] = {}
    for name, shape in parameter_shapes(config).items():
        module, _, kind = name.rpartition(".")
        role = module.rpartition(".")[2]
        is_stack = ".experts." in name
        parts = [(name, slice(at, at + 1)) for at in range(shape[0])] if is_stack else [(name, slice(None))]
        if names is None:
            stored[name] = shape, parts
            continue
        if outside := names.outside_feed_forward(module):
            stored[f"{outside}.{kind}"] = shape, parts
            continue
        layer = int(module.split(".")[1])
        layout = names.layouts(config.layers[layer].experts)[0]
        target = layout.name(names.block_prefix.format(layer=layer), role, kind)
        if layout.router is None or "{expert}" in target:
            stored |= {target.format(expert=expert): (shape[1:], [part]) for expert, part in enumerate(parts)}
        elif target in stored:  # each expert's up rows follow its gate rows
            pairs = zip(stored[target][1], parts, strict=True)
            stored[target] = (shape[0], 2 * shape[1], *shape[2:]), [part for pair in pairs for part in pair]
        else:
            stored[target] = shape, parts
    return stored
