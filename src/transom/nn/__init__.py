"""The model: one definition for every family, device and precision."""

from transom.nn.attention import SlidingWindowAttention
from transom.nn.layers import Linear, LoRA, RMSNorm
from transom.nn.model import Block, Model
from transom.nn.moe import Experts, SparseMoE
from transom.nn.router import Router, Routing, RoutingPolicy

__all__ = [
    "Block",
    "Experts",
    "Linear",
    "LoRA",
    "Model",
    "RMSNorm",
    "Router",
    "Routing",
    "RoutingPolicy",
    "SlidingWindowAttention",
    "SparseMoE",
]
