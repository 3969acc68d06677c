"""Grouped-query attention over a sliding window."""

from typing import Any

import torch
from torch import Tensor

from transom.batch import Batch
from transom.config import QKNorm, RopeScaling, check_heads, require_choice, require_count, require_positive
from transom.nn import rope
from transom.nn.layers import Layer, Linear, RMSNorm
from transom.ops import AttentionSpec


class SlidingWindowAttention(Layer):
    """Query i sees the keys i - window < j <= i, and the first `sinks`. A window of None sees every earlier key."""

    def __init__(
        self,
        dim: int,
        heads: int,
        kv_heads: int | None = None,
        window: int | None = None,
        *,
        head_dim: int | None = None,
        sinks: int = 0,
        rope_theta: float = 1e6,
        rope_scaling: RopeScaling | None = None,
        scale: float | None = None,
        bias: bool = False,
        qk_norm: QKNorm | None = None,
        norm_eps: float = 1e-5,
        clip: float | None = None,
    ) -> None:
        super().__init__()
        require_positive(dim=dim, heads=heads, window=window)
        kv_heads = heads if kv_heads is None else kv_heads
        head_dim = dim // heads if head_dim is None else head_dim
        check_heads(heads, kv_heads, head_dim)
        require_count(sinks=sinks)
        if qk_norm is not None:
            require_choice("qk_norm", qk_norm, QKNorm)
        self.spec = AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5 if scale is None else scale,
            window=window,
            sinks=0 if window is None else sinks,
            frequencies=rope.frequencies(head_dim, rope_theta, rope_scaling),
            amplitude=rope.amplitude(rope_scaling),
        )
        self.query = Linear(heads * head_dim, dim, bias=bias)
        self.key = Linear(kv_heads * head_dim, dim, bias=bias)
        self.value = Linear(kv_heads * head_dim, dim, bias=bias)
        self.output = Linear(dim, heads * head_dim, bias=bias)
        self.query_norm, self.key_norm = (
            RMSNorm(head_dim if qk_norm == "head" else count * head_dim, norm_eps) if qk_norm else None
            for count in (heads, kv_heads)
        )
        self.clip = clip

    def forward(self, x: Tensor, batch: Batch | None = None, cache: Any = None, rows: Tensor | None = None) -> Tensor:
        """Attend over x [tokens, dim] as `batch` lays it out, and return `rows` of the result (all when None).

        With no batch, x is [..., length, dim]: whole sequences of one length.
        """
        if batch is None:
            sequences = torch.zeros(x.shape[:-1], dtype=torch.int64).flatten().split(x.shape[-2])
            return self.forward(x.flatten(0, -2), Batch.of(sequences, x.device)).view(x.shape)
        q, k, v = self.query(self.ops.take(x, rows)), self.key(x), self.value(x)
        if self.query_norm and self.key_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        if self.clip is not None:
            q, k, v = (self.ops.clamp(part, self.clip) for part in (q, k, v))
        return self.output(self.ops.attention(q, k, v, self.spec, batch, cache, rows))
