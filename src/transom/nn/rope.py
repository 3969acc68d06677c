"""Rotary positions: how fast each pair of a head's values turns."""

import math

import numpy as np

from transom.config import RopeScaling


def frequencies(head_dim: int, theta: float, scaling: RopeScaling | None = None) -> tuple[float, ...]:
    """Radians per position. Each kind of scaling slows its own share of the pairs by `factor`."""
    pairs = np.arange(head_dim // 2)
    plain = float(theta) ** (-2 * pairs / head_dim)
    if scaling is None:
        return tuple(plain.tolist())
    if scaling.kind == "linear":
        slowed = np.ones_like(plain)
    elif scaling.kind == "llama3":
        turns = scaling.original_context * plain / math.tau
        slowed = 1 - _ramp(turns, scaling.low_freq_factor, scaling.high_freq_factor)
    else:
        low, high = (  # the pairs that turn beta times over the original context
            head_dim * math.log(scaling.original_context / (math.tau * beta)) / (2 * math.log(theta))
            for beta in (scaling.beta_fast, scaling.beta_slow)
        )
        if scaling.truncate:
            low, high = math.floor(low), math.ceil(high)
        slowed = _ramp(pairs, max(low, 0), min(high, head_dim - 1))
    return tuple((plain * (1 - slowed + slowed / scaling.factor)).tolist())


def amplitude(scaling: RopeScaling | None) -> float:
    """The multiplier of cos and sin, with which YaRN keeps attention sharp over more keys."""
    if scaling is None or scaling.kind != "yarn":
        return 1.0
    if scaling.attention_factor is not None:
        return scaling.attention_factor
    return 0.1 * math.log(max(scaling.factor, 1)) + 1


def _ramp(x: np.ndarray, start: float, end: float) -> np.ndarray:
    return np.clip((x - start) / (end - start or 1e-3), 0, 1)
