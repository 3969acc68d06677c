"""Perplexity, and how far one model's predictions lie from another's, by llama-perplexity's method."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Protocol

import numpy as np

from transom.errors import TransomError
from transom.text import Tokenizer


class Scorer(Protocol):
    def iter_logprobs(self, prompt: Sequence[int], start: int = 0) -> Iterator[np.ndarray]: ...


@dataclass(frozen=True)
class Corpus:
    chunks: list[list[int]]  # each is read alone
    skip: int  # a chunk's predictions count from this position on

    @property
    def scored_tokens(self) -> int:
        return sum(len(chunk) - 1 - self.skip for chunk in self.chunks)


@dataclass(frozen=True)
class Quality:
    tokens: int
    perplexity: float
    base_perplexity: float | None = None
    kl_divergence: float | None = None  # the mean of KL(base || model), in nats
    top1_agreement: float | None = None


def split_chunks(
    tokenizer: Tokenizer, text: str, seq_len: int = 512, chunks: int | None = None, skip: int | None = None
) -> Corpus:
    """Cut a text into whole chunks. The model's start token, if it has one, replaces each chunk's first token."""
    skip = seq_len // 2 if skip is None else skip
    if not 0 <= skip < seq_len - 1:
        raise TransomError(f"skipping {skip} of {seq_len} positions leaves nothing to score; use longer chunks")
    start, tokens = tokenizer.encode(""), tokenizer.encode(tokenizer.quote(text))
    count = chunks or max(len(tokens) // seq_len, 1)
    if len(tokens) < count * seq_len:
        raise TransomError(
            f"the text has {len(tokens):,} tokens, fewer than {count} x {seq_len:,}; "
            "give more text, or lower --seq-len or --chunks"
        )
    return Corpus([start + tokens[at + len(start) : at + seq_len] for at in range(0, count * seq_len, seq_len)], skip)


def compare(corpus: Corpus, model: Scorer, base: Scorer | None = None) -> Iterator[tuple[float, ...]]:
    """For each scored token: its loss, and with a base, the base's loss, the divergence and whether they agree."""
    for chunk in corpus.chunks:
        rows = model.iter_logprobs(chunk[:-1], corpus.skip)
        base_rows = base.iter_logprobs(chunk[:-1], corpus.skip) if base else repeat(None)
        for row, base_row, token in zip(rows, base_rows, chunk[corpus.skip + 1 :], strict=False):
            if base_row is None:
                yield (-row[token],)
            else:
                divergence = (np.exp(base_row) * (base_row - row)).sum()
                yield -row[token], -base_row[token], divergence, row.argmax() == base_row.argmax()


def summarise(scores: Iterable[tuple[float, ...]]) -> Quality:
    table = np.array(list(scores), np.float64)
    means = table.mean(0).tolist()
    return Quality(len(table), *map(math.exp, means[:2]), *means[2:])
