"""The rate and peak memory of long prompts on a windowed model, each in a process of its own. Linux only.

python benchmarks/long_prompt.py MODEL [TOKENS ...]
"""

import multiprocessing
import resource
import sys

from transom import LLM
from transom.analysis.speed import measure


def run(model: str, tokens: int, reuse: bool) -> None:
    llm = LLM(model, prefix_cache=reuse, speculate=False)
    [rate] = measure(llm, [tokens], [], repeats=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"| {tokens:,} | {'on' if reuse else 'off'} | {rate.tokens_per_second:,.0f} | {peak:,} |", flush=True)


if __name__ == "__main__":
    model, *lengths = sys.argv[1:]
    print("| Tokens | Prefix reuse | Tokens/s | Peak memory, MiB |")
    for reuse in (False, True):
        for tokens in map(int, lengths or (16384, 65000)):
            process = multiprocessing.get_context("spawn").Process(target=run, args=(model, tokens, reuse))
            process.start()
            process.join()
