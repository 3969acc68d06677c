"""What the serving benchmarks share: a server as a child process on loopback, a light client, and random models."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

HOST = "127.0.0.1"
MIB = 1 << 20
TRANSOM = [sys.executable, "-m", "transom", "serve"]


class Server:
    """Both `transom serve` and `llama-server` take --host and --port, and answer /health when they are ready."""

    def __init__(self, command: Sequence[object]) -> None:
        with socket.create_server((HOST, 0)) as probe:
            self.port = probe.getsockname()[1]
        self._command = [*map(str, command), "--host", HOST, "--port", str(self.port)]

    def __enter__(self) -> "Server":
        self._log = tempfile.TemporaryFile("a+", errors="replace")
        self.process = subprocess.Popen(self._command, stdout=self._log, stderr=subprocess.STDOUT)
        try:
            while self.process.poll() is None:
                with contextlib.suppress(OSError), self.request("/health") as response:
                    if response.status == 200:
                        return self
                time.sleep(0.2)
            raise SystemExit(f"{' '.join(self._command)} did not start:\n{self.log()[-2000:]}")
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        self.process.kill()
        self.process.wait()
        self._log.close()

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read()

    @contextlib.contextmanager
    def send(self, path: str, body: Any = None) -> Iterator[http.client.HTTPConnection]:
        """A POST if there is a body: bytes as they are, anything else as JSON. Leaving the block hangs up."""
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=3600)) as connection:
            data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
            connection.request("GET" if body is None else "POST", path, data, {"Content-Type": "application/json"})
            yield connection

    @contextlib.contextmanager
    def request(self, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        with self.send(path, body) as connection, connection.getresponse() as response:
            yield response

    def metrics(self) -> dict[str, float]:
        """transom's samples without their prefix; a labelled one is `name:label`."""
        with self.request("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families for sample in family.samples]
        return {":".join([s.name.removeprefix("transom_"), *s.labels.values()]): s.value for s in samples}


def events(response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
    if response.status != 200:
        raise RuntimeError(f"status {response.status}: {response.read()[:500]!r}")
    for line in response:
        if line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise RuntimeError(event["error"])
            yield event


def write_random_model(folder: Path, **config: Any) -> None:
    """A Mixtral with a token for each byte. Needs the development dependencies."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from hub_models import write_model

    write_model(folder, "mixtral", tokenizer=True, **config)
