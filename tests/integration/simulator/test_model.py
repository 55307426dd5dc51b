"""Tests of the scripted model, with the providers' official clients."""

import itertools
from types import SimpleNamespace

import anthropic
import openai
import pytest

from kit_simulator.model import ScriptedModel, call_tool, combine_replies, reply_with_text, select_next_reply

LONG_TEXT = "Some words. " * 1000
BREAKPOINT = {"cache_control": {"type": "ephemeral"}}
USER_MESSAGE = {"role": "user", "content": "Hello"}
TOOL_USE_MESSAGE = {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "read", "input": {}}]}
TOOL_RESULT = {"type": "tool_result", "tool_use_id": "t1", "content": "text"}
clock = SimpleNamespace(seconds=0)
_model_numbers = itertools.count()


def build_text_block(text, **fields):
    return {"type": "text", "text": text, **fields}


@pytest.fixture(scope="module")
def model():
    def script(conversation):
        return select_next_reply(
            conversation,
            combine_replies(reply_with_text("Looking."), call_tool("read", path="é")),
            reply_with_text(f"As {conversation.role}."),
        )

    with ScriptedModel(script, seconds=lambda: clock.seconds) as scripted:
        yield scripted


@pytest.fixture(scope="module")
def anthropic_client(model):
    with anthropic.Anthropic(base_url=model.url, api_key=model.api_key) as client:
        yield client


@pytest.fixture(scope="module")
def openai_client(model):
    with openai.OpenAI(base_url=model.env["OPENAI_BASE_URL"], api_key=model.api_key) as client:
        yield client


def test_anthropic_client_reads_streaming_and_non_streaming_responses(anthropic_client):
    options = {"model": "m", "max_tokens": 10, "system": "# Role: tester"}
    with anthropic_client.messages.stream(messages=[USER_MESSAGE], **options) as stream:
        first = stream.get_final_message()
    assert first.content[0].text == "Looking."
    assert first.content[1].input == {"path": "é"}
    assert first.stop_reason == "tool_use"
    second = anthropic_client.messages.create(
        messages=[USER_MESSAGE, TOOL_USE_MESSAGE, {"role": "user", "content": [TOOL_RESULT]}], **options
    )
    assert second.content[0].text == "As tester."
    assert second.usage.input_tokens > first.usage.input_tokens


def test_openais_client_reads_both_protocols(openai_client):
    with openai_client.chat.completions.stream(model="m", messages=[USER_MESSAGE]) as stream:
        streamed = stream.get_final_completion()
    assert streamed.usage is None  # the request did not set `include_usage`
    for completion in (streamed, openai_client.chat.completions.create(model="m", messages=[USER_MESSAGE])):
        message = completion.choices[0].message
        assert message.content == "Looking."
        assert message.tool_calls[0].function.name == "read"
    with openai_client.responses.stream(model="m", input="Hello") as stream:
        streamed = stream.get_final_response()
    for response in (streamed, openai_client.responses.create(model="m", input="Hello")):
        assert response.output_text == "Looking."
        assert response.output[1].name == "read"


def test_a_wrong_key_is_refused(anthropic_client, openai_client):
    with pytest.raises(anthropic.AuthenticationError):
        anthropic_client.with_options(api_key="wrong").messages.create(model="m", max_tokens=1, messages=[USER_MESSAGE])
    with pytest.raises(openai.AuthenticationError):
        openai_client.with_options(api_key="wrong").responses.create(model="m", input="Hello")


@pytest.mark.parametrize(
    ("messages", "expected_message"),
    [
        ([USER_MESSAGE, TOOL_USE_MESSAGE, USER_MESSAGE], "no result"),
        (
            [USER_MESSAGE, TOOL_USE_MESSAGE, {"role": "user", "content": [build_text_block("First"), TOOL_RESULT]}],
            "no result",
        ),
        ([{"role": "user", "content": [TOOL_RESULT]}], "answers no tool call"),
        ([{"role": "user", "content": " "}], "non-empty"),
        ([{"role": "user", "content": [build_text_block("a", **BREAKPOINT)] * 5}], "maximum of 4"),
    ],
)
def test_invalid_anthropic_request_is_rejected(anthropic_client, messages, expected_message):
    with pytest.raises(anthropic.BadRequestError, match=expected_message):
        anthropic_client.messages.create(model="m", max_tokens=1, messages=messages)


def test_openai_rejects_a_tool_call_without_a_result(openai_client):
    tool_call = {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"}
    with pytest.raises(openai.BadRequestError, match="no result"):
        openai_client.responses.create(model="m", input=[USER_MESSAGE, tool_call, USER_MESSAGE])


@pytest.mark.parametrize(
    ("first_content", "second_content", "elapsed_seconds", "is_hit"),
    [
        (
            [build_text_block(LONG_TEXT, **BREAKPOINT)],
            [build_text_block(LONG_TEXT), build_text_block("More", **BREAKPOINT)],
            299,
            True,
        ),
        (
            [build_text_block(LONG_TEXT, **BREAKPOINT)],
            [build_text_block(LONG_TEXT), build_text_block("More", **BREAKPOINT)],
            301,
            False,
        ),
        (
            [build_text_block(LONG_TEXT, cache_control={"type": "ephemeral", "ttl": "1h"})],
            [build_text_block(LONG_TEXT, **BREAKPOINT)],
            3000,
            True,
        ),
        ([build_text_block(LONG_TEXT)], [build_text_block(LONG_TEXT, **BREAKPOINT)], 0, False),
        ([build_text_block("Short", **BREAKPOINT)], [build_text_block("Short", **BREAKPOINT)], 0, False),
        (
            [build_text_block(LONG_TEXT, **BREAKPOINT)],
            [build_text_block("Changed"), build_text_block(LONG_TEXT, **BREAKPOINT)],
            0,
            False,
        ),
        (
            [build_text_block(LONG_TEXT, **BREAKPOINT)],
            [build_text_block(LONG_TEXT), *[build_text_block("Far")] * 21, build_text_block("More", **BREAKPOINT)],
            0,
            False,
        ),
    ],
)
def test_anthropic_cache_hit_requires_an_unexpired_breakpoint_within_the_lookback(
    anthropic_client, first_content, second_content, elapsed_seconds, is_hit
):
    options = {"model": f"m{next(_model_numbers)}", "max_tokens": 1}
    first_usage = anthropic_client.messages.create(
        messages=[{"role": "user", "content": first_content}], **options
    ).usage
    clock.seconds += elapsed_seconds
    second_usage = anthropic_client.messages.create(
        messages=[{"role": "user", "content": second_content}], **options
    ).usage
    assert second_usage.cache_read_input_tokens == (first_usage.cache_creation_input_tokens if is_hit else 0)
    assert bool(second_usage.cache_read_input_tokens) == is_hit


@pytest.mark.parametrize(
    ("mode", "elapsed_seconds", "is_hit"), [("implicit", 1799, True), ("implicit", 1801, False), ("explicit", 0, False)]
)
def test_openais_cache_options_keep_the_last_message_for_half_an_hour(openai_client, mode, elapsed_seconds, is_hit):
    options = {"model": f"m{next(_model_numbers)}", "prompt_cache_options": {"mode": mode}}
    long_message = {"role": "user", "content": LONG_TEXT}
    first = openai_client.responses.create(input=[long_message], **options).usage
    clock.seconds += elapsed_seconds
    second = openai_client.responses.create(input=[long_message, *[USER_MESSAGE] * 30], **options).usage
    assert first.input_tokens_details.cache_write_tokens == (first.input_tokens if mode == "implicit" else 0)
    assert second.input_tokens_details.cached_tokens == (first.input_tokens if is_hit else 0)


def test_openai_cache_is_automatic_and_counts_in_multiples_of_128_tokens(openai_client):
    long_message = {"role": "user", "content": LONG_TEXT}
    first, second = (
        openai_client.responses.create(model="cached", input=messages).usage
        for messages in ([long_message], [long_message, USER_MESSAGE])
    )
    assert first.input_tokens_details.cached_tokens == 0
    assert second.input_tokens_details.cached_tokens == first.input_tokens // 128 * 128
