"""Tokens to text, one at a time."""

import codecs
from collections.abc import Callable, Iterable, Sequence


class Detokenizer:
    """Holds back half a character, and anything that may turn out to begin a stop string."""

    def __init__(
        self, token_bytes: Callable[[int], bytes], leading_space: bool, prompt_ids: Sequence[int], stop: Iterable[str]
    ) -> None:
        self.stopped = False
        self._token_bytes = token_bytes
        self._stop = [text for text in stop if text]
        self._held = ""
        self._drop_space = leading_space and not any(map(token_bytes, reversed(prompt_ids)))
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._utf8.decode(b"".join(map(token_bytes, prompt_ids[-3:])))  # the prompt may end inside a character

    def push(self, token_id: int) -> str:
        """The text that this token makes final."""
        data = self._token_bytes(token_id)
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._release(self._utf8.decode(data))

    def flush(self) -> str:
        """What is still held back when generation ends."""
        text = self._release(self._utf8.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        if not self._stop:
            return new
        if self.stopped:
            return ""
        text = self._held + new
        if found := [start for stop in self._stop if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        cut = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop)), len(text))
        self._held = text[cut:]
        return text[:cut]
