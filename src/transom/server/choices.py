"""One reply's updates as OpenAI's `choices`: chunk by chunk, or whole. Plain dicts, since this runs for every token."""

from collections.abc import Sequence
from typing import Any, Protocol

from transom.engine import Logprob, Update
from transom.text import CallDelta, ChatPrompt, Tokenizer

Object = dict[str, Any]

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Choice(Protocol):
    def chunks(self, update: Update) -> list[Object]: ...

    def whole(self, update: Update) -> Object:
        """`update` is all of the reply's updates, joined."""


def join_updates(updates: Sequence[Update]) -> Update:
    return Update(
        updates[0].request,
        token_ids=[token_id for update in updates for token_id in update.token_ids],
        text="".join(update.text for update in updates),
        logprobs=[entry for update in updates for entry in update.logprobs],
        prompt_logprobs=updates[0].prompt_logprobs,
        finish_reason=updates[-1].finish_reason,
    )


class ChatChoice:
    def __init__(self, index: int, prompt: ChatPrompt) -> None:
        self._index, self._tokenizer, self._reply = index, prompt.tokenizer, prompt.reply()
        self._begun = False

    def chunks(self, update: Update) -> list[Object]:
        content, calls = self._reply.push(update.token_ids, update.text, last=bool(update.finish_reason))
        chunks = [] if self._begun else [self._choice(delta={"role": "assistant", "content": ""})]
        self._begun = True
        delta: Object = {"content": content} if content else {}
        if calls:
            delta["tool_calls"] = [_call_delta(call) for call in calls]
        if delta or update.logprobs:
            chunks.append(self._choice(update.logprobs, delta=delta))
        if update.finish_reason:
            chunks.append(self._choice(finish_reason=self._reply.finish_reason(update.finish_reason), delta={}))
        return chunks

    def whole(self, update: Update) -> Object:
        reply = self._reply
        reply.push(update.token_ids, update.text, last=True)
        message: Object = {"role": "assistant", "content": reply.content, "refusal": None}
        if calls := reply.tool_calls:
            message |= {"content": reply.content or None, "tool_calls": [call.as_dict() for call in calls]}
        return self._choice(update.logprobs, reply.finish_reason(update.finish_reason or "stop"), message=message)

    def _choice(self, logprobs: Sequence[Logprob] = (), finish_reason: str | None = None, **fields: Object) -> Object:
        entries = [
            self._token(entry.token_id, entry.logprob) | {"top_logprobs": [self._token(*pair) for pair in entry.top]}
            for entry in logprobs
        ]
        described = {"content": entries, "refusal": None} if entries else None
        return {"index": self._index, **fields, "logprobs": described, "finish_reason": finish_reason}

    def _token(self, token_id: int, logprob: float) -> Object:
        tokenizer = self._tokenizer
        data = None if token_id in tokenizer.hidden_tokens else list(tokenizer.token_bytes(token_id))
        return {"token": _token_name(tokenizer, token_id), "logprob": max(logprob, LEAST_LOGPROB), "bytes": data}


class TextChoice:
    def __init__(self, index: int, tokenizer: Tokenizer, prompt_ids: list[int], prompt: str, echo: bool) -> None:
        self._index, self._tokenizer, self._prompt_ids, self._prompt = index, tokenizer, prompt_ids, prompt
        self._echo = prompt if echo else ""
        self._offset = len(prompt)  # of the next token, in the prompt and its completion together
        self._pieces = tokenizer.detokenizer(prompt_ids)

    def chunks(self, update: Update) -> list[Object]:
        return [self.whole(update)] if update.text or update.logprobs or update.finish_reason or self._echo else []

    def whole(self, update: Update) -> Object:
        text, self._echo = self._echo + update.text, ""
        logprobs = None if update.request.sampling.logprobs is None else self._logprobs(update)
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": update.finish_reason}

    def _logprobs(self, update: Update) -> Object:
        ids, offsets = (self._prompt_ids, self._prompt_offsets()) if update.prompt_logprobs else ([], [])
        for token_id in update.token_ids:
            offsets.append(self._offset)
            self._offset += len(self._pieces.push(token_id))
        entries = [*(update.prompt_logprobs or ()), *update.logprobs]
        return {
            "tokens": [_token_name(self._tokenizer, token_id) for token_id in ids + update.token_ids],
            "token_logprobs": [entry and max(entry.logprob, LEAST_LOGPROB) for entry in entries],
            "top_logprobs": [entry and self._alternatives(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _prompt_offsets(self) -> list[int]:
        tokenizer, offsets, offset = self._tokenizer, [], 0
        pieces = tokenizer.detokenizer([])
        for token_id in self._prompt_ids:
            offsets.append(offset)
            hidden = token_id in tokenizer.hidden_tokens
            piece = _token_name(tokenizer, token_id) if hidden else pieces.push(token_id)
            if not hidden or self._prompt.startswith(piece, offset):  # an added start token takes no room
                offset = min(offset + len(piece), len(self._prompt))
        return offsets

    def _alternatives(self, entry: Logprob) -> dict[str, float]:
        named: dict[str, float] = {}
        for token_id, logprob in [*entry.top, (entry.token_id, entry.logprob)]:
            named.setdefault(_token_name(self._tokenizer, token_id), max(logprob, LEAST_LOGPROB))
        return named


def _token_name(tokenizer: Tokenizer, token_id: int) -> str:
    return tokenizer.token_bytes(token_id).decode(errors="backslashreplace")  # parts of characters stay distinct


def _call_delta(call: CallDelta) -> Object:
    if call.id is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
