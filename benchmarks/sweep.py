"""Look for cliffs: prompt lengths, stream counts, sampling, speculation on free text, and a busy neighbour.

python benchmarks/sweep.py [MODEL]
"""

import subprocess
import sys
import time

from transom import LLM
from transom.analysis.speed import measure
from transom.cli.options import DEFAULT_MODEL

QUESTIONS = ["Write a story about a lighthouse keeper.", "Explain how vaccines work, in detail."]
model = sys.argv[1] if sys.argv[1:] else DEFAULT_MODEL
plain, drafting = (LLM(model, prefix_cache=False, speculate=speculate) for speculate in (False, True))


def writing_rate(llm: LLM, question: str, streams: int = 1, tokens: int = 96, **sampling: float) -> float:
    prompt = llm.require_tokenizer().encode_chat([{"role": "user", "content": question}])
    times = []
    for count in (1, 1 + tokens):
        began = time.perf_counter()
        llm.generate([prompt] * streams, max_tokens=count, ignore_eos=True, **sampling)
        times.append(time.perf_counter() - began)
    return streams * tokens / (times[1] - times[0])


def show(label: str, rates: dict[object, float]) -> None:
    print(f"{label}:", ", ".join(f"{key} {rate:.1f}" for key, rate in rates.items()), flush=True)


short = measure(plain, [1, 2, 3, 5, 8, 17, 33, 64, 65, 129, 257], [], repeats=2)
long = measure(plain, [1025, 2049, min(8192, plain.config.context - 2)], [], repeats=1)
show("Tokens/s by prompt length", {rate.tokens: rate.tokens_per_second for rate in (*short, *long)})
decoding = measure(plain, [], [1, 2, 3, 4, 7, 8, 16, 20, 33, 64], decode_tokens=16, repeats=1)
show("Tokens/s by streams", {rate.streams: rate.tokens_per_second for rate in decoding})

# Taking turns, and keeping each one's best, cancels the machine's drift.
cases = {
    "greedy": (plain, {"temperature": 0}),
    "greedy with speculation": (drafting, {"temperature": 0}),
    "top-p": (plain, {"temperature": 0.8, "top_p": 0.9, "seed": 0}),
    "top-p with speculation": (drafting, {"temperature": 0.8, "top_p": 0.9, "seed": 0}),
}
for question in QUESTIONS:
    turns = [{name: writing_rate(llm, question, **how) for name, (llm, how) in cases.items()} for _ in range(3)]
    show(question, {name: max(turn[name] for turn in turns) for name in cases})

busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
try:
    show("Beside one busy process", {r.work: r.tokens_per_second for r in measure(plain, [512], [1], 64, repeats=1)})
finally:
    busy.kill()
