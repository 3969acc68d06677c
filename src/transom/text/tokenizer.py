"""What every source of tokens offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transom.text.detokenizer import Detokenizer

Json = Mapping[str, Any]


class Tokenizer(ABC):
    vocab_size: int  # a model's output layer may be wider
    end_token: int | None
    control_tokens: frozenset[int]  # give a conversation its structure; a user's text never yields them
    hidden_tokens: frozenset[int]  # the control tokens that decoding leaves out
    call_token: int | None  # opens a JSON list of tool calls; None if the chat format has no such list
    call_text: str = ""  # ordinary text that opens such a list too, but only at the very start of a reply
    leading_space: bool  # encoding puts a space before the text, and decoding takes it off again

    @property
    @abstractmethod
    def has_chat_format(self) -> bool: ...

    @abstractmethod
    def encode(self, text: str, add_start: bool = True) -> list[int]:
        """A raw prompt, with the model's start token once. Spellings of control tokens count, unless `quote`d."""

    @abstractmethod
    def quote(self, text: str) -> str:
        """`text` in a form that `encode` reads as ordinary text throughout, also as part of a longer prompt."""

    @abstractmethod
    def encode_chat(
        self, messages: Sequence[Json], tools: Sequence[Json] | None = None, open_reply: bool = True
    ) -> list[int]:
        """OpenAI-style messages and tools, all as ordinary text. `open_reply` adds the start of the model's turn."""

    @abstractmethod
    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text: a control token's spelling, nothing for an unknown id."""

    def detokenizer(self, prompt_ids: Sequence[int], stop: Iterable[str] = ()) -> Detokenizer:
        return Detokenizer(self._shown_bytes, self.leading_space, prompt_ids, stop)

    def decode(self, ids: Iterable[int], show_control: bool = False) -> str:
        text = b"".join(map(self.token_bytes if show_control else self._shown_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.leading_space else text

    def _shown_bytes(self, token_id: int) -> bytes:
        return b"" if token_id in self.hidden_tokens else self.token_bytes(token_id)
