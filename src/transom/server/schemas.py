"""Request bodies. A parameter that is not listed here is refused by name, unless it is null."""

from typing import Annotated, Any, Literal, NotRequired, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator, with_config
from typing_extensions import TypedDict

from transom.engine import Sampling

MAX_CHOICES = 128
MAX_ALTERNATIVES = 20

Object = dict[str, Any]  # checked by `transom.text`, which Python callers use too
Objects = Annotated[list[Object], Field(fail_fast=True)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=256)]
Penalty = Annotated[float | None, Field(ge=-2, le=2)]
Share = Annotated[float | None, Field(ge=0, le=1)]
Alternatives = Annotated[int | None, Field(ge=0, le=MAX_ALTERNATIVES)]


@with_config(extra="allow")  # clients send whole replies back, with fields of their own
class Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: NotRequired[str | Objects | None]
    name: NotRequired[str | None]
    tool_calls: NotRequired[Objects | None]
    tool_call_id: NotRequired[str | None]


Messages = Annotated[list[Message], Field(min_length=1, fail_fast=True)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Body(_Strict):
    model: str | None = None


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False  # never done


class GenerationBody(Body):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Stop | Annotated[list[Stop], Field(max_length=32)] = []
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: Share = None
    presence_penalty: Penalty = None
    frequency_penalty: Penalty = None
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    user: str | None = None  # changes nothing

    # Beyond OpenAI's schema.
    top_k: int | None = Field(None, ge=-1)
    min_p: Share = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    ignore_eos: bool = False

    def _sampling(self, choice: int, **settings: Any) -> Sampling:
        shared = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
        return Sampling(
            seed=None if self.seed is None else self.seed + choice,
            stop=[text for text in ([self.stop] if isinstance(self.stop, str) else self.stop) if text],
            top_k=self.top_k and max(self.top_k, 0),  # clients say "no limit" with 0 or -1
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            ignore_eos=self.ignore_eos,
            **{name: getattr(self, name) for name in shared},
            **settings,
        )


class ChatBody(GenerationBody):
    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = None
    tools: Objects | None = None
    tool_choice: Literal["none", "auto", "required"] | Object | None = None
    parallel_tool_calls: bool = True
    response_format: Object | None = None

    # Only the value that asks for nothing is accepted.
    modalities: list[Literal["text"]] | None = None
    reasoning_effort: Literal["none"] | None = None
    verbosity: Literal["medium"] | None = None

    # Accepted, since they change no result.
    metadata: Object | None = None
    prediction: Object | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: Object | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    store: bool | None = None

    @model_validator(mode="after")
    def _alternatives_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def sampling(self, choice: int) -> Sampling:
        limit = min(filter(None, (self.max_completion_tokens, self.max_tokens)), default=None)
        return self._sampling(choice, max_tokens=limit, logprobs=(self.top_logprobs or 0) if self.logprobs else None)


class CompletionBody(GenerationBody):
    prompt: str | TokenIds | Annotated[list[str] | list[TokenIds], Field(max_length=MAX_CHOICES)]
    max_tokens: int = Field(16, ge=0)
    logprobs: Alternatives = None
    echo: bool = False
    best_of: int = Field(1, ge=1)
    suffix: str = ""

    @model_validator(mode="after")
    def _nothing_unsupported(self) -> Self:
        if self.best_of not in (1, self.n):
            raise ValueError("best_of is not supported unless it equals n")
        if self.suffix:
            raise ValueError("suffix is not supported")
        return self

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        return prompt if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]

    def sampling(self, choice: int) -> Sampling:
        scored = self.logprobs if self.echo else None
        return self._sampling(choice, max_tokens=self.max_tokens, logprobs=self.logprobs, prompt_logprobs=scored)


class TokenizeBody(Body):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    tools: Objects | None = None

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        return self


class DetokenizeBody(Body):
    tokens: TokenIds
