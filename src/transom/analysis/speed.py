"""Prompt and decode rates, timed through `generate` as a user would meet them."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from transom.config import ModelConfig
from transom.errors import TransomError


class Generator(Protocol):
    @property
    def config(self) -> ModelConfig: ...

    def generate(self, prompts: Any, sampling: Any = None, **options: Any) -> Any: ...


@dataclass(frozen=True)
class Rate:
    work: str  # prompt or decode
    streams: int
    tokens: int  # for each stream
    tokens_per_second: float  # over all streams


def measure(
    llm: Generator,
    prompt_tokens: Sequence[int] = (512,),
    streams: Sequence[int] = (1, 20),
    decode_tokens: int = 128,
    context: int = 1,
    repeats: int = 3,
) -> Iterator[Rate]:
    """Prompts are random tokens. A decode rate leaves out the time that the same prompts take to their first token."""
    longest = max([*prompt_tokens, context + decode_tokens]) + 1
    if longest > (llm.config.max_tokens or longest):
        raise TransomError(f"a test needs {longest:,} tokens, past the context of {llm.config.context:,}; shorten it")
    random = np.random.default_rng(0)

    def best_seconds(count: int, length: int, max_tokens: int) -> float:
        times = []
        for _ in range(repeats):
            prompts = random.integers(llm.config.vocab_size, size=(count, length)).tolist()
            began = time.perf_counter()
            llm.generate(prompts, max_tokens=max_tokens, temperature=0, ignore_eos=True)
            times.append(time.perf_counter() - began)
        return min(times)

    best_seconds(1, min(16, longest - 2), 2)  # brings the kernels and most weights into memory
    for length in prompt_tokens:
        yield Rate("prompt", 1, length, length / best_seconds(1, length, 1))
    for count in streams:
        whole = best_seconds(count, context, decode_tokens + 1)
        if context == 1:  # a prompt of one token is a decode step like the others
            yield Rate("decode", count, decode_tokens, count * (decode_tokens + 1) / whole)
        elif (seconds := whole - best_seconds(count, context, 1)) > 0:
            yield Rate("decode", count, decode_tokens, count * decode_tokens / seconds)
        else:
            raise TransomError("decoding was too brief to time beside its prompts; raise --decode-tokens")
