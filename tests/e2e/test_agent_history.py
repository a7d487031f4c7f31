"""The history that agents send is taken under any template, and each turn finds the last in the cache."""

import json
import os
from pathlib import Path

import jinja2
import pytest

import call_formats
from scripted_agent import SCHEMA
from serving import Server
from test_call_formats import compile_template, render
from test_conversations import HI, assert_in_order, prompt, say
from test_grammar import public_data

PAGE = 16
TURNS = 20


def chat_turn(server, history, billing):
    system = say("system", f"{billing}\nYou are an agent.")
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    reply = server.post(
        "/v1/chat/completions", {"messages": [system, *history], "tools": tools, "temperature": 0}
    )
    message, usage = reply["choices"][0]["message"], reply["usage"]
    results = [say("tool", "Sunny", tool_call_id=call["id"]) for call in message.get("tool_calls", [])]
    return [message, *results], usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def responses_turn(server, history, billing):
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    body = {
        "instructions": "You are a coder.",
        "input": history,
        "tools": tools,
        "temperature": 0,
        "store": False,
    }
    reply = server.post("/v1/responses", body | {"prompt_cache_key": billing})
    calls = [item for item in reply["output"] if item["type"] == "function_call"]
    results = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": "Sunny"} for call in calls
    ]
    return (
        [*reply["output"], *results],
        reply["usage"]["input_tokens"],
        reply["usage"]["input_tokens_details"]["cached_tokens"],
    )


def messages_turn(server, history, billing):
    system = [{"type": "text", "text": text} for text in (billing, "You are a helper.")]
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    body = {"system": system, "messages": history, "tools": tools, "temperature": 0, "max_tokens": 20000}
    reply = server.post("/v1/messages", body)
    calls = [block for block in reply["content"] if block["type"] == "tool_use"]
    results = [
        say("user", [{"type": "tool_result", "tool_use_id": call["id"], "content": "Sunny"}])
        for call in calls
    ]
    cached = reply["usage"]["cache_read_input_tokens"]
    return [say("assistant", reply["content"]), *results], reply["usage"]["input_tokens"] + cached, cached


@pytest.mark.parametrize("take_turn", [chat_turn, responses_turn, messages_turn])
def test_each_of_twenty_turns_finds_the_one_before_in_the_cache(agent_server, take_turn):
    history, before = [], 0
    for turn in range(TURNS):
        if turn % 2 == 0:
            history += [say("system", f"It is turn {turn}.")] * (turn % 4 == 2) + [say("user", "Weather? 1")]
        added, total, cached = take_turn(agent_server, history, f"x-anthropic-billing-header: cch={turn};")
        assert total > before and cached >= before - PAGE, turn
        history, before = history + added, total
    assert json.dumps(history).count('"weather"') == TURNS // 2


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


TOOLS = [
    {"type": "function", "function": {"name": "tides"}},
    {"type": "function", "function": {"name": "winds", "parameters": {"properties": {"port": {}}}}},
]
HISTORY = [
    say("system", "Be brief"),
    say("developer", "Be kind"),
    say("user", "Surroundings"),
    say("user", "Question"),
    say(
        "assistant",
        "Checking",
        reasoning="Hm",
        tool_calls=[call("toolu_01A-b", "tides", '{"port": "Piraeus"}'), call("", "winds", "")],
    ),
    say("tool", "Low", tool_call_id="toolu_01A-b"),
    say("tool", "North", tool_call_id=""),
    say("system", "Reminder"),
    say("assistant", None, tool_calls=[call("call_3", "winds", '{"port": "Aegi')]),
    say("tool", "Damaged", tool_call_id="call_3"),
    say("user", "Again"),
    say("assistant", "Done"),
    say("user", "Thanks"),
]
WORDS = [
    "Surroundings",
    "Question",
    "Piraeus",
    "Low",
    "North",
    "Reminder",
    "Aegi",
    "Damaged",
    "Again",
    "Done",
    "Thanks",
]


def raises(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


def strict(tool="", message="", each_call=""):
    """A template that shows everything, after these checks."""
    return (
        "{% for tool in tools or [] %}" + tool + "[offer]{{ tool.function.name }}{% endfor %}"
        "{% for m in messages %}" + message + "[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}"
        "{% for call in m.tool_calls or [] %}" + each_call
        + "[call]{{ call.function.name }}{{ call.function.arguments }}{% endfor %}{% endfor %}"
    )  # fmt: skip


# Each habit, and what shows that the mildest remedy was taken.
HABITS = {
    "short ids": (
        strict(
            message=raises("m.role == 'tool' and m.tool_call_id | length != 9") + "{{ m.tool_call_id }}",
            each_call=raises("call.id | length != 9") + "{{ call.id }}",
        ),
        'call00002[call]winds{"port": "Aegicall00002[tool]',
    ),
    "whole tools": (
        strict(tool="{{ '' + tool.function.description }}{{ tool.function.parameters.properties.items() }}"),
        "[offer]winds[system]",
    ),
    "lists arguments": (
        strict(each_call="{{ call.function.arguments.items() | length }}"),
        "[call]winds{'arguments': ",
    ),
    "one call": (
        strict(message=raises("m.tool_calls | length > 1")),
        "[tool]Low[assistant][call]winds{}[tool]North",
    ),
    "text or reasoning": (
        strict(message=raises("m.tool_calls and m.content and m.thinking")),
        "[assistant]Hm\n\nChecking[call]",
    ),
    "reasoning always": (
        strict(message=raises("m.role == 'assistant' and m.reasoning_content is undefined")),
        "[system]Reminder",
    ),
    "system first": (
        strict(message=raises("m.role == 'system' and not loop.first")),
        "[system]Be brief\n\nBe kind[user]",
    ),
    "no system": (strict(message=raises("m.role == 'system'")), "[user]Be brief\n\nBe kind\n\nSurroundings"),
    "no user after a result": (
        strict(message=raises("m.role == 'user' and not loop.first and loop.previtem.role == 'tool'")),
        "[tool]Damaged\n\nAgain",
    ),
    "only for tools": (
        strict(tool="{{ '' + tool.function.description }}").replace("tools or []", "tools"),
        "[offer]winds[system]",
    ),
    "named by id": (call_formats.template("named by id"), "<do>functions.winds:2<with>"),
    "json as text": (call_formats.template("json as text"), '<do>tides<with>{"port":"Piraeus"}</do>'),
    "marker only": (
        "{{ 'Answer with <|tool_call|>' if tools }}{{ tools }}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}",
        'Checking\n<|tool_call|>[{"name": "tides", "arguments": {"port":"Piraeus"}}, {"name": "winds", ',
    ),
}


@pytest.mark.parametrize("habit", HABITS)
def test_history_is_rewritten_no_more_than_its_template_needs(tiny_model, habit):
    template, sign = HABITS[habit]
    with Server(tiny_model(), "--chat-template", template) as server:
        text = prompt(server, HISTORY, tools=TOOLS)
        assert_in_order(text, *WORDS)
        assert sign in text
        assert text.startswith(prompt(server, HISTORY[:7], tools=TOOLS, add_generation_prompt=False))


def test_a_late_system_message_stays_in_place_for_an_agent(tiny_model):
    gathering = "{% for m in messages if m.role == 'system' %}[system]{{ m.content }}{% endfor %}"
    gathering += strict().replace("in messages", "in messages if m.role != 'system'")
    first = [say("user", "Row, " * 20), say("assistant", "Aye"), say("user", "Faster")]
    second = [*first, say("assistant", "Aye"), say("system", "Reminder"), say("user", "Stop")]
    with Server(tiny_model(), "--chat-template", gathering) as server:
        assert prompt(server, second).startswith("[system]Reminder[user]Row")
        before, after = (
            server.post("/v1/messages", {"messages": messages, "max_tokens": 1})["usage"]
            for messages in (first, second)
        )
        assert after["cache_read_input_tokens"] >= before["input_tokens"] - PAGE > 0


def shows_tools(path):
    try:
        return "write_file" in "".join(render(compile_template(path.read_text())))
    except jinja2.TemplateSyntaxError:
        return False


@pytest.mark.long
def test_history_is_taken_under_real_templates(tiny_model, thorough):
    paths = [
        public_data("chat-templates") / f"{name}.jinja" for name in ("gptoss", "llama3_1", "qwen3_5_nothink")
    ]
    if thorough:
        folders = [paths[0].parent, *filter(None, [os.environ.get("TRIREME_TEST_TEMPLATES")])]
        paths = [
            path for folder in folders for path in sorted(Path(folder).glob("*.jinja")) if shows_tools(path)
        ]
    faults = {}
    for path in paths:
        with Server(tiny_model(), "--chat-template", path) as server:
            try:
                text = prompt(server, HISTORY, tools=TOOLS)
                assert "Reminder" in text  # some templates gather all system messages at the start
                assert_in_order(text, *(word for word in WORDS if word != "Reminder"))
                assert_in_order(prompt(server, [HI], tools=TOOLS), "tides", "winds")
            except AssertionError as fault:
                faults[path.stem] = str(fault)[-600:]
    assert not faults, json.dumps(faults, indent=1)
