"""Who may use a server, and how much of it."""

from dataclasses import dataclass, field

from transom.config import require_positive
from transom.errors import TransomError


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes any free port
    api_key: str | None = field(default=None, repr=False)
    allow_no_key: bool = False  # serve other machines, or other host names, without a key
    served_name: str | None = None  # what clients call the model, if not by its own name
    max_body_mib: int = 16
    max_queue: int = 256  # replies that are waiting or being written
    kept_prompts: int = 32  # recent prompts for which the cache makes room, so that their documents can be reused
    drain_seconds: int = 300  # how long open requests may go on after SIGTERM
    stall_seconds: float = 60  # how long a client may neither send its body nor read its reply

    def __post_init__(self) -> None:
        require_positive(max_body_mib=self.max_body_mib, max_queue=self.max_queue, drain_seconds=self.drain_seconds)
        if self.kept_prompts < 0:
            raise TransomError(f"kept_prompts must be 0 or more, not {self.kept_prompts}")
        if not 0 <= self.port < 2**16:
            raise TransomError(f"port must be from 0 to 65535, not {self.port}")
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise TransomError("the API key must be printable ASCII, not empty and with no space at either end")
