"""Conversations for the built-in templates of DeepSeek-V3.2 and V4, as a template's variables.

make_deepseek_template_golden.py has DeepSeek's encoders format them.
"""

import itertools
from pathlib import Path

GOLDEN = Path(__file__).parent / "golden" / "deepseek-templates.json"
MODEL_TYPES = ["deepseek_v32", "deepseek_v4"]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def user(content):
    return said("user", content)


def assistant(content, reasoning=None, *calls):
    more = {"reasoning_content": reasoning} if reasoning else {}
    return said("assistant", content, **more, **({"tool_calls": list(calls)} if calls else {}))


def call(identifier, arguments, name="weather"):
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(identifier, content):
    return said("tool", content, tool_call_id=identifier)


CITY = {"type": "object", "properties": {"city": {"description": 'A "name" <里>', "type": "string"}}}
WEATHER = {"name": "weather", "description": "Today's\nweather ☀", "parameters": CITY}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, {"name": "now"})]
EVERY_TYPE = {
    "text": 'two\nlines, "quoted" <&> 世界',
    "digits": "12",
    "empty": "",
    "whole": -3,
    "real": 2.0,
    "yes": True,
    "nothing": None,
    "items": [1, "é", {"b": [], "a": {}}],
}
SYSTEM = said("system", "Be brief.")
ASKED = [
    user("Rain in Oslo?"),
    assistant("", "I should look.", call("a", {"city": "Oslo"})),
    result("a", "Rain"),
]
TWO_CALLS = [user("Both?"), assistant("Looking.", "Two.", call("a", {"city": "A"}), call("b", {"city": "B"}))]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}

CHATS = {
    "question": [user("Hi")],
    "system": [SYSTEM, user("Hi")],
    "spaces": [said("system", " a\n"), user("\n b {{ c }} \n"), assistant(" d ", " e\n"), user("\t😀")],
    "empty-texts": [said("system", ""), user(""), assistant(""), user("Well?")],
    "two-systems": [SYSTEM, said("system", "Use French."), user("Hi")],
    "late-system": [SYSTEM, user("Hi"), assistant("Hello"), user("More"), said("system", "Use French.")],
    "two-questions": [user("One"), user("Two")],
    "past-reasoning": [user("1"), assistant("2", "r"), user("3"), assistant("4", "s"), user("5")],
    "two-answers": [user("1"), assistant("2", "r"), assistant("3", "s"), user("4")],
    "assistant-first": [SYSTEM, assistant("Welcome"), user("Hi")],
    "developer": [SYSTEM, said("developer", "Find it.")],
    "developer-last": [user("Hi"), assistant("Hello", "r"), said("developer", "Find it.")],
    "result": ASKED,
    "two-rounds": [*ASKED, assistant(None, "Again.", call("b", {"city": "Rome"})), result("b", "")],
    "call-without-reasoning": [user("Go"), assistant(None, None, call("a", {"city": "A"})), result("a", "x")],
    "question-after-answer": [SYSTEM, *ASKED, assistant("Yes.", "It rains."), user("Thanks")],
    "question-after-result": [*ASKED, user("Never mind")],
    "empty-after-result": [*ASKED, user("")],
    "two-calls": [*TWO_CALLS, result("a", "first"), result("b", "second")],
    "results-out-of-order": [*TWO_CALLS, result("b", "second"), result("a", "first")],
    "every-type": [user("Go"), assistant("", "r", call("a", EVERY_TYPE)), result("a", '{"ok": true}')],
    "no-arguments": [user("Time?"), assistant("", "r", call("a", {}, "now")), result("a", "noon")],
}
# V3.2's encoder fails on these or drops a message.
V4_CHATS = {
    "only-system": [SYSTEM],
    "assistant-last": [user("Hi"), assistant("Hello", "r")],
    "developer-first": [said("developer", "Be brief."), user("Hi")],
    "empty-question-between": [user(""), user("One"), user(""), user("Two")],
    "reminder": [said("latest_reminder", "Friday"), user("Hi"), said("latest_reminder", "Oslo")],
    "broken-arguments": [user("Go"), assistant("", "r", call("a", '{"city": ')), result("a", "error")],
}


def cases(model_type):
    """Each chat with and without thinking and tools, and a few chats with the other variables."""
    is_v4 = model_type == "deepseek_v4"
    chats = CHATS | (V4_CHATS if is_v4 else {})
    found = {}
    for (name, messages), thinks, tools in itertools.product(chats.items(), (False, True), (None, TOOLS)):
        label = name + ", thinking" * thinks + ", tools" * bool(tools)
        found[label] = {"messages": messages, "thinking": thinks, "tools": tools}
    others = {
        "by default": {},
        "enable_thinking": {"enable_thinking": True},
        "enable_thinking false": {"enable_thinking": False},
        "schema": {"response_format": SCHEMA},
        "schema and tools": {"response_format": SCHEMA, "tools": TOOLS},
        "any object": {"response_format": {"type": "json_object"}},
        "any text": {"response_format": {"type": "text"}},
    }
    for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max") if is_v4 else ():
        others[f"effort {effort}"] = {"reasoning_effort": effort}
    found |= {name: {"messages": [SYSTEM, user("In json, please")]} | more for name, more in others.items()}
    return {name: variables | {"add_generation_prompt": True} for name, variables in found.items()}
