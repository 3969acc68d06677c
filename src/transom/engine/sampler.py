"""From a row of logits to a token. NumPy only: PyTorch's threads would spin against the kernels'."""

import math
import secrets
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np

from transom.engine.request import Constraint, Logprob
from transom.engine.sampling import Sampling
from transom.errors import TransomError

BLOCK = 256  # a running sum is slow, so it is taken over blocks and then within one


class Sampler:
    """The choice at a position depends on the seed, the logits and the request's own tokens, and on nothing else."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], vocab: int, constraint: Constraint | None) -> None:
        self.sampling, self.constraint = sampling, constraint
        self.seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed)
        self.greedy = (sampling.temperature or 0) < 1e-6 or sampling.top_k == 1 or sampling.top_p == 0
        self.produced: set[int] = set()
        self.offsets = None  # [vocab]: biases, less the presence and frequency penalties so far
        if sampling.logit_bias or sampling.presence_penalty or sampling.frequency_penalty:
            self.offsets = np.zeros(vocab, np.float32)
            for token, bias in (sampling.logit_bias or {}).items():
                self.offsets[token] = bias
        self.repeated = None if sampling.repetition_penalty in (None, 1) else np.unique(prompt)

    def choose(self, logits: np.ndarray, position: int) -> int:
        """Pick the token at `position` and remember it. `logits` is left as it was."""
        best = _best(logits)
        if self.constraint or self.offsets is not None or self.repeated is not None:
            logits = self._adjusted(logits)
            best = int(logits.argmax())
            if logits[best] == -math.inf:
                raise TransomError("no token can continue the required format; loosen the schema")
        token = best if self.greedy else self._draw(logits, logits[best], position)
        self._remember(token)
        return token

    def _adjusted(self, logits: np.ndarray) -> np.ndarray:
        logits = logits.copy()
        if self.repeated is not None and (penalty := self.sampling.repetition_penalty):
            seen = logits[self.repeated]
            logits[self.repeated] = np.where(seen > 0, seen / penalty, seen * penalty)
        if self.offsets is not None:
            logits += self.offsets
        if self.constraint:
            self.constraint.mask(logits)
        return logits

    def _draw(self, logits: np.ndarray, highest: float, position: int) -> int:
        """Temperature, top-k, top-p and min-p, in that order. Tokens tied at a cut all stay."""
        sampling, ids = self.sampling, None
        if sampling.top_k and sampling.top_k < len(logits):
            ids = _likeliest(logits, sampling.top_k)
            logits = logits[ids]
        weights = logits - highest
        weights *= 1 / float(sampling.temperature or 1)
        np.exp(weights, out=weights)
        floor = sampling.min_p or 0.0
        if sampling.top_p and sampling.top_p < 1:
            floor = max(floor, _nucleus_floor(weights, sampling.top_p))
        if floor:
            kept = np.flatnonzero(weights >= floor)
            ids, weights = kept if ids is None else ids[kept], weights[kept]
        index = _pick(weights, _uniform(self.seed, position))
        return index if ids is None else int(ids[index])

    def _remember(self, token: int) -> None:
        if self.constraint:
            self.constraint.accept(token)
        if self.offsets is not None:
            presence = 0 if token in self.produced else self.sampling.presence_penalty or 0
            self.offsets[token] -= presence + (self.sampling.frequency_penalty or 0)
            self.produced.add(token)
        if self.repeated is not None and token not in self.repeated:
            self.repeated = np.append(self.repeated, token)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Of one row."""
    shifted = logits - logits[_best(logits)]
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def describe(logits: np.ndarray, token: int, alternatives: int) -> Logprob:
    logprobs = log_softmax(logits)
    top = _likeliest(logprobs, min(alternatives, len(logits))) if alternatives else np.arange(0)
    top = top[np.argsort(-logprobs[top], kind="stable")[:alternatives]]
    return Logprob(token, float(logprobs[token]), list(zip(top.tolist(), logprobs[top].tolist(), strict=True)))


def _best(logits: np.ndarray) -> int:
    best = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[best]):
        raise TransomError("the model's logits are not finite; check its weights, or try a higher precision")
    return best


def _likeliest(logits: np.ndarray, count: int) -> np.ndarray:
    return np.flatnonzero(logits >= np.partition(logits, -count)[-count])


def _nucleus_floor(weights: np.ndarray, share: float) -> float:
    """The least weight among the fewest tokens that together hold `share` of the total. Linear time."""
    total = float(weights.sum())
    wanted = share * total
    # Weights under this bound hold less than 1 - share between them, however many they are.
    candidates = weights[weights >= min((total - wanted) / len(weights), 1)]
    while len(candidates) > 2 * BLOCK:
        half = len(candidates) // 2
        candidates.partition(half)
        if (upper := float(candidates[half:].sum())) >= wanted:
            candidates = candidates[half:]
        else:
            candidates, wanted = candidates[:half], wanted - upper
    ranked = np.sort(candidates)[::-1]
    return float(ranked[min(int(ranked.cumsum().searchsorted(wanted)), len(ranked) - 1)])


def _pick(weights: np.ndarray, uniform: float) -> int:
    """Invert the cumulative distribution. A weight of zero is never picked."""
    if len(weights) <= BLOCK:
        return _invert(weights, uniform)[0]
    block, within = _invert(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)), uniform)
    return block * BLOCK + _invert(weights[block * BLOCK : (block + 1) * BLOCK], within)[0]


def _invert(weights: np.ndarray, uniform: float) -> tuple[int, float]:
    """The entry in which `uniform` falls, and how far into it."""
    ends = weights.cumsum(dtype=np.float64)
    point = min(uniform, 1 - 1e-12) * ends[-1]
    index = int(ends.searchsorted(point, side="right"))
    return index, float((point - (ends[index - 1] if index else 0)) / weights[index])


def _uniform(seed: int, position: int) -> float:
    return int.from_bytes(blake2b(b"%d %d" % (seed, position), digest_size=8).digest()) / 2**64
