"""Tool calls and reasoning, with the openai client, from models that follow a script or write noise."""

import contextlib
import functools
import json
import re

import openai
import pytest

import api_specs
from realistic_schemas import CLOSING_BIAS, SCHEMAS, validate
from scripted_model import write_scripted_model
from serving import Server

LOCATE = '{"name": "Zürich 😀", "position": [47.4, 8.5]}'
TOOLS = [
    {"type": "function", "function": {"name": "locate", "parameters": SCHEMAS["place"]}},
    {"type": "function", "function": {"name": "now", "description": "It takes nothing"}},
]
STRICT_TOOLS = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
PARAMETERS = {"locate": SCHEMAS["place"], "now": {"const": {}}}


def template(call, opener="", closer=""):
    """The cue, which picks the script, is the end of the last message."""
    return (
        "{% for message in messages %}<|turn|>"
        "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
        "{% if message.tool_calls %}" + opener + "{% for call in message.tool_calls %}"
        "{% if call.id | length != 9 and '[' in '" + opener + "' %}{{ raise_exception('bad id') }}{% endif %}"
        "{% set name = call.function.name | tojson %}{% set arguments = call.function.arguments | tojson %}"
        + call
        + "{% endfor %}" + closer + "{% endif %}{{ message.content or '' }}{% endfor %}"
    )  # fmt: skip


# Scripts: 1 calls both tools, 2 is plain text, 3 calls one wrongly, 4 reasons first, and > goes on reasoning.
MODELS = {
    "hermes": (
        template('<tool_call>\n{"name": {{ name }}, "arguments": {{ arguments }}}\n</tool_call>'),
        {
            "1": [f'<tool_call>\n{{"name": "locate", "arguments": {LOCATE}}}\n</tool_call>\n',
                  '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'],
            "2": ["No <tool is needed {here}. "],
            "3": ["Look: ", '<tool_call>\n{"name": "locate", "arguments": {"wrong": true}}\n</tool_call> '],
            "4": ["<think>\nIs 1 < 2?\n</think>\n\n", '{"label": "negative", "confidence": 1}'],
            ">": ["Surely so.\n</think>\n\nIt is so."],
        },
        [],
    ),
    "llama3": (
        template('{"name": {{ name }}, "parameters": {{ arguments }}}'),
        {
            "1": ["<|python_tag|>", f'{{"name": "locate", "parameters": {LOCATE}}}; ',
                  '{"name": "now", "parameters": {}}'],
            "2": ["No <tool is needed {here}. "],
            "3": ['{"name": "locate", "parameters": {"wrong": true}}'],
        },
        ["<|python_tag|>"],
    ),
    "mistral": (
        template('{"name": {{ name }}, "arguments": {{ arguments }}},', "[TOOL_CALLS] [", "]"),
        {
            "1": ["[TOOL_CALLS]", f' [{{"name": "locate", "arguments": {LOCATE}}}, ',
                  '{"name": "now", "arguments": {}}]'],
            "2": ["No <tool is needed {here}. "],
            "3": ['[TOOL_CALLS][{"name": "locate", "arguments": {"wrong": true}}]'],
        },
        ["[TOOL_CALLS]"],
    ),
}  # fmt: skip

each_format = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(name):
            return stack.enter_context(
                Server(write_scripted_model(tmp_path_factory.mktemp(name), *MODELS[name]))
            )

        yield start


def chat(server, cue, history=(), **fields):
    messages = [*history, {"role": "user", "content": cue}]
    fields = {"tools": TOOLS, "temperature": 0, "max_tokens": 1500} | fields
    return server.client.chat.completions.create(model=server.name, messages=messages, **fields)


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]


def assert_valid_calls(choice):
    assert choice.finish_reason == "tool_calls"
    assert calls_of(choice)
    for name, arguments in calls_of(choice):
        validate(arguments, PARAMETERS[name])


@each_format
def test_two_calls_whole_and_streamed(scripted, name):
    server = scripted(name)
    (choice,) = chat(server, "1").choices
    assert calls_of(choice) == [("locate", LOCATE), ("now", "{}")]
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == 2

    chunks = [chunk.choices[0] for chunk in chat(server, "1", stream=True)]
    deltas = [call for chunk in chunks for call in chunk.delta.tool_calls or []]
    assert [(call.index, call.function.name) for call in deltas if call.id] == [(0, "locate"), (1, "now")]
    pieces = [[call.function.arguments for call in deltas if call.index == index] for index in (0, 1)]
    assert ["".join(own) for own in pieces] == [LOCATE, "{}"]
    assert len(pieces[0]) > 3
    assert not any(chunk.delta.content for chunk in chunks)
    assert [chunk.finish_reason for chunk in chunks if chunk.finish_reason] == ["tool_calls"]


@each_format
def test_the_client_joins_a_stream_and_sends_the_calls_back(scripted, name):
    server = scripted(name)
    question = {"role": "user", "content": "1"}
    with server.client.chat.completions.stream(
        model=server.name, messages=[question], tools=STRICT_TOOLS, temperature=0
    ) as stream:
        message = stream.get_final_completion().choices[0].message
    assert [call.function.parsed_arguments for call in message.tool_calls] == [json.loads(LOCATE), {}]

    results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in message.tool_calls]
    (choice,) = chat(server, "2", [question, message, *results]).choices
    assert (choice.message.content, choice.finish_reason) == ("No <tool is needed {here}. ", "stop")
    assert choice.message.tool_calls is None


@each_format
def test_none_leaves_calls_as_text_and_parallel_calls_can_be_turned_off(scripted, name):
    (choice,) = chat(scripted(name), "1", tool_choice="none").choices
    assert LOCATE in choice.message.content
    assert not calls_of(choice)
    assert calls_of(chat(scripted(name), "1", parallel_tool_calls=False).choices[0]) == [("locate", LOCATE)]


@each_format
def test_required_and_named_calls_come_out_of_noise(scripted, name):
    noise = {"temperature": 1, "seed": 1, "n": 8, "logit_bias": CLOSING_BIAS | {ord("<"): -100}}
    choices = chat(scripted(name), "?", tool_choice="required", **noise).choices
    for choice in choices:
        assert_valid_calls(choice)
    assert {name for choice in choices for name, _ in calls_of(choice)} == {"locate", "now"}

    named = {"type": "function", "function": {"name": "locate"}}
    for choice in chat(scripted(name), "?", tool_choice=named, **noise).choices:
        assert_valid_calls(choice)
        assert [name for name, _ in calls_of(choice)] == ["locate"]


@each_format
def test_a_required_call_may_be_the_models_own(scripted, name):
    (choice,) = chat(scripted(name), "1", tool_choice="required").choices
    assert calls_of(choice) == [("locate", LOCATE), ("now", "{}")]


@each_format
def test_strict_tools_are_enforced_when_the_model_chooses(scripted, name):
    assert calls_of(chat(scripted(name), "3").choices[0]) == [("locate", '{"wrong": true}')]
    fields = {"tools": STRICT_TOOLS, "temperature": 1, "seed": 2, "logit_bias": CLOSING_BIAS}
    assert_valid_calls(chat(scripted(name), "3", **fields).choices[0])
    assert chat(scripted(name), "2", **fields).choices[0].message.content == "No <tool is needed {here}. "


def test_replies_have_the_published_shape(scripted):
    server, path = scripted("hermes"), "/v1/chat/completions"
    for cue in "134":
        body = {"messages": [{"role": "user", "content": cue}], "tools": TOOLS, "temperature": 0}
        *chunks, _ = server.events(path, body | {"stream": True})
        api_specs.validate("openai.json", "CreateChatCompletionResponse", server.post(path, body))
        api_specs.validate("openai.json", "CreateChatCompletionStreamResponse", *chunks)


def test_a_call_cut_by_max_tokens_says_so(scripted):
    (choice,) = chat(scripted("hermes"), "1", max_tokens=12).choices
    ((name, arguments),) = calls_of(choice)
    assert (name, choice.finish_reason) == ("locate", "length")
    assert LOCATE.startswith(arguments.rstrip("\ufffd"))


def test_reasoning_is_split_from_content(scripted):
    server = scripted("hermes")
    answer = '{"label": "negative", "confidence": 1}'
    schema = {"type": "json_schema", "json_schema": {"name": "sentiment", "schema": SCHEMAS["sentiment"]}}
    for fields in ({"tools": None}, {"tools": None, "response_format": schema}, {"response_format": schema}):
        message = chat(server, "4", **fields).choices[0].message
        assert (message.reasoning_content, message.reasoning, message.content) == ("Is 1 < 2?",) * 2 + (
            answer,
        )
    deltas = [chunk.choices[0].delta for chunk in chat(server, "4", stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Is 1 < 2?"
    assert "".join(delta.content or "" for delta in deltas) == answer


def test_a_prompt_may_open_or_close_the_reasoning(scripted):
    message = chat(scripted("hermes"), "<think>").choices[0].message
    assert (message.reasoning, message.content) == ("Surely so.", "It is so.")
    choice = {"structured_outputs": {"choice": ["It is so.", "No."]}}
    message = chat(scripted("hermes"), "<think>", tools=None, extra_body=choice).choices[0].message
    assert (message.reasoning, message.content) == ("Surely so.", "It is so.")
    assert chat(scripted("hermes"), "</think>").choices[0].message.content.startswith("Surely so.\n</think>")


def test_a_model_without_a_format_can_only_be_made_to_call(server):
    with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
        chat(server, "Hi", max_tokens=8)
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200, "tools": TOOLS[1:]}
    assert_valid_calls(chat(server, "Hi", logit_bias=CLOSING_BIAS, **fields).choices[0])


def test_flags_override_what_is_detected(tmp_path):
    model = write_scripted_model(tmp_path, "{{ messages[-1].content }}", MODELS["hermes"][1])
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
    with Server(model, *flags) as server:
        assert calls_of(chat(server, "1").choices[0]) == [("locate", LOCATE), ("now", "{}")]
        assert chat(server, "4").choices[0].message.reasoning == "Is 1 < 2?"


@pytest.mark.hub
def test_granite_chooses_to_call_a_tool(real_model, thorough):
    """Its template renders no calls, so its format is found by its marker token."""
    if not thorough:
        pytest.skip("Granite MoE is 2.7 GB; run with --thorough")
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": city}
    fields = {"tools": [{"type": "function", "function": function}], "max_tokens": 60}
    question = "What is the current weather in Boston?"
    with Server(real_model("granite-moe-1b"), "--max-model-len", 1024) as server:
        (choice,) = chat(server, question, **fields).choices
        print(choice)
        assert [(name, json.loads(text)) for name, text in calls_of(choice)] == [
            ("get_weather", {"city": "Boston"})
        ]
        result = {
            "role": "tool",
            "tool_call_id": choice.message.tool_calls[0].id,
            "content": "17 degrees and foggy",
        }
        history = [{"role": "user", "content": question}, choice.message, result]
        reply = server.client.chat.completions.create(
            model=server.name, messages=history, temperature=0, **fields
        )
        print(reply.choices[0])
        assert "17" in reply.choices[0].message.content


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": {}}, "tools must be a list"),
        ({"tools": [{"type": "custom"}]}, "tools[0]: only tools of type function"),
        ({"tools": [TOOLS[0], {"function": {}}]}, "tools[1]: function.name"),
        ({"tools": [], "tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        (
            {"tool_choice": {"type": "function", "function": {"name": "other"}}},
            "'other', which is not in tools",
        ),
        (
            {
                "tools": [{"function": {"name": "f", "parameters": {"contains": {}}}}],
                "tool_choice": "required",
            },
            "tools: the parameters of f: the keyword contains",
        ),
    ],
)
def test_bad_tools_are_refused(scripted, fields, message):
    with pytest.raises(openai.BadRequestError, match=re.escape(message)):
        chat(scripted("hermes"), "1", **fields)
