"""The conversations that real chat templates are tested on, and how a rendering is reduced to a hash."""

import hashlib
from pathlib import Path

GOLDEN = Path(__file__).parent / "golden" / "chat-templates.json"

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": 'Today\'s weather in a <city>, in °C & "words".',
            "parameters": {
                "type": "object",
                "properties": {
                    "city": {"type": "string", "description": "Such as Zürich"},
                    "unit": {"type": "string", "enum": ["celsius", "fahrenheit"], "default": "celsius"},
                    "days": {"type": "array", "items": {"type": "integer"}, "nullable": True},
                    "precision": {"type": "number", "default": 1.0},
                    "area": {
                        "type": "object",
                        "properties": {"radius": {"type": ["number", "null"]}},
                        "required": ["radius"],
                    },
                    "when": {"oneOf": [{"type": "string"}, {"type": "integer", "description": "Unix time"}]},
                },
                "required": ["city"],
            },
        },
    },
    {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {}}},
]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}


QUESTION = say("user", "  What's the weather in 東京? 🌦\n")
SYSTEM = say("system", "Be brief.\n")
WEATHER_CALL = call("get_weather", city="東京", days=[1, 2], precision=0.5, area={"radius": None}, exact=True)
RESULT = say("tool", '{"celsius": 21.0}', name="get_weather", tool_call_id="call00001")
TURNS = [QUESTION, say("assistant", "<think>\nRecall.\n</think>\n\nMild. "), say("user", "And tomorrow?")]
PARTS = [{"type": "text", "text": "What is this? "}, {"type": "image"}, {"type": "text", "text": "Say."}]


def prompt(*messages, **more):
    return {"messages": list(messages), "add_generation_prompt": True, **more}


CONVERSATIONS = {
    "plain": prompt(QUESTION),
    "system": prompt(SYSTEM, QUESTION),
    "multi-turn": prompt(SYSTEM, *TURNS),
    "finished": {"messages": [*TURNS, say("assistant", "<think>Guess.</think>Rain.")]},
    "out-of-turn": prompt(QUESTION, QUESTION),
    "parts": prompt(say("user", PARTS)),
    "reasoning": {"messages": [QUESTION, say("assistant", "Mild.", reasoning="It is spring.")]},
    "options": prompt(QUESTION, enable_thinking=False, reasoning_effort="low", bos_token="[BOS]"),
    "tools": prompt(SYSTEM, QUESTION, tools=TOOLS),
    "tool-call": prompt(QUESTION, say("assistant", "", tool_calls=[WEATHER_CALL]), RESULT, tools=TOOLS),
    "tool-call-null": prompt(
        QUESTION, say("assistant", None, tool_calls=[WEATHER_CALL]), RESULT, tools=TOOLS
    ),
    "tool-calls": prompt(
        QUESTION,
        say("assistant", "Checking.", tool_calls=[WEATHER_CALL, call("now")]),
        RESULT,
        say("tool", "noon", name="now"),
        say("assistant", "Mild."),
        say("user", "Thanks!"),
        tools=TOOLS,
    ),
}


def digest(text, days=()):
    """A hash of the text, less the dates of `days`, which some templates print."""
    for day in days:
        text = text.replace(day.strftime("%d %b %Y"), "DATE").replace(day.strftime("%Y-%m-%d"), "DATE")
    return hashlib.sha256(text.encode()).hexdigest()[:16]
