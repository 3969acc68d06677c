"""Drafts looked up in a request's own context, and sized by what they are measured to gain.

A draft changes no result: its tokens are accepted only where they equal the ones that were sampled anyway.
"""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from transom.engine.request import Request

ORDERS = (4, 2)  # lengths of the runs of tokens that are indexed
REACH = 1 << 17  # tokens of a prompt that are indexed, from its end
LONGEST_DRAFT = 31
EDIT = 8  # a match that breaks is taken up again if it goes on within this many tokens
# How often a match goes on, by the bit length of its length (1, 2-3, 4-7, ...), until the request shows its own rates.
FIRST_RATES = (0.0, 0.5, 0.3, 0.5, 0.7, 0.85, 0.95)
LONG_MATCH = 1 << (len(FIRST_RATES) - 2)
WORTH_TRYING = 0.2  # the least chance of acceptance for which a token is drafted
FIRST_EXPONENT = 0.5
RELEARN_STEPS = 512  # the exponents then drift back, so that a size once found slow is tried again
MARGIN = 1.1  # the least expected speed-up


class Lookup:
    """Follows the latest earlier place where a request's last tokens occurred. Constant work and memory per token."""

    def __init__(self, tokens: "array[int]") -> None:
        self.tokens = tokens
        self.source = self.matched = 0  # the `matched` tokens before `source` equal the last ones
        self.broke = (0, -EDIT)  # `source` and `seen` when a match last broke
        self.rates = list(FIRST_RATES)
        self.trials = [3] * len(FIRST_RATES)
        self.seen = len(tokens)
        first = max(self.seen - REACH, 0)
        self.mask = (1 << (4 * (self.seen - first + 2048)).bit_length()) - 1
        self.table = array("i", bytes(4 * (self.mask + 1)))  # a run's hash gives the position after it; may collide
        recent = np.array(tokens[first:], np.int64)
        for order in ORDERS:
            if (runs := len(recent) - order) > 0:
                slots = self._slot([recent[offset : offset + runs] for offset in range(order)])
                np.frombuffer(self.table, np.int32)[slots] = np.arange(first + order, self.seen)
        self._index()

    def catch_up(self) -> None:
        """Take in the new tokens. Each tests the current match, drafted or not, so the rates cost nothing to learn."""
        while self.seen < len(self.tokens):
            if self.matched:
                went_on, kind = self.tokens[self.source] == self.tokens[self.seen], _kind(self.matched)
                self.trials[kind] = min(self.trials[kind] + 1, 64)
                self.rates[kind] += (went_on - self.rates[kind]) / self.trials[kind]
                if not went_on and self.matched >= ORDERS[0]:
                    self.broke = self.source, self.seen
                self.source, self.matched = self.source + 1, self.matched + 1 if went_on else 0
            self.seen += 1
            self._index()

    def chances(self, most: int) -> list[float]:
        """For each token of a draft, the chance that it is accepted with all before it."""
        chances: list[float] = []
        chance = 1.0
        while (
            len(chances) < most and (chance := chance * self.rates[_kind(self.matched + len(chances))]) > WORTH_TRYING
        ):
            chances.append(chance)
        return chances

    def draft(self, length: int) -> list[int]:
        known = self.tokens[self.source : self.source + length].tolist()
        return (known * length)[:length] if len(known) < length else known  # a match that reaches the end is a cycle

    def _index(self) -> None:
        tokens, end = self.tokens, self.seen
        for order in ORDERS:
            if order <= end:
                slot = self._slot(tokens[end - order : end])
                source, self.table[slot] = self.table[slot], end
                if source and source < end and source != self.source and self.matched < LONG_MATCH:
                    length, most = 0, min(source, LONG_MATCH)
                    while length < most and tokens[source - length - 1] == tokens[end - length - 1]:
                        length += 1
                    if length >= order and length > self.matched:
                        self.source, self.matched = source, length
        if not self.matched:
            self.source, (source, when) = 0, self.broke
            if end - when < EDIT and tokens[end - 1] in (near := tokens[source : min(source + EDIT, end - 1)]):
                self.source, self.matched = source + near.index(tokens[end - 1]) + 1, 1

    def _slot(self, run: Sequence[Any]) -> Any:
        """Hash a run of token ids, or many at once when each entry is an array."""
        value = 0
        for token in run:
            value = (value + token + 1) * 0x3779B1E5 % 0x7FFFFFFF
        return value & self.mask


def _kind(matched: int) -> int:
    return min(matched, LONG_MATCH).bit_length()


class Speculator:
    """Checking n times the tokens takes n ** exponent times as long; each size of step has its measured exponent."""

    def __init__(self) -> None:
        self.lookups: dict[Request, Lookup] = {}
        self.plain_seconds: dict[int, float] = {}  # a step with no drafts, by its number of streams
        self.exponents: dict[tuple[int, int], float] = {}
        self.steps = 0

    def draft(self, requests: Sequence[Request], most: int) -> dict[Request, list[int]]:
        """The drafts, of `most` tokens in all, that give the most expected tokens per second."""
        offers: list[tuple[float, int]] = []
        for index, request in enumerate(requests):
            if not request.output_tokens:
                continue
            if (lookup := self.lookups.get(request)) is None:
                lookup = self.lookups[request] = Lookup(request.tokens)
            lookup.catch_up()
            room = min(LONGEST_DRAFT, request.limit - len(request.tokens) - 1)
            offers += [(chance, index) for chance in lookup.chances(room)]
        offers.sort(reverse=True)
        streams = len(requests)
        expected, best, taken = float(streams), streams * MARGIN, 0
        for count, (chance, _) in enumerate(offers[:most], 1):
            expected += chance
            rate = expected / (1 + count / streams) ** self._exponent(streams, streams + count)
            if rate > best:
                best, taken = rate, count
        lengths: dict[Request, int] = {}
        for _, index in offers[:taken]:
            lengths[requests[index]] = lengths.get(requests[index], 0) + 1
        return {request: self.lookups[request].draft(length) for request, length in lengths.items()}

    def observe(self, streams: int, tokens: int, seconds: float) -> None:
        """Learn from a step that only decoded. Bounds keep a stall of the machine from counting for much."""
        self.steps += 1
        if self.steps % RELEARN_STEPS == 0:
            self.exponents = {size: (3 * value + FIRST_EXPONENT) / 4 for size, value in self.exponents.items()}
        plain = self.plain_seconds.get(streams)
        if tokens == streams:
            self.plain_seconds[streams] = (
                seconds if plain is None else min(seconds + plain, 2.5 * min(seconds, plain)) / 2
            )
        elif plain and seconds:
            measured = min(max(math.log(seconds / plain) / math.log(tokens / streams), 0.05), 1)
            self.exponents[_size(streams, tokens)] = 0.75 * self._exponent(streams, tokens) + 0.25 * measured

    def forget(self, request: Request) -> None:
        self.lookups.pop(request, None)

    def _exponent(self, streams: int, tokens: int) -> float:
        """A size not yet tried is taken to behave like the one below it."""
        return self.exponents.get(_size(streams, tokens)) or self.exponents.get(
            _size(streams, (tokens + 1) // 2), FIRST_EXPONENT
        )


def _size(streams: int, tokens: int) -> tuple[int, int]:
    return streams.bit_length(), (tokens - 1).bit_length()
