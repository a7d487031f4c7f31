"""Replies in each known format of calls, and small chat templates in shapes that the server must derive."""

JSON = '{"city": "007", "days": [1, null]}'
CALL = ["call", "get_weather", {"city": "007", "days": [1, None]}]
BARE = ["call", "f", {}]
THOUGHT = ["reasoning", "Hm."]
TEXT = ["text", "So."]


def dsml(section):
    return (
        f'So.\n\n<｜DSML｜{section}>\n<｜DSML｜invoke name="get_weather">\n'
        '<｜DSML｜parameter name="city" string="true">007</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">[1, null]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        f'<｜DSML｜invoke name="f">\n</｜DSML｜invoke>\n</｜DSML｜{section}>'
    )


# --tool-call-parser, --reasoning-parser, the items, and the reply.
EXAMPLES = [
    ("qwen3_xml", "qwen3", [THOUGHT, TEXT, CALL, BARE],
     "<think>\nHm.\n</think>\n\nSo.\n\n<tool_call>\n<function=get_weather>\n<parameter=city>\n007\n</parameter>\n"
     "<parameter=days>\n[1, None]\n</parameter>\n</function>\n</tool_call>\n"
     "<tool_call>\n<function=f>\n</function>\n</tool_call>"),
    ("qwen3_coder", "qwen3", [THOUGHT, CALL],
     "<think>Hm.\n<tool_call><function=get_weather><parameter=city>007</parameter>"
     "<parameter=days>[1,null]</parameter></function></tool_call>"),
    ("qwen3_coder", None, [TEXT, BARE], "So.\n<function=f>\n</function>\n</tool_call>"),
    ("seed_oss", "seed_oss", [THOUGHT, BARE],
     "<seed:think>Hm.</seed:think><seed:tool_call>\n<function=f>\n</function>\n</seed:tool_call>"),
    ("glm45", "glm45", [THOUGHT, CALL, BARE],
     "\n<think>Hm.</think>\n<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>007</arg_value>\n"
     "<arg_key>days</arg_key>\n<arg_value>[1, null]</arg_value>\n</tool_call>\n<tool_call>f\n</tool_call>"),
    ("glm47", None, [TEXT, CALL, BARE],
     "So.<tool_call>get_weather<arg_key>city</arg_key><arg_value>007</arg_value><arg_key>days</arg_key>"
     "<arg_value>[1, null]</arg_value></tool_call><tool_call>f</tool_call>"),
    ("minimax", None, [CALL, BARE],
     f'<tool_calls>\n{{"name": "get_weather", "arguments": {JSON}}}\n{{"name": "f"}}\n</tool_calls>'),
    ("minimax_m2", "minimax_m2", [THOUGHT, CALL, BARE],
     '<think>Hm.</think><minimax:tool_call>\n<invoke name="get_weather">\n'
     '<parameter name="city">007</parameter>\n<parameter name="days">[1, null]</parameter>\n</invoke>\n'
     '<invoke name="f"></invoke>\n</minimax:tool_call>'),
    ("kimi_k2", "kimi_k2", [TEXT, CALL, BARE],
     "So.<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>"
     f"{JSON}<|tool_call_end|> <|tool_call_begin|> functions.f:12 <|tool_call_argument_begin|> {{}} "
     "<|tool_call_end|><|tool_calls_section_end|>"),
    ("deepseek_v3", "deepseek_r1", [CALL],
     f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n```json\n{JSON}\n```"
     "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"),
    ("deepseek_v31", "deepseek_v3", [CALL, BARE],
     f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>"
     "<｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"),
    ("deepseek_v32", None, [TEXT, CALL, BARE], dsml("function_calls")),
    ("deepseek_v4", "deepseek_v4", [TEXT, CALL, BARE], dsml("tool_calls")),
    ("openai", "openai_gptoss", [THOUGHT, TEXT, CALL],
     "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>So.<|end|>"
     f"<|start|>assistant<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{JSON}"),
    ("openai", "openai_gptoss", [BARE], " to=functions.f<|channel|>commentary json<|message|>{}<|call|>"),
    ("openai", "openai_gptoss", [BARE], "<|channel|>analysis to=functions.f code<|message|>{}"),
    ("openai", "openai_gptoss", [["reasoning", "Hm.Ah."], TEXT],
     "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>analysis<|message|>Ah.<|end|>"
     "<|start|>assistant<|channel|>final<|message|>So."),
    ("gemma4", "gemma4", [THOUGHT, CALL, BARE, TEXT],
     '<|channel>thought\nHm.\n<channel|><|tool_call>call:get_weather{city:<|"|>007<|"|>,days:[1,null]}'
     "<tool_call|><|tool_call>call:f{}<tool_call|>So."),
    ("llama4_pythonic", None, [CALL, BARE],
     "<|python_start|>[get_weather(city = '\\x30\\u00307', days=(1, None,),), f()]<|python_end|>"),
    ("pythonic", None, [CALL], '[get_weather(city="007", days=[1, None])]'),
    ("lfm2", None, [CALL, TEXT],
     '<|tool_call_start|>[get_weather(city="007", days=[1,None])]<|tool_call_end|>So.'),
    ("granite", "granite", [THOUGHT, CALL, BARE],
     "Here is my thought process:\nHm.\nHere is my response:\n"
     f'<|tool_call|>[{{"name": "get_weather", "arguments": {JSON}}}, {{"arguments": {{}}, "name": "f"}}]'),
    ("granite", None, [BARE], '<tool_call>[{"name": "f", "arguments": {}}]'),
    ("granite4", None, [BARE], '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'),
    ("mistral", "mistral", [THOUGHT, BARE], '[THINK]Hm.[/THINK][TOOL_CALLS][{"name": "f", "arguments": {}}]'),
]  # fmt: skip

_VALUE = "{{ value if value is string else value | tojson }}"
_EACH = "{% for key, value in call.function.arguments.items() %}"
_COMMA = "{{ '' if loop.last else ', ' }}"

# What stands around the reasoning, the text and all calls, and one call. No row has these marks.
SHAPES = {
    "object": (
        ("<plan>", "</plan>"), ("<say>", "</say>"), ("<do>[", "]</do>"),
        '{"n": "{{ loop.index }}", "tool": "{{ call.function.name }}", '
        '"input": {{ call.function.arguments | tojson }}}' + _COMMA,
    ),
    "json": (
        ("[PLAN]", "[/PLAN]"), ("", ""), ("", ""),
        "[DO]{{ call.id }}[OF]{{ call.function.name }}[WITH]{{ call.function.arguments | tojson }}",
    ),
    "json as text": (
        ("<think>", "</think>"), ("", ""), ("<all>", "</all>"),
        "{{ '<do>' + call.function.name + '<with>' + call.function.arguments + '</do>' }}",
    ),
    "named by id": (
        ("<think>", "</think>"), ("", ""), ("<all>", "</all>"),
        "<do>{{ call.id }}<with>{{ call.function.arguments | tojson }}</do>",
    ),
    "tags": (
        ("<plan>\n", "\n</plan>\n\n"), ("", ""), ("\n<all>\n", "</all>"),
        "<do {{ call.function.name }}>{{ '\\n' }}" + _EACH + "<set {{ key }}>{{ '\\n' }}" + _VALUE
        + "{{ '\\n' }}</set>{{ '\\n' }}{% endfor %}</do>{{ '\\n' }}",
    ),
    "typed tags": (
        ("<plan>", "</plan>"), ("", ""), ("", ""),
        "<do>{{ call.function.name }}" + _EACH + "<key>{{ key }}<is type=\""
        "{{ 'string' if value is string else 'number' if value is number else 'object' }}\">" + _VALUE
        + "</key>{% endfor %}</do>",
    ),
    "literals": (
        ("<plan>", "</plan>"), ("", ""), ("<do>", "</do>"),
        "{{ call.function.name }}(" + _EACH + "{{ key }}={{ ([value] | string)[1:-1] }}"
        + _COMMA + "{% endfor %})" + _COMMA,
    ),
}  # fmt: skip


def template(shape):
    reasoning, text, calls, call = SHAPES[shape]

    def printed(mark):
        return "{{ " + repr(mark) + " }}"

    return (
        "{{ tools | tojson }}{% for message in messages %}<|turn|>{{ message.role }}{{ '\\n' }}"
        "{% if message.reasoning_content %}" + printed(reasoning[0]) + "{{ message.reasoning_content }}"
        + printed(reasoning[1]) + "{% endif %}"
        "{% if message.role != 'assistant' %}{{ message.content }}{% elif message.content %}"
        + printed(text[0]) + "{{ message.content }}" + printed(text[1]) + "{% endif %}"
        "{% if message.tool_calls %}" + printed(calls[0]) + "{% for call in message.tool_calls %}" + call
        + "{% endfor %}" + printed(calls[1]) + "{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant{{ '\\n' }}{% endif %}"
    )  # fmt: skip
