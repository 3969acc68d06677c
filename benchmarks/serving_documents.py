"""Twenty long documents at once through `transom serve`: a random model with a window, then with full attention.

    python benchmarks/serving_documents.py

Each client keeps its reply streaming until every document has been read and all have been written to together for a
while, so the cache has to hold all of them at the same time. Linux only: memory is read from the server's /metrics.
"""

import argparse
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving_tools import MIB, TRANSOM, Server, events, write_random_model

from transom import ops
from transom.host import usable_cores

LAYERS, KV_HEADS, HEAD_DIM = 3, 2, 64
TOKEN_BYTES = LAYERS * 2 * KV_HEADS * HEAD_DIM * 2  # keys and values, at int16
MODEL = {
    "num_hidden_layers": LAYERS,
    "num_key_value_heads": KV_HEADS,
    "num_attention_heads": 4,
    "hidden_size": 4 * HEAD_DIM,
    "intermediate_size": 256,
    "num_local_experts": 8,
    "sliding_window": None,
    "max_position_embeddings": 1 << 17,
    "rope_theta": 1e6,
}
RESIDENT = "process_resident_memory_bytes"


def stream(server: Server, prompt: list[int], leave: threading.Event) -> None:
    body = {"prompt": prompt, "max_tokens": 16384, "seed": 0, "ignore_eos": True, "stream": True}
    with server.request("/v1/completions", body) as response:
        for _ in events(response):
            if leave.is_set():
                return
    raise RuntimeError("a reply ended before the others had begun")


def measure(server: Server, documents: list[list[int]], output_tokens: int) -> list[float]:
    """Prompt tokens/s, output tokens/s, and the peaks of running requests, pages and memory, beside idle memory."""
    with server.request("/v1/completions", {"prompt": [9] * 2048, "max_tokens": 8}) as response:
        response.read()  # loads the kernels and touches a step's working memory
    idle, leave = server.metrics(), threading.Event()
    samples = [idle]

    def wait_for(name: str, count: float) -> float:
        began = time.perf_counter()
        while samples[-1][name] < count:
            time.sleep(0.2)
            samples.append(server.metrics())
            for client in clients:
                if client.done():
                    client.result()
        return time.perf_counter() - began

    with ThreadPoolExecutor(len(documents)) as pool:
        clients = [pool.submit(stream, server, document, leave) for document in documents]
        try:
            reading = wait_for("time_to_first_token_seconds_count", 1 + len(documents))
            written = samples[-1]["generated_tokens_total"]
            writing = wait_for("generated_tokens_total", written + len(documents) * output_tokens)
        finally:
            leave.set()
    rates = [sum(map(len, documents)) / reading, (samples[-1]["generated_tokens_total"] - written) / writing]
    running, pages, resident = (
        max(s[name] for s in samples) for name in ("requests_running", "cache_pages_used", RESIDENT)
    )
    return [*rates, running, pages, resident / MIB, (resident - idle[RESIDENT]) / MIB]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--document-tokens", type=int, default=32000)
    parser.add_argument("--output-tokens", type=int, default=128, help="each, once all documents are read")
    parser.add_argument("--window", type=int, default=4096)
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()

    draw = random.Random(0).choices
    documents = [draw(range(8, 256), k=options.document_tokens) for _ in range(options.clients)]
    page_size = ops.select(threads=1).page_size
    for name, tokens in {"windows": options.window, "documents": options.document_tokens}.items():
        total = options.clients * tokens
        print(f"{options.clients} {name}: {total // page_size:,} pages, {total * TOKEN_BYTES / MIB:,.0f} MiB")
    print("\n| Attention | Prompt tokens/s | Output tokens/s | At once | Peak pages | Peak RSS, MiB | Over idle, MiB |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder), **MODEL)
        command = [
            *TRANSOM,
            "--model",
            folder,
            "--threads",
            options.threads,
            "--kv-precision",
            "int16",
            "--no-speculate",
        ]
        window = ["--window", options.window]
        cases = {"window": window, "window, no kept prompts": [*window, "--kept-prompts", 0], "full": []}
        for name, flags in cases.items():
            with Server([*command, *flags]) as server:
                figures = measure(server, documents, options.output_tokens)
            print("|", " | ".join([name, *(f"{figure:,.0f}" for figure in figures)]), "|", flush=True)


if __name__ == "__main__":
    main()
