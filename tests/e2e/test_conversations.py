"""The model is shown all that a chat holds, whatever its template would drop; or the chat is refused."""

import contextlib
import functools
import json
import re

import pytest

from serving import Server
from task_helpers import refusal
from test_grammar import public_data

# Each has the habits of a family of real templates.
TEMPLATES = {
    "any role": "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}",
    "first system, first call": (
        "{% for tool in tools or [] %}[offer]{{ tool.function.name }}{% endfor %}"
        "{% for m in messages %}"
        "{% if m.tool_calls %}[call]{{ m.tool_calls[0].function.name }}"
        "{% elif m.role in ['user', 'assistant', 'tool'] "
        "or m.role in ['system', 'developer'] and loop.first %}"
        "[{{ m.role }}]{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
        "{% endif %}{% endfor %}"
    ),
    "turns": (
        "{% set offset = 1 if messages[0].role == 'system' else 0 %}"
        "{% for m in messages %}"
        "{% if loop.index0 >= offset and (m.role == 'user') != ((loop.index0 - offset) % 2 == 0) %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    ),
    "calls or text, in turns": (
        "{% for tool in tools or [] %}[offer]{{ tool.function.name }}{% endfor %}{% for m in messages %}"
        "{% if not loop.first and m.role == loop.previtem.role == 'assistant' %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}"
        "{% for call in m.tool_calls or [] %}[call]{{ call.function.name }}"
        "{% else %}[{{ m.role }}]{{ m.content }}{% endfor %}{% endfor %}"
    ),
    "two roles, in parts": (
        "{% for m in messages if m.role in ['user', 'assistant'] %}"
        "[{{ m.role }}]{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    ),
}
REAL = ["gemma3", "gptoss", "idefics3", "llama3_1", "phi3", "qwen3", "qwen3_5_nothink", "qwen3_vl"]
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}, "description": "Asks"}}
    for name in ("tides", "winds")
]


def say(role, content, **members):
    return {"role": role, "content": content} | members


def call(name):
    function = {"name": name, "arguments": json.dumps({"port": "Piraeus"})}
    return {"id": f"id_{name}", "type": "function", "function": function}


def result(name, text):
    return say("tool", text, tool_call_id=f"id_{name}")


HI = say("user", "Hi")
TWO_CALLS = [
    HI,
    say("assistant", "Checking", tool_calls=[call("tides"), call("winds")]),
    result("winds", "North"),
    result("tides", "Low"),
]


@pytest.fixture(scope="module")
def under(tiny_model):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(name):
            template = TEMPLATES.get(name) or public_data("chat-templates") / f"{name}.jinja"
            flags = ["--chat-template", template, "--tool-call-parser", "hermes", "--max-model-len", 512]
            return stack.enter_context(Server(tiny_model(), *flags))

        yield start


def prompt(server, messages, **fields):
    return server.post("/detokenize", server.post("/tokenize", {"messages": messages} | fields))["prompt"]


def assert_in_order(text, *pieces):
    assert re.search(".*".join(map(re.escape, pieces)), text, re.DOTALL), text


@pytest.mark.parametrize("name", ["any role", "turns", "two roles, in parts", *REAL])
def test_a_developer_message_gives_the_prompt_of_a_system_message(under, name):
    text = prompt(under(name), [say("developer", "Be brief"), HI])
    assert text == prompt(under(name), [say("system", "Be brief"), HI])
    assert_in_order(text, "Be brief", "Hi")


@pytest.mark.parametrize("name", [*TEMPLATES, *REAL])
def test_all_system_messages_at_the_start_are_shown(under, name):
    messages = [say("system", "Be brief"), say("system", "Be kind"), say("developer", "Be right"), HI]
    assert_in_order(prompt(under(name), messages), "Be brief", "Be kind", "Be right", "Hi")


def test_what_a_template_shows_is_left_as_it_is(under):
    messages = [say("system", "a"), say("system", "b"), say("narrator", "c"), HI, HI]
    assert prompt(under("any role"), messages) == "[system]a[system]b[narrator]c[user]Hi[user]Hi"
    assert prompt(under("first system, first call"), [say("developer", "a"), HI]) == "[developer]a[user]Hi"


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("name", ["first system, first call", "gptoss", "qwen3", "qwen3_vl"])
def test_a_later_system_message_keeps_its_place(under, name, role):
    messages = [HI, say("assistant", "Ahoy"), say(role, "Be brief"), say("user", "Bye")]
    assert_in_order(prompt(under(name), messages), "Hi", "Ahoy", "Be brief", "Bye")


@pytest.mark.parametrize("name", [*TEMPLATES, *REAL])
def test_tools_calls_and_results_are_all_shown(under, name):
    assert_in_order(prompt(under(name), [HI], tools=TOOLS), "tides", "winds")
    messages = [HI, say("assistant", "Checking", tool_calls=[call("tides")]), result("tides", "Low")]
    assert_in_order(prompt(under(name), messages), "Hi", "Checking", "tides", "Low")


def test_tools_are_described_in_the_format_that_is_parsed(under):
    assert prompt(under("turns"), [say("system", "Be brief"), *TWO_CALLS], tools=TOOLS[:1]) == (
        "[system]Be brief\n\nYou can call these functions:\n"
        '{"name":"tides","parameters":{"type":"object"},"description":"Asks"}\n\n'
        "To call one, reply in this form:\n"
        '<tool_call>\n{"name": "NAME", "arguments": JSON_OBJECT}\n</tool_call>'
        "[user]Hi[assistant]Checking\n"
        '<tool_call>\n{"name": "tides", "arguments": {"port":"Piraeus"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "winds", "arguments": {"port":"Piraeus"}}\n</tool_call>'
        "[user]<tool_response>\nNorth\n</tool_response>\n\n<tool_response>\nLow\n</tool_response>"
    )
    assert prompt(under("turns"), [HI], tools=TOOLS, tool_choice="none") == "[user]Hi"


def test_a_required_tool_is_shown_to_a_model_without_a_format(server):
    fields = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 1, "return_token_ids": True}
    ids = server.post("/v1/chat/completions", {"messages": [HI]} | fields)["prompt_token_ids"]
    assert_in_order(server.post("/detokenize", {"tokens": ids})["prompt"], "tides", "winds", '"parameters"')


@pytest.mark.parametrize("name", ["first system, first call", "gptoss"])
def test_each_of_several_calls_is_shown_before_its_result(under, name):
    assert_in_order(prompt(under(name), TWO_CALLS), "Checking", "winds", "North", "tides", "Low")


@pytest.mark.parametrize(
    ("turn", "shown"),
    [
        ({"content": [{"type": "refusal", "refusal": "No"}]}, "No"),
        ({"content": None, "refusal": "No"}, "No"),
        ({"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes"}]}, "(Hm)Yes"),
        ({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}]}, "(Hm)"),
        (
            {"content": [{"type": "redacted_thinking", "data": "x"}, {"type": "output_text", "text": "Y"}]},
            "Y",
        ),
    ],
)
def test_a_past_turn_may_refuse_or_think(under, turn, shown):
    messages = [HI, {"role": "assistant"} | turn, HI]
    assert prompt(under("first system, first call"), messages) == f"[user]Hi[assistant]{shown}[user]Hi"


@pytest.mark.parametrize("path", ["/tokenize", "/v1/chat/completions"])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [say("narrator", "Dawn"), HI]}, "leave out a message whose role is 'narrator'"),
        ({"messages": [HI, say("function", "Low", name="tides")]}, "role is 'function'"),
        ({"messages": [HI, say("assistant", "", function_call=call("a")["function"])]}, "function_call"),
        ({"messages": [say("developer", "a", tools=TOOLS), HI]}, "a message's tools"),
        ({"messages": [HI, say("assistant", "", audio={"id": "a"})]}, "messages[1]: audio"),
        ({"messages": [HI, say("assistant", "", tool_calls=[{}])]}, "function.name"),
        ({"messages": [say("user", [{"type": "thinking", "thinking": "Hm"}])]}, "only the assistant's"),
        ({"messages": [HI], "documents": [{"title": "a", "text": "b"}]}, "does not show documents"),
        ({"messages": [HI], "chat_template": "{{ 1 }}"}, "chat_template is not supported"),
    ],
)
def test_what_cannot_be_shown_is_refused(under, path, fields, words):
    assert words in refusal(under("first system, first call"), path, fields | {"max_tokens": 1})


def test_a_template_s_own_refusal_stands(under):
    assert "roles must alternate" in refusal(under("turns"), "/tokenize", {"messages": [HI, HI]})


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_nothink"])
def test_reasoning_effort_turns_thinking_off_and_on(under, name):
    def switched(on, **fields):
        return prompt(under(name), [HI], chat_template_kwargs={"enable_thinking": on}, **fields)

    assert prompt(under(name), [HI], reasoning_effort="none") == switched(False) != switched(True)
    assert prompt(under(name), [HI], reasoning_effort="low") == switched(True)
    assert switched(True, reasoning_effort="none") == switched(True)
