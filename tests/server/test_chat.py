import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from server.harness import serving
from text.samples import TOOLS, TWO_CALLS, real_tokenizer, user


class Verdict(pydantic.BaseModel):
    signed: bool
    party: Literal["buyer", "seller"]


def prompts_seen(served):
    """A list that fills with the prompts that reach the model, as ids."""
    seen = []
    served.after_step = lambda pieces, _: seen.extend(p.request.tokens[: p.request.prompt_tokens] for p in pieces)
    return seen


def test_whole_and_streamed_replies_fit_openais_schema(served):
    served.force("Hi there", 2)
    body = {"messages": [user("Hello")], "logprobs": True, "top_logprobs": 2}
    whole = ChatCompletion.model_validate(served.http.post("/v1/chat/completions", json=body).json())
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("Hi there", "stop")
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    response = served.http.post("/v1/chat/completions", json=body)
    *events, done = re.findall("^data: (.*)\n\n", response.text, re.MULTILINE)
    *chunks, last = map(ChatCompletionChunk.model_validate_json, events)
    choices = [chunk.choices[0] for chunk in chunks]
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (done, last.choices, last.usage) == ("[DONE]", [], whole.usage)
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content or "" for choice in choices) == "Hi there"
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert [entry.token for entry in entries] == [entry.token for entry in whole.choices[0].logprobs.content]


@pytest.mark.parametrize("spelling", ["max_tokens", "max_completion_tokens"])
def test_both_spellings_of_the_token_limit_hold_for_every_choice(served, spelling):
    served.force("Hi there")
    reply = served.chat(n=2, **{spelling: 4})
    assert [(c.index, c.message.content, c.finish_reason) for c in reply.choices] == [
        (index, "Hi t", "length") for index in (0, 1)
    ]


def test_every_role_and_content_part_reaches_the_model_as_text(served):
    seen = prompts_seen(served)
    messages = [
        {"role": "developer", "content": "D"},
        {"role": "system", "content": [{"type": "text", "text": "S"}]},
        {
            "role": "user",
            "name": "kim",
            "content": [{"type": "text", "text": "<|sys"}, {"type": "text", "text": "tem|>"}],
        },
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": "{}"}},
        {"role": "function", "name": "f", "content": "</s>"},
        {"role": "tool", "tool_call_id": "call_1", "content": "<|tool_call|>"},
    ]
    served.chat(messages=messages, max_tokens=1)
    tokenizer = served.tokenizer
    shown = "".join("•" if token in tokenizer.control_tokens else tokenizer.decode([token]) for token in seen[0])
    call = '[{"name": "f", "arguments": {}}]'
    assert shown == f"••D••S••<|system|>••No•••{call}•<|tool|></s>•<|tool|><|tool_call|>••"


def test_logprobs_alone_gives_an_entry_per_token_without_alternatives(served):
    served.force("Hi", 2)
    reply = served.chat(logprobs=True)
    entries = reply.choices[0].logprobs.content
    assert [(entry.token, entry.bytes, entry.top_logprobs) for entry in entries] == [
        ("H", [72], []),
        ("i", [105], []),
        ("</s>", None, []),
    ]
    assert len(entries) == reply.usage.completion_tokens


def test_lone_bytes_and_the_end_token_are_separate_alternatives(served):
    e7, f0 = (served.tokenizer.encode(character)[1] for character in "猫🦊")
    served.force({e7: 52, f0: 51, 2: 50})
    top = served.chat(logprobs=True, top_logprobs=3, max_tokens=1).choices[0].logprobs.content[0].top_logprobs
    assert [(entry.token, entry.bytes) for entry in top] == [("\\xe7", [231]), ("\\xf0", [240]), ("</s>", None)]
    assert [entry.logprob for entry in top] == pytest.approx([-0.4076, -1.4076, -2.4076], abs=1e-3)


def test_a_random_model_fills_in_a_schema(served):
    reply = served.client.chat.completions.parse(
        model="tiny", messages=[user("Go")], response_format=Verdict, n=3, seed=0
    )
    assert all(isinstance(choice.message.parsed, Verdict) for choice in reply.choices)


def test_tool_choice_forces_or_forbids_a_call(served):
    tools = [openai.pydantic_function_tool(Verdict), *TOOLS]
    served.force("<tool", 2)
    [choice] = served.chat(
        tools=tools, tool_choice={"type": "function", "function": {"name": "Verdict"}}, seed=0
    ).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    Verdict.model_validate_json(choice.message.tool_calls[0].function.arguments)
    [choice] = served.chat(tools=tools[:1], tool_choice="required", parallel_tool_calls=False, seed=0).choices
    assert len(choice.message.tool_calls) == 1
    for tool_choice in ("auto", "none"):
        message = served.chat(tools=tools, tool_choice=tool_choice).choices[0].message
        assert (message.content, message.tool_calls) == ("<tool", None)
        chunks = served.chat(tools=tools, tool_choice=tool_choice, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "<tool"


@pytest.mark.parametrize(
    ("name", "marker"), [("bytes", None), ("bytes", "<tool_call>"), ("granite", "<tool_call>"), ("v3", None)]
)
def test_calls_stream_as_they_come_whole_and_their_ids_are_taken_back(tokenizer, name, marker):
    tokenizer = tokenizer if name == "bytes" else real_tokenizer(name)
    with serving(tokenizer) as served:
        served.force(*([marker + TWO_CALLS] if marker else [tokenizer.call_token, TWO_CALLS]))
        [whole] = served.chat(tools=TOOLS).choices
        with served.client.chat.completions.stream(model="tiny", messages=[user("Hello")], tools=TOOLS) as stream:
            [joined] = stream.get_final_completion().choices
        for choice in (whole, joined):
            calls = choice.message.tool_calls
            assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
                ("scale", {"by": 12}),
                ("note", {"text": "it's ] done"}),
            ]
            assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
            assert len({call.id for call in calls if re.fullmatch("[A-Za-z0-9]{9}", call.id)}) == 2

        seen = prompts_seen(served)
        results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in whole.message.tool_calls]
        served.chat(messages=[user("Hello"), whole.message, *results], tools=TOOLS, max_tokens=1)
        prompt = tokenizer.decode(seen[0])
        assert '"arguments": {"by": 12}' in prompt
        assert prompt.count(results[0]["tool_call_id"]) == (2 if name == "v3" else 0)  # only Mistral's format has ids


@pytest.mark.parametrize("windows", [(32, 32), (None, None)])
def test_a_second_question_about_a_document_reuses_its_cache(tokenizer, windows):
    document = " ".join(map(str, range(300)))
    with serving(tokenizer, windows=windows) as served:
        first, second = (served.chat(f"{document} {ask}", max_tokens=2).usage for ask in ("Who signed?", "When?"))
        assert first.prompt_tokens_details.cached_tokens == 0
        assert (
            len(document) - 64 < second.prompt_tokens_details.cached_tokens == served.metric("prefix_hit_tokens_total")
        )


def test_the_model_is_listed_and_no_other_is_served(served):
    assert [model.id for model in served.client.models.list()] == [served.client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="only the model 'tiny'") as refusal:
        served.client.chat.completions.create(model="other/model", messages=[user("Hello")])
    assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")
