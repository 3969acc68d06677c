"""OpenAI's HTTP API in front of one engine."""

from transom.server.running import Server
from transom.server.settings import Settings

__all__ = ["Server", "Settings"]
