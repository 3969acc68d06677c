"""Ten minutes of good, bad, abandoned and too many requests against `transom serve`, on loopback and a tiny model.

    python benchmarks/soak.py

It fails unless every page ends free, memory stays flat and every accepted request is answered. Linux only.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from serving_tools import MIB, TRANSOM, Server, events, write_random_model

QUEUE = 16
ALLOWED_GROWTH = 4 * MIB  # from the run's second fifth to its last
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
BAD_BODIES = [
    b"{",
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "\\ud800"}',
    b'{"prompt": [999999]}',
    b'{"prompt": ""}',
    b'{"prompt": "a", "n": 1000}',
    b'{"prompt": "a", "colour": 1}',
    b" " * (MIB + 1),
]


class Client:
    """Each action returns a name for what happened, or raises if that should not have."""

    def __init__(self, server: Server, seed: float) -> None:
        self.server, self.random = server, random.Random(seed)

    def run(self, deadline: float, pause: float) -> Counter[str]:
        outcomes: Counter[str] = Counter()
        actions: list[Callable[[], list[str]]] = [self.complete, self.chat, self.leave, self.blunder, self.flood]
        while time.monotonic() < deadline:
            [action] = self.random.choices(actions, [30, 20, 25, 22, 3])
            try:
                outcomes.update(action())
            except Exception as error:
                outcomes[f"FAULT in {action.__name__}: {error!r}"] += 1
            time.sleep(self.random.expovariate(1 / pause))
        return outcomes

    def complete(self) -> list[str]:
        return [self._answer(TEXT, {"prompt": self._text(), "logprobs": self.random.choice([None, 3]), "stop": "e "})]

    def chat(self) -> list[str]:
        schema = {"properties": {self._text()[-8:]: {"type": "integer"}}, "type": "object"}
        formats = [None, {"type": "json_schema", "json_schema": {"name": "new", "schema": schema}}]
        messages = [{"role": "user", "content": self._text()}]
        return [self._answer(CHAT, {"messages": messages, "response_format": self.random.choice(formats)})]

    def leave(self) -> list[str]:
        body = {"prompt": self._text(), "max_tokens": 50_000, "ignore_eos": True, "stream": self.random.random() < 0.5}
        with self.server.send(TEXT, body):
            time.sleep(self.random.choice([0, 0.002, 0.01, 0.05]))
        return ["left early"]

    def blunder(self) -> list[str]:
        with self.server.request(TEXT, self.random.choice(BAD_BODIES)) as response:
            if response.status not in (400, 413, 429) or not json.load(response)["error"]["message"]:
                raise RuntimeError(f"a bad request got status {response.status}")
            return [f"refused with {response.status}"]

    def flood(self) -> list[str]:
        crowd = [Client(self.server, self.random.random()) for _ in range(3 * QUEUE)]
        with ThreadPoolExecutor(len(crowd)) as pool:
            return [outcome for outcomes in pool.map(Client.complete, crowd) for outcome in outcomes]

    def _text(self) -> str:
        shared = "A document that many ask about. " * self.random.choice([0, 4, 30])
        return shared + "".join(self.random.choices("abc é猫", k=self.random.randint(8, 300)))

    def _answer(self, path: str, body: dict[str, Any]) -> str:
        n, streamed = self.random.choice([1, 1, 3]), self.random.random() < 0.5
        body |= {"n": n, "stream": streamed, "max_tokens": self.random.randint(1, 48)}
        with self.server.request(path, body) as response:
            if response.status == 429:
                return "refused with 429"
            parts = events(response) if streamed else [json.load(response)]
            ended = [choice["index"] for part in parts for choice in part["choices"] if choice["finish_reason"]]
        if sorted(ended) != list(range(n)):
            raise RuntimeError(f"of {n} replies, these ended: {ended}")
        return "answered"


def soak(server: Server, options: argparse.Namespace) -> dict[str, bool]:
    deadline, memory = time.monotonic() + options.seconds, []
    with ThreadPoolExecutor(options.clients) as pool:
        runs = [pool.submit(Client(server, seed).run, deadline, options.pause) for seed in range(options.clients)]
        while time.monotonic() < deadline or len(memory) < 5:
            memory.append(server.metrics()["process_resident_memory_bytes"])
            time.sleep(options.seconds / 100)
    outcomes = sum((run.result() for run in runs), Counter[str]())
    time.sleep(2)  # the last clients to leave are noticed
    last = server.metrics()
    ended = {name.partition(":")[2]: int(count) for name, count in last.items() if "requests_finished_total" in name}
    fifths = [statistics.median(memory[i * len(memory) // 5 : (i + 1) * len(memory) // 5]) for i in range(5)]
    server.process.terminate()
    status = server.process.wait(60)

    print("Clients:", dict(outcomes))
    print(f"Server: {last['requests_accepted_total']:.0f} replies accepted; ended by {ended}")
    print(f"Preemptions: {last['preemptions_total']:.0f}; pages in use: {last['cache_pages_used']:.0f}")
    print("Memory in each fifth, MiB:", ", ".join(f"{size / MIB:.1f}" for size in fifths))
    print(server.log())
    faults = [outcome for outcome in outcomes if outcome.startswith("FAULT")]
    return {
        "every page is free": last["cache_pages_used"] == last["requests_running"] == last["requests_waiting"] == 0,
        "memory is flat": fifths[-1] - fifths[1] <= ALLOWED_GROWTH,
        "every client that waited was answered": not faults and "error" not in ended,
        "every accepted request ended": last["requests_accepted_total"] == sum(ended.values()),
        "overload and disconnects happened": outcomes["refused with 429"] > 0 and "abort" in ended,
        "the server logged no fault and stopped cleanly": status == 0 and server.log().endswith(f":{server.port}\n"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--pause", type=float, default=0.3, help="a client's mean rest between requests, in seconds")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder), sliding_window=256)
        limits = ["--max-queue", QUEUE, "--max-body-mib", 1, "--cache-memory", "1MiB"]  # less than a full queue needs
        with Server([*TRANSOM, "--model", folder, "--threads", 1, *limits]) as server:
            checks = soak(server, options)
    for check, passed in checks.items():
        print("ok    " if passed else "FAILED", check)
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
