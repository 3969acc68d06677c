"""Concurrent clients against `transom serve`, `LLM.generate` and any `llama-server` binaries, one after another.

    python benchmarks/serving.py --gguf granite-Q8_0.gguf --llama-server PATH --llama-server OTHER_PATH

Every contender gets the same random token ids, so no prompt shares a prefix, and writes greedily past end tokens.
Drafting is off unless asked for, since the peers do none and replies to random ids repeat themselves.
"""

import argparse
import random
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from serving_tools import TRANSOM, Server, events

from transom import LLM
from transom.cli.options import DEFAULT_MODEL
from transom.host import usable_cores

Prompts = list[list[int]]


class Timing(NamedTuple):
    first_token: float
    between_tokens: list[float]
    whole: float


def ask(server: Server, tokens: int, prompt: list[int]) -> Timing:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    began, arrivals, usage = time.perf_counter(), [], {}
    with server.request("/v1/completions", body | {"stream": True, "stream_options": {"include_usage": True}}) as reply:
        for event in events(reply):
            usage = event.get("usage") or usage
            if event["choices"] and event["choices"][0]["text"]:
                arrivals.append(time.perf_counter() - began)
    whole = time.perf_counter() - began
    if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), tokens):
        raise SystemExit(f"the server did other work than was asked for: {usage}")
    return Timing(min(arrivals, default=whole), [later - earlier for earlier, later in pairwise(arrivals)], whole)


def ask_together(server: Server, prompts: Prompts, tokens: int) -> list[Timing]:
    with ThreadPoolExecutor(len(prompts)) as clients:
        return list(clients.map(partial(ask, server, tokens), prompts))


def peer_commands(binary: str, options: argparse.Namespace) -> Iterator[tuple[str, list[object]]]:
    usage = subprocess.run([binary, "--help"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    context = options.clients * (options.prompt_tokens + options.output_tokens + 256)
    command = [binary, "-m", options.gguf, "-t", options.threads, "-np", options.clients, "-c", context, "-fa", "on"]
    command += ["-rtr"] if "--run-time-repack" in usage else []  # ik_llama.cpp's faster weight layout
    command += ["--cache-ram", 0] if "--cache-ram" in usage else []  # saving prompts that never recur only costs time
    for size in options.ubatch:
        flags = ["-b", max(size, 2048), "-ub", size, *shlex.split(options.peer_flags)]
        yield f"{binary} -ub {size}", [*command, *flags]


def measure(name: str, run: Callable[[Prompts, int], list[Timing]], vocab: int, options: argparse.Namespace) -> float:
    """Prints the best run's row of the table, and returns its seconds."""
    draw = partial(random.Random(0).sample, range(vocab // 100 + 8, vocab - 8))  # control tokens lie at the ends
    run([draw(64) for _ in range(options.clients)], 4)  # warm up
    results = []
    for _ in range(options.runs):
        prompts = [draw(options.prompt_tokens) for _ in range(options.clients)]
        began = time.perf_counter()
        timings = run(prompts, options.output_tokens)
        results.append((time.perf_counter() - began, timings))
    seconds, timings = min(results)
    written = options.clients * options.output_tokens
    rates = [f"{(options.clients * options.prompt_tokens + written) / seconds:.0f}", f"{written / seconds:.1f}"]
    latencies = [
        [timing.first_token for timing in timings],
        [1000 * gap for timing in timings for gap in timing.between_tokens],
        [timing.whole for timing in timings],
    ]
    spreads = ["{:.1f} / {:.1f}".format(*np.percentile(values, [50, 99])) if values else "" for values in latencies]
    print("|", " | ".join([name, f"{seconds:.2f}", *rates, *spreads]), "|", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--speculate", action="store_true")
    parser.add_argument("--llama-server", action="append", default=[], metavar="PATH")
    parser.add_argument("--gguf", help="the same model, for llama-server")
    parser.add_argument("--ubatch", type=int, nargs="+", default=[512, 2048], help="each peer is run with each")
    parser.add_argument("--peer-flags", default="", help="more flags for llama-server, as --peer-flags='...'")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=1)
    options = parser.parse_args()
    if options.llama_server and not options.gguf:
        parser.error("--llama-server needs --gguf")

    llm = LLM(options.model, precision=options.precision, threads=options.threads, speculate=options.speculate)

    def generate(prompts: Prompts, tokens: int) -> list[Timing]:
        llm.generate(prompts, max_tokens=tokens, temperature=0, ignore_eos=True)
        return []

    print(f"{options.clients} clients, {options.prompt_tokens} tokens in, {options.output_tokens} out; median / p99\n")
    print("| Engine | Seconds | Tokens/s | Output tokens/s | First token, s | Between tokens, ms | Whole reply, s |")
    print("|---" * 7 + "|")
    seconds = {"LLM.generate": measure("LLM.generate", generate, llm.config.vocab_size, options)}
    ours = [*TRANSOM, "--model", options.model, "--precision", options.precision, "--threads", options.threads]
    commands = {"transom serve": ours if options.speculate else [*ours, "--no-speculate"]}
    for binary in options.llama_server:
        commands.update(peer_commands(binary, options))
    for name, command in commands.items():
        with Server(command) as server:
            seconds[name] = measure(name, partial(ask_together, server), llm.config.vocab_size, options)
    served = seconds.pop("transom serve")
    print()
    for name, theirs in seconds.items():
        print(f"transom serve has {theirs / served:.2f}x the throughput of {name}")


if __name__ == "__main__":
    main()
