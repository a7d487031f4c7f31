"""Formats of calls and reasoning: found from templates that Jinja renders, parsed, and enforced by grammars.

tests/unit/run_reply.c also checks that each reply parses alike in pieces of every size.
"""

import collections
import json
import os
import re
from pathlib import Path

import jinja2
import jinja2.sandbox
import pytest

import call_formats
from call_formats import EXAMPLES, SHAPES
from realistic_schemas import SCHEMAS, validate
from test_grammar import ask, ended, public_data
from tiny_tokenizer import write_tokenizer

STRING, TEXT_OR_NULL = {"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}
WEATHER = {"name": "get_weather", "parameters": {"properties": {"city": STRING, "days": {"type": "array"}}}}
OFFERED = [WEATHER, {"name": "f"}]

REASONING, TEXT = "Is 1 < 2?\n\nIt {is}.", "Let me <b>look</b> [twice]."
AWKWARD = {
    "write_file": {
        "code": "if (a < b && c[\"d\"]) {\n\tsay('é 😀 \\n </b>');\n}",
        "count": -1.5,
        "flag": "true",
        "zip": "007",
    },
    "look-up": {"filter": {"in": [1, "two, 3", False], "not": {}}, "json": '{"a": 1}', "on": True},
}
TYPES = {str: "string", float: "number", bool: "boolean", dict: "object"}
TOOLS = [
    {
        "name": name,
        "description": "A tool",
        "parameters": {
            "type": "object",
            "properties": {
                key: {"type": TYPES[type(value)], "description": "A part"} for key, value in given.items()
            },
            "required": list(given),
        },
    }
    for name, given in AWKWARD.items()
]

# The end tokens that the models of real templates have in their generation_config.json.
ENDS = """
    </s> <|im_end|> <|eot_id|> <|eom_id|> <|end_of_text|> <|END_OF_TURN_TOKEN|> <seed:eos>
    <|message_sep|> [e~[ <|ifm|im_end|> <|end_of_msg|> <SPECIAL_12> <sep> <｜end▁of▁sentence｜>
    <turn|> <|tool_response> <|role_end|> <|return|> <|call|> <|calls|> <|eot|> </assistant>
    <｜hy_eos:opensource｜> <|content_model_end_sampling|> <end_of_sentence> <|assistant_end|>
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tokenizer in which some marks are special tokens, and the rest are spelled out."""
    folder = tmp_path_factory.mktemp("marks")
    write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    marks = [
        '<|"|>',
        "</parameter>",
        "</arg_value>",
        "</set>",
        "</key>",
        "｜DSML｜",
        "<|message|>",
        "<|channel|>",
    ]
    marks += ["</｜DSML｜parameter>", "<｜tool▁sep｜>", "[TOOL_CALLS]", "</plan>", "<|end|>"]
    known = {token["content"] for token in tokenizer["added_tokens"]}
    for mark in [mark for mark in marks if mark not in known]:
        last = tokenizer["added_tokens"][-1]
        tokenizer["added_tokens"].append(last | {"id": last["id"] + 1, "content": mark})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def parse(folder, *questions):
    return ask(folder, questions, "run_reply")


def decoded(items):
    return [[*item[:2], json.loads(item[2])] if item[0] == "call" else item for item in items]


def items_of(folder, calls, text, tools=OFFERED, reasoning=None):
    (answer,) = parse(folder, {"calls": calls, "reasoning": reasoning, "tools": tools, "texts": [text]})
    return answer["replies"][0]


@pytest.mark.parametrize(("calls", "reasoning", "items", "text"), EXAMPLES, ids=[row[0] for row in EXAMPLES])
def test_each_known_format_is_read(folder, calls, reasoning, items, text):
    assert decoded(items_of(folder, calls, text, reasoning=reasoning)) == items


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        ("glm47", "A <tool_call> is a tag, and <tool_call>f<arg_key> is no call."),
        ("qwen3_coder", "Write <tool_call>\n<function=NAME> and so on."),
        ("pythonic", "[print(a=1)] is not offered."),
        ("pythonic", "So [f()] is not at the start."),
        ("openai", "Set to=functions.f and go on."),
        ("gemma4", "<|tool_call>call: later"),
    ],
)
def test_what_only_looks_like_a_call_is_text(folder, calls, text):
    assert items_of(folder, calls, text) == [["text", text]]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (STRING, "42", "42"),
        (STRING, "null", "null"),
        (STRING, "", ""),
        (STRING, "\n  indented\n", "\n  indented\n"),
        (STRING, "a </parameter> b\n</parameter>\nc", "a </parameter> b\n</parameter>\nc"),
        (STRING, "nul \0 and \x1b", "nul \0 and \x1b"),
        ({"type": "integer"}, " 42 ", 42),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': (1, None)}", {"a": [1, None]}),
        (TEXT_OR_NULL, "None", None),
        (TEXT_OR_NULL, "12", "12"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": ["string", "integer"]}, "7.5", "7.5"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "1", "1"),
        ({}, "[1]", [1]),
        ({}, "[one]", "[one]"),
        ({}, "NaN", "NaN"),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(folder, schema, written, value):
    tool = {"name": "f", "parameters": {"properties": {"a": schema}, "$defs": {"code": STRING}}}
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert decoded(items_of(folder, "qwen3_coder", text, [tool])) == [["call", "f", {"a": value}]]


def test_a_reply_that_ends_within_a_value_leaves_its_arguments_open(folder):
    start = "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Rom"
    assert items_of(folder, "glm47", start) == [["call", "get_weather", '{"city": "Rom']]
    assert items_of(folder, "glm47", start + "e</arg_value>") == [["call", "get_weather", '{"city": "Rome"}']]


def past_calls(arguments=lambda given: given, named=False):
    return [
        {
            "id": f"functions.{name}:{index}" if named else f"call0000{index}",
            "type": "function",
            "function": {"name": name, "arguments": arguments(given)},
        }
        for index, (name, given) in enumerate(AWKWARD.items())
    ]


NAMES = sorted({row[0] for row in EXAMPLES} | {"llama3_json"})
CALLS = [["call", name, given] for name, given in AWKWARD.items()]


def test_past_calls_are_written_as_they_are_read(folder):
    questions = [{"calls": name, "tools": TOOLS} for name in NAMES]
    written = [
        answer["written"] for answer in parse(folder, *(each | {"write": past_calls()} for each in questions))
    ]
    answers = parse(
        folder, *(each | {"texts": [text]} for each, text in zip(questions, written, strict=True))
    )
    assert [decoded(answer["replies"][0]) for answer in answers] == [CALLS] * len(NAMES)


def compile_template(source):
    """As transformers does."""

    def refuse(message):
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    environment.globals |= {"raise_exception": refuse, "strftime_now": lambda _: "today"}
    return environment.from_string(re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", source))


def render(template, *turn):
    """The text after the question, or "" if the template raises an error."""
    try:
        text = template.render(
            messages=[{"role": "user", "content": "Question?"}, *turn],
            tools=[{"type": "function", "function": tool} for tool in TOOLS],
            add_generation_prompt=not turn,
            bos_token="<s>",
            eos_token="</s>",
            enable_thinking=True,
            thinking=True,
        )
    except (jinja2.TemplateError, TypeError):
        return "", ""
    return text.partition("Question?")[::2]


def fullest_turn(template):
    """The turn's text and its calls, with as much as the template will render in one reply."""
    prompt = render(template)[1]
    thought = dict.fromkeys(["reasoning", "reasoning_content", "thinking"], REASONING)
    for calls in past_calls(), past_calls(named=True), past_calls(json.dumps):
        for count, content in (2, TEXT), (2, ""), (1, TEXT), (1, ""):
            text = render(
                template, {"role": "assistant", "content": content, "tool_calls": calls[:count]} | thought
            )[1]
            shown = [call for call in CALLS[:count] if call[1] in text]
            first = len(os.path.commonprefix([prompt, text]))
            end = min((text.index(mark, first) for mark in ENDS if mark in text[first:]), default=len(text))
            if shown and shown[-1][1] in text[:end]:
                return text[:end], shown
    return None, None


def split_reply(prompt, turn):
    """A template may open the reasoning in its prompt in another way than in a past turn."""
    if turn.startswith(prompt):
        return prompt, turn[len(prompt) :]
    shared = os.path.commonprefix([prompt, turn])
    shared = shared[: shared.rfind("<")] if shared.rfind("<") > shared.rfind(">") else shared
    reply = turn[len(shared) :]
    opens = reply.lstrip().startswith(REASONING) and "</" not in prompt[len(shared) :]
    return (prompt if opens else shared), reply


def verdict(folder, source):
    """What becomes of a turn that the template renders; None if it does not show tools."""
    template = compile_template(source)
    before, prompt = render(template)
    if "write_file" not in before + prompt:
        return None
    turn, calls = fullest_turn(template)
    prompt, reply = split_reply(prompt, turn or prompt)
    question = {"template": source, "ends": ENDS, "tools": TOOLS, "prompt": prompt, "texts": [reply]}
    (answer,) = parse(folder, question)
    if not answer.get("calls"):
        return "refused"
    if not turn:
        return "renders no calls, and has a known marker"
    try:
        items = [
            item if item[0] == "call" else [item[0], item[1].strip()]
            for item in decoded(answer["replies"][0])
        ]
    except json.JSONDecodeError:
        items = answer["replies"][0]
    expected = [
        [kind, word] for kind, word in (("reasoning", REASONING), ("text", TEXT)) if word in reply
    ] + calls
    expected.sort(key=lambda item: reply.index(item[1]))
    return "same" if [item for item in items if item[1]] == expected else f"WRONG: {reply!r} gave {items}"


@pytest.mark.parametrize("shape", SHAPES)
def test_a_format_that_no_row_has_is_derived(folder, shape):
    assert verdict(folder, call_formats.template(shape)) == "same"


@pytest.mark.parametrize(
    ("name", "section"), [("deepseek_v32", "function_calls"), ("deepseek_v4", "tool_calls")]
)
def test_the_built_in_templates_need_no_flag(folder, name, section):
    reply = "Hm.</think>" + call_formats.dsml(section)
    question = {"template": name, "ends": ENDS, "prompt": "<｜Assistant｜><think>", "texts": [reply]}
    (answer,) = parse(folder, question | {"tools": OFFERED})
    expected = [call_formats.THOUGHT, call_formats.TEXT, call_formats.CALL, call_formats.BARE]
    assert decoded(answer["replies"][0]) == expected


def test_a_template_whose_calls_cannot_be_read_back_gets_no_format(folder):
    template = call_formats.template("tags")
    assert (
        verdict(folder, template.replace("value if value is string", "value | e if value is string"))
        == "refused"
    )
    assert (
        verdict(folder, template.replace("value | tojson", "value if value is number else '...'"))
        == "refused"
    )


def test_real_templates_give_their_turns_back(folder):
    """$TRIREME_TEST_TEMPLATES may name one more folder, such as models/templates in llama.cpp's source."""
    folders = [public_data("chat-templates"), *filter(None, [os.environ.get("TRIREME_TEST_TEMPLATES")])]
    names = collections.defaultdict(list)
    for path in sorted(path for each in folders for path in Path(each).glob("*.jinja")):
        names[verdict(folder, path.read_text())].append(path.stem)
    names.pop(None)
    for outcome, stems in names.items():
        print(f"{len(stems)} {outcome}: {' '.join(stems)}")
    assert not [outcome for outcome in names if outcome.startswith("WRONG")]
    assert len(names["same"]) >= 0.8 * sum(map(len, names.values()))


WORD = {"type": "string", "maxLength": 4}
STRICT = {
    "mixed": {
        "properties": {
            "word": WORD,
            "either": {
                "anyOf": [
                    {"type": "string", "pattern": "^([0-9]|null|x)$"},
                    {"type": "integer", "minimum": 10},
                ]
            },
            "maybe": {"enum": ["None", "none", None, True]},
            "lines": {"type": "string", "pattern": "^\n?a\n?$"},
            "nested": {
                "properties": {"a b": WORD, "c": {"type": "boolean"}},
                "required": ["a b"],
                "type": "object",
            },
        },
        "required": ["either", "lines"],
        "additionalProperties": False,
    },
    "open": {
        "additionalProperties": {"enum": ["1", 2]},
        "propertyNames": {"maxLength": 2},
        "maxProperties": 2,
    },
    "none": {"properties": {}, "additionalProperties": False},
    "place": SCHEMAS["place"],
}
FORMATS = [{"calls": name} for name in NAMES] + [{"template": call_formats.template(name)} for name in SHAPES]


@pytest.mark.parametrize("chosen", FORMATS, ids=[*NAMES, *SHAPES])
def test_what_a_grammar_allows_is_parsed_to_valid_calls(folder, chosen):
    tools = [{"name": name, "parameters": schema} for name, schema in STRICT.items()]
    question = chosen | {"tools": tools, "ends": ["</s>"]}
    (sampled,) = ask(folder, [question | {"required": True, "samples": 40, "steps": 900}])
    assert len(ended(sampled)) >= 10
    (answer,) = parse(folder, question | {"texts": ended(sampled), "quick": True})
    called = set()
    for text, items in zip(ended(sampled), answer["replies"], strict=True):
        calls = [item for item in items if item[0] != "reasoning"]
        assert calls and all(item[0] == "call" for item in calls), text
        for _, name, arguments in calls:
            validate(arguments, STRICT[name])
            called.add(name)
    assert called == set(STRICT)


@pytest.mark.parametrize("name", NAMES)
def test_a_grammar_allows_the_calls_that_the_model_was_taught(folder, name):
    question = {"calls": name, "tools": TOOLS}
    written = parse(folder, question | {"write": past_calls()})[0]["written"]
    wrong = written.replace("-1.5", "[]")
    for mode in {"required": True}, {}:
        assert ask(folder, [question | mode | {"texts": [written, wrong]}])[0]["accepted"] == [True, False]


def test_what_a_format_cannot_enforce_is_refused_by_name(folder):
    def refusal(calls, parameters, name="f"):
        return ask(folder, [{"calls": calls, "tools": [{"name": name, "parameters": parameters}]}])[0][
            "error"
        ]

    assert "the name 'a b'" in refusal("glm47", {}, "a b")
    assert "argument named 'a>b'" in refusal("qwen3_coder", {"properties": {"a>b": {}}})
    assert "minProperties" in refusal("qwen3_coder", {"minProperties": 2})
    assert "enum and const" in refusal("pythonic", {"const": {}})
    assert "uniqueItems" in refusal("gemma4", {"properties": {"a": {"uniqueItems": True}}})
    assert "the parameters of f: nothing" in refusal("hermes", {"not": {}})
