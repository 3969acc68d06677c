"""What each family on the hub calls its settings and tensors. Adding a family is adding a row to FAMILIES."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transom.checkpoint.names import FeedForwardNames, TensorNames
from transom.config import QKNorm


@dataclass(frozen=True)
class Family:
    title: str  # transformers' class is this and "ForCausalLM"
    defaults: Mapping[str, Any]  # every key of config.json that the family reads, with its value when absent
    feed_forward: tuple[FeedForwardNames, ...]  # the ways to store a feed-forward layer, the published one first
    qk_norm: QKNorm | None = None
    mixed_windows: bool = False  # transformers obeys `layer_types`

    @property
    def names(self) -> TensorNames:
        return TensorNames(MODULES, "model.layers.{layer}.", BLOCK_MODULES, self.feed_forward)


MODULES = {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
BLOCK_MODULES = {
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "moe_norm": "post_attention_layernorm",
}

# Each row gives a prefix, then the router and the gate, up and down matrices.
DENSE = FeedForwardNames("mlp.", None, "gate_proj.weight", "up_proj.weight", "down_proj.weight")
NUMBERED = FeedForwardNames(
    "block_sparse_moe.", "gate.weight", *(f"experts.{{expert}}.{matrix}.weight" for matrix in ("w1", "w3", "w2"))
)
NAMED = FeedForwardNames(
    "mlp.", "gate.weight", *(f"experts.{{expert}}.{matrix}_proj.weight" for matrix in ("gate", "up", "down"))
)
FUSED = FeedForwardNames("mlp.", "gate.weight", "experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj")
GRANITE = FeedForwardNames(
    "block_sparse_moe.", "router.layer.weight", "input_linear.weight", "input_linear.weight", "output_linear.weight"
)
GRANITE_FUSED = FeedForwardNames("block_sparse_moe.", "router.weight", FUSED.gate, FUSED.up, FUSED.down)

# What holds in a family that does not read the key.
PLAIN = {
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "use_sliding_window": True,
    "max_window_layers": 0,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
}

_COMMON = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}
_LLAMA = _COMMON | {"attention_bias": False, "mlp_bias": False}
_MISTRAL = _COMMON | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "layer_types": None,
}
_EIGHT_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_MIXTRAL = _MISTRAL | _EIGHT_EXPERTS | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
_MULTIPLIERS = {"embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1}
_GRANITE_MOE = _COMMON | _MULTIPLIERS | _EIGHT_EXPERTS | {"attention_bias": False}
_OLMOE = _COMMON | {
    "vocab_size": 50304,
    "hidden_size": 2048,
    "intermediate_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 50279,
    "attention_bias": False,
    "clip_qkv": None,
    "num_local_experts": 64,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
}
_QWEN = _COMMON | {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "eos_token_id": None,
    "attention_bias": False,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "layer_types": None,
}
_QWEN3 = _QWEN | {"intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128, "max_window_layers": 28}
_QWEN3_MOE = _QWEN | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}

FAMILIES = {  # by model_type; a new model is written as the first that can express it
    "mistral": Family("Mistral", _MISTRAL, (DENSE,)),
    "ministral": Family("Ministral", _MISTRAL, (DENSE,), mixed_windows=True),
    "mixtral": Family("Mixtral", _MIXTRAL, (NUMBERED, FUSED)),
    "llama": Family("Llama", _LLAMA, (DENSE,)),
    "granite": Family("Granite", _LLAMA | _MULTIPLIERS, (DENSE,)),
    "granitemoe": Family("GraniteMoe", _GRANITE_MOE, (GRANITE, GRANITE_FUSED)),
    "olmoe": Family("Olmoe", _OLMOE, (NAMED, FUSED), qk_norm="projection"),
    "qwen3": Family("Qwen3", _QWEN3, (DENSE,), qk_norm="head", mixed_windows=True),
    "qwen3_moe": Family("Qwen3Moe", _QWEN3_MOE, (NAMED, FUSED, DENSE), qk_norm="head"),
}
