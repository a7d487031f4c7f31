"""/v1/responses, with the openai client and the Agents SDK, from a model that follows a script."""

import asyncio
import json
import re

import agents
import openai
import pytest

import api_specs
from realistic_schemas import Sentiment
from scripted_agent import ANSWER, ARGUMENTS, PATCH, PLAN, REMARK, REVIEW, SCHEMA, write_model
from serving import Server
from task_helpers import refusal

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA}
OTHERS = [
    {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
    },
    {
        "type": "namespace",
        "name": "files",
        "description": "",
        "tools": [{"type": "function", "name": "list"}],
    },
    {"type": "web_search"},
]


def create(server, streamed=False, **fields):
    fields = {"model": server.name, "tools": [WEATHER], "temperature": 0} | fields
    if not streamed:
        return server.client.responses.create(**fields)
    with server.client.responses.stream(**fields) as stream:
        return stream.get_final_response()


def chat_prompt_tokens(server, messages, **fields):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    return server.post("/tokenize", {"messages": messages, "tools": tools} | fields)["count"]


@pytest.mark.parametrize("stored", [False, True], ids=["sent back", "stored"])
@pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])
def test_a_conversation_of_two_turns(agent_server, streamed, stored):
    question = {"role": "user", "content": "Weather? 1"}
    first = create(agent_server, streamed, input=[question], instructions="Be brief", store=stored)
    reasoning, message, call = first.output
    assert (reasoning.content[0].text, message.content[0].text, first.status) == (PLAN, REMARK, "completed")
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "weather", ARGUMENTS)
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens / 2

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    if stored:
        second = create(agent_server, streamed, input=[result], previous_response_id=first.id)
    else:
        second = create(agent_server, streamed, input=[question, *first.output, result])
    assert (second.output[0].content[0].text, second.output_text) == (REVIEW, ANSWER)

    # The three items are one assistant's message, and the instructions are not carried over.
    called = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": call.arguments}}
    turn = {"role": "assistant", "reasoning": PLAN, "content": REMARK, "tool_calls": [called]}
    messages = [question, turn, {"role": "tool", "content": "Sunny"}]
    assert second.usage.input_tokens == chat_prompt_tokens(agent_server, messages)


@pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])
def test_the_agents_sdk_runs_a_tool(agent_server, streamed):
    seen = []

    @agents.function_tool
    def weather(city: str, zip: str, days: int) -> str:
        seen.append({"city": city, "zip": zip, "days": days})
        return "Sunny"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{agent_server.url}/v1", api_key=agent_server.key) as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            agent = agents.Agent(
                "Forecaster",
                model="agent",
                tools=[weather],
                model_settings=agents.ModelSettings(temperature=0),
            )
            if not streamed:
                return await agents.Runner.run(agent, "Weather? 1")
            result = agents.Runner.run_streamed(agent, "Weather? 1")
            assert len([event async for event in result.stream_events()]) > 20
            return result

    agents.set_tracing_disabled(True)
    assert (asyncio.run(run()).final_output, seen) == (ANSWER, [ARGUMENTS])


def without_ids(value):
    return json.loads(
        re.sub(r'_[0-9a-f]{32}|(?<=_at": )\d+|(?<="cached_tokens": )\d+', "0", json.dumps(value))
    )


@pytest.mark.parametrize(
    "fields", [{"input": "1"}, {"input": "3"}, {"input": "1", "max_output_tokens": 25}], ids=str
)
def test_streams_add_up_to_replies_of_the_published_shape(agent_server, fields):
    body = {"tools": [WEATHER, *OTHERS], "temperature": 0, "metadata": {"a": "b"}} | fields
    whole, events = agent_server.post(PATH, body), agent_server.named_events(PATH, body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1]["type"] == f"response.{whole['status']}"
    assert without_ids(events[-1]["response"]) == without_ids(whole)
    for index, item in enumerate(events[-1]["response"]["output"]):
        added, *own, done = [event for event in events if event.get("output_index") == index]
        assert (added["type"], done["item"]) == ("response.output_item.added", item)
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(event.get("delta", "") for event in own) == text
        assert {event["item_id"] for event in own} == {item["id"]}
    api_specs.validate("openai.json", "Response", whole)
    api_specs.validate("openai.json", "ResponseStreamEvent", *events)


def test_a_cut_reply_is_incomplete(agent_server):
    response = create(agent_server, input="1", max_output_tokens=25)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "completed", "incomplete"]


def test_custom_and_namespace_tools_keep_their_kinds_and_hosted_ones_are_left_out(agent_server):
    first = create(agent_server, input="3", tools=OTHERS)
    custom, member = first.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", PATCH)
    assert (member.type, member.namespace, member.name, member.arguments) == (
        "function_call",
        "files",
        "list",
        "{}",
    )
    assert first.usage.input_tokens == create(agent_server, input="3", tools=OTHERS[:2]).usage.input_tokens
    later = create(
        agent_server,
        tools=[],
        input=[
            {"type": "additional_tools", "role": "developer", "tools": OTHERS},
            {"role": "user", "content": "3"},
        ],
    )
    assert (later.usage.input_tokens, later.output[0].input) == (first.usage.input_tokens, PATCH)

    results = [
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done"},
        {
            "type": "function_call_output",
            "call_id": member.call_id,
            "output": [{"type": "input_image", "image_url": "data:,"}],
        },
    ]
    assert (
        create(agent_server, input=results, previous_response_id=first.id, tools=OTHERS).output_text == ANSWER
    )


def test_tool_choice(agent_server):
    def called(cue, choice, **fields):
        response = create(
            agent_server,
            input=cue,
            tools=[WEATHER, *OTHERS],
            tool_choice=choice,
            max_output_tokens=200,
            **fields,
        )
        return [item.name for item in response.output if item.type.endswith("call")]

    assert called("3", "auto", parallel_tool_calls=False) == ["patch"]
    assert called("1", "none") == []
    assert called("3", {"type": "custom", "name": "patch"}) == ["patch"]
    only_weather = {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "function", "name": "weather"}],
    }
    assert called("1", only_weather) == ["weather"]
    assert set(called("3", only_weather)) == {"weather"}


def test_text_format_and_reasoning_settings(agent_server):
    parsed = agent_server.client.responses.parse(
        model="agent", input="4", text_format=Sentiment, temperature=0
    )
    assert parsed.output_parsed.label == "negative"
    schema = {
        "format": {"type": "json_schema", "name": "a", "schema": {"const": "other"}},
        "verbosity": "low",
    }
    assert create(agent_server, input="4", tools=[], text=schema).output_text == '"other"'

    hidden = create(agent_server, True, input="2", extra_body={"include_reasoning": False})
    assert [item.type for item in hidden.output] == ["message"]
    unthinking = create(agent_server, input="2", reasoning={"effort": "none"}, max_output_tokens=30)
    assert REVIEW not in unthinking.model_dump_json()


def test_stored_responses_belong_to_their_key(agent_server):
    responses = agent_server.client.responses
    others = agent_server.client.with_options(api_key="second").responses
    made, unstored = create(agent_server, True, input="1"), create(agent_server, input="2", store=False)
    assert responses.retrieve(made.id).output[2].call_id == made.output[2].call_id
    references = [{"type": "item_reference", "id": item.id} for item in made.output]
    question, result = (
        {"role": "user", "content": "1"},
        {"type": "function_call_output", "call_id": "a", "output": "ok"},
    )
    assert (
        create(agent_server, input=[question, *references, result]).usage.input_tokens
        == create(agent_server, input=[result], previous_response_id=made.id).usage.input_tokens
    )
    attempts = [
        lambda: others.retrieve(made.id),
        lambda: others.delete(made.id),
        lambda: others.create(model="agent", input="2", previous_response_id=made.id),
        lambda: others.create(model="agent", input=references),
        lambda: responses.retrieve(unstored.id),
        lambda: (responses.delete(made.id), responses.retrieve(made.id)),
    ]
    for attempt in attempts:
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            attempt()


def test_the_least_recently_used_response_expires(tmp_path):
    with Server(write_model(tmp_path), "--max-stored-response-bytes", "5K") as server:
        kept, oldest = (create(server, input="2").id for _ in range(2))
        for _ in range(6):
            server.client.responses.retrieve(kept)
            create(server, input="2")
        with pytest.raises(openai.NotFoundError, match=r"expired.*--max-stored-response-bytes"):
            create(server, input="2", previous_response_id=oldest)
        too_large = create(server, input="2", metadata={"ballast": "x" * 6000})
        assert server.request("GET", f"{PATH}/{too_large.id}")[0] == 404
        assert server.request("GET", f"{PATH}/{kept}")[0] == 200


def test_a_full_context_is_told_as_each_client_expects(agent_server):
    status, text = agent_server.request("POST", PATH, {"input": "x" * 20000})
    assert (status, json.loads(text)["error"]["code"]) == (400, "context_length_exceeded")
    *_, last = agent_server.named_events(PATH, {"input": "x" * 20000})
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": []}, "input is missing or empty"),
        ({"tools": [{"type": "custom", "name": "a"}] * 1025}, "1025 tools; the limit is 1024"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input[0]: a message's role"),
        ({"input": [{"type": "compaction"}]}, "items of type compaction"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}]}, "only text"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "call_id"),
        ({"tools": [{"type": "function"}]}, "tools[0]: a tool needs a string in name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "web_search"}}, "runs no tool itself"),
        (
            {"tools": [WEATHER], "tool_choice": {"type": "function", "name": "g"}},
            "'g', which is not in tools",
        ),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format lacks its schema"),
        ({"background": True}, "background is not supported"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"truncation": "auto"}, "truncation is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"n": 2}, "one reply"),
    ],
)
def test_bad_requests_are_refused_by_name(agent_server, fields, words):
    assert words in refusal(agent_server, PATH, {"input": "2"} | fields)
