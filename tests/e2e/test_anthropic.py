"""/v1/messages, with the anthropic client, from a model that follows a script."""

import json

import anthropic
import pytest

from scripted_agent import ANSWER, ARGUMENTS, PLAN, REMARK, REVIEW, SCHEMA, write_model
from serving import Server

PATH = "/v1/messages"
WEATHER = {"name": "weather", "input_schema": SCHEMA}


@pytest.fixture(scope="module")
def client(agent_server):
    with anthropic.Anthropic(base_url=agent_server.url, api_key="second", max_retries=0, timeout=120) as made:
        yield made


def user(content):
    return {"role": "user", "content": content}


def create(client, streamed, *messages, **fields):
    fields = {"model": "agent", "max_tokens": 500, "tools": [WEATHER], "messages": messages} | fields
    fields["extra_body"] = {"temperature": 0} | fields.get("extra_body", {})
    if not streamed:
        return client.messages.create(**fields)
    with client.messages.stream(**fields) as stream:
        return stream.get_final_message()


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


each_way = pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])


@each_way
def test_a_conversation_of_two_turns(agent_server, client, streamed):
    system = [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}]
    first = create(client, streamed, user("Weather? 1"), system=system)
    thinking, text, call = first.content
    assert (thinking.thinking, text.text, call.name, call.input) == (PLAN, REMARK, "weather", ARGUMENTS)
    assert (first.stop_reason, len(thinking.signature)) == ("tool_use", 16)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Sunny"}]}
    history = [user("Weather? 1"), {"role": "assistant", "content": first.content}, user([result])]
    second = create(client, streamed, *history, system=system)
    assert (second.content[0].thinking, second.content[1].text, second.stop_reason) == (
        REVIEW,
        ANSWER,
        "end_turn",
    )
    assert second.usage.cache_read_input_tokens > prompt_tokens(first.usage) - 32

    called = {"id": "a", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
    chat = {
        "messages": [
            {"role": "system", "content": "Be brief"},
            user("Weather? 1"),
            {"role": "assistant", "reasoning": PLAN, "content": REMARK, "tool_calls": [called]},
            {"role": "tool", "content": "Sunny"},
        ],
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
    }
    counted = client.messages.count_tokens(model="agent", messages=history, system=system, tools=[WEATHER])
    assert (
        counted.input_tokens == prompt_tokens(second.usage) == agent_server.post("/tokenize", chat)["count"]
    )


def test_the_events_of_a_stream(agent_server):
    body = {"messages": [user("1")], "tools": [WEATHER], "max_tokens": 500, "temperature": 0}
    start, *middle, delta, stop = agent_server.named_events(f"{PATH}?beta=true", body)
    assert (start["type"], delta["type"], stop["type"]) == ("message_start", "message_delta", "message_stop")
    kinds = [(event["index"], event.get("delta", event)["type"]) for event in middle]
    steps = [["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"]]
    assert list(dict.fromkeys(kinds)) == [
        (index, kind)
        for index, own in enumerate(steps)
        for kind in ["content_block_start", *own, "content_block_stop"]
    ]
    assert len(kinds) > 12


@each_way
def test_each_way_to_stop(client, streamed):
    stopped = create(client, streamed, user("2"), stop_sequences=["Zürich"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[1].text) == (
        "stop_sequence",
        "Zürich",
        "Sunny in ",
    )

    # A call that is cut short must not look whole, and must not make the client raise an error.
    cut = create(client, streamed, user("1"), max_tokens=25)
    assert (cut.stop_reason, list(cut.content[-1].input)) == ("max_tokens", ["INVALID_JSON"])


def test_max_tokens_is_a_ceiling(tmp_path):
    with (
        Server(write_model(tmp_path, context=512), "--served-model-name", "agent") as server,
        anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=120) as client,
    ):
        assert create(client, True, user("2"), max_tokens=1_000_000).stop_reason == "end_turn"
        spent = client.messages.count_tokens(model="agent", messages=[user("2")]).input_tokens
        full = create(client, True, user("x" * (512 - spent - 3) + "2"), tools=[])
        assert (full.stop_reason, full.usage.output_tokens) == ("model_context_window_exceeded", 3)
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 511 maximum"):
            create(client, True, user("x" * 600))


def test_tool_choice_thinking_and_formats(client):
    def kinds(cue, **fields):
        return [block.type for block in create(client, False, user(cue), **fields).content]

    assert kinds("1", tool_choice={"type": "none"}) == ["thinking", "text"]
    assert kinds("3", tool_choice={"type": "auto", "disable_parallel_tool_use": True}) == ["tool_use"]
    for choice in {"type": "any"}, {"type": "tool", "name": "now"}:
        tool = {"name": "now", "input_schema": {"properties": {"a": {"const": "1"}}, "required": ["a"]}}
        hosted = {"type": "web_search_20250305", "name": "web_search"}
        forced = create(
            client,
            False,
            user("5"),
            tools=[tool, hosted],
            tool_choice=choice | {"disable_parallel_tool_use": True},
        )
        assert (forced.stop_reason, forced.content[-1].input) == ("tool_use", {"a": "1"})

    for thinking in {"type": "disabled"}, {"type": "enabled", "budget_tokens": 1}:
        assert (
            REVIEW not in create(client, False, user("2"), thinking=thinking, max_tokens=30).model_dump_json()
        )
    assert kinds("2", thinking={"type": "adaptive"}) == ["thinking", "text"]
    config = {"format": {"type": "json_schema", "schema": {"const": [1]}}, "effort": "low"}
    assert (
        create(client, False, user("4"), tools=[], output_config=config, thinking={"type": "disabled"})
        .content[-1]
        .text
        == "[1]"
    )


def test_a_last_message_of_the_assistant_is_continued(client):
    reply = create(client, False, user("?"), {"role": "assistant", "content": "As JSON: 4"})
    assert reply.content[0].text.startswith('{"label"')


def test_what_claude_code_sends_is_taken(agent_server):
    def cached(nonce):
        body = {
            "model": "claude-haiku-4-5",
            "max_tokens": 32000,
            "system": [
                {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={nonce};"},
                {"type": "text", "text": "You are an agent. " * 20},
            ],
            "messages": [user("Hi"), {"role": "system", "content": "Mind the time"}, user("2")],
            "metadata": {"user_id": "a"},
            "context_management": {"edits": []},
        }
        return agent_server.post(f"{PATH}?beta=true", body)["usage"]["cache_read_input_tokens"]

    assert cached("00001") < 100 < 300 < cached("fe3a9")


def test_errors_have_anthropics_shape(agent_server, client):
    with pytest.raises(anthropic.AuthenticationError) as wrong_key:
        create(client.with_options(api_key="third"), False, user("2"))
    assert wrong_key.value.body == {
        "type": "error",
        "error": {"type": "authentication_error", "message": "the API key is wrong"},
    }
    with pytest.raises(anthropic.NotFoundError, match="not_found_error") as unknown:
        create(client, False, user("2"), model="other")
    assert unknown.value.request_id


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0]: a message's role"),
        ({"messages": [user([{"type": "tool_use", "id": "a", "name": "f"}])]}, "belongs to the assistant"),
        (
            {"messages": [user([{"type": "document", "source": {"type": "base64"}}])]},
            "content[0]: only documents",
        ),
        ({"messages": [user([{"type": "image", "source": {"data": "AA"}}])]}, "only text"),
        ({"messages": [user([{"type": "audio"}])]}, "blocks of type audio"),
        ({"system": 3}, "system: content must be"),
        ({"tools": [{}]}, "tools[0]"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice must be"),
        ({"thinking": {"type": "some"}}, "thinking must be"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
    ],
)
def test_bad_requests_are_refused_by_name(agent_server, fields, words):
    status, text = agent_server.request("POST", PATH, {"messages": [user("2")], "max_tokens": 9} | fields)
    assert (status, json.loads(text)["error"]["type"]) == (400, "invalid_request_error")
    assert words in json.loads(text)["error"]["message"]
