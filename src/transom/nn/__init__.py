"""The model: one definition for every family, device and precision."""

from transom.nn.attention import SlidingWindowAttention
from transom.nn.layers import Linear, RMSNorm
from transom.nn.model import Block, Model
from transom.nn.moe import Experts, Router, Routing, SparseMoE

__all__ = ["Block", "Experts", "Linear", "Model", "RMSNorm", "Router", "Routing", "SlidingWindowAttention", "SparseMoE"]
