"""A model that reasons and calls tools in tags, as Qwen3.5 does, by a script.

The last character of the user's last message picks the script. After a tool's result it is "2".
"""

from scripted_model import write_scripted_model

TEMPLATE = r"""
{%- if tools %}{{ '<|turn|>tools\n' }}{{ tools | tojson }}{% endif %}
{%- for message in messages %}
    {%- if message.role == 'system' and not loop.first %}{{ raise_exception('not first') }}{% endif %}
    {{- '<|turn|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n<tool_call>\n<function=' + call.function.name + '>\n' }}
        {%- for key, value in call.function.arguments | items %}
            {{- '<parameter=' + key + '>\n' + (value if value is string else value | tojson) }}
            {{- '\n</parameter>\n' }}
        {%- endfor %}
        {{- '</function>\n</tool_call>' }}
    {%- endfor %}
    {{- '</s>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|turn|>assistant\n' }}
    {%- if cue is defined %}{{ cue }}
    {%- elif messages[-1].role == 'tool' %}2
    {%- elif messages[-1].content[-1:] in '123456' %}{{ messages[-1].content[-1:] }}{% endif %}
{%- endif %}""".lstrip()


def call(name, **arguments):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


PLAN, REMARK = "The user wants the weather.", "Let me look."
REVIEW, ANSWER = "That settles it.", "Sunny in Zürich 😀."
ARGUMENTS = {"city": "Zürich 😀", "zip": "007", "days": 3}
PATCH = '*** Begin "Patch"\n+a < b\n*** End'
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "zip": {"type": "string"}, "days": {"type": "integer"}},
    "required": list(ARGUMENTS),
    "additionalProperties": False,
}
SCRIPTS = {
    "1": [f"<think>\n{PLAN}\n</think>\n\n{REMARK}\n\n" + call("weather", **ARGUMENTS)],
    "2": [f"<think>\n{REVIEW}\n</think>\n\n{ANSWER}"],
    "3": [call("patch", input=PATCH) + "\n" + call("files__list")],
    "4": ['{"label": "negative", "confidence": 1}'],
    "5": [call("weather", days="some")],
}


def write_model(folder, scripts=SCRIPTS, context=16384):
    return write_scripted_model(folder, TEMPLATE, scripts, context=context)
