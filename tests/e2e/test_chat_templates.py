"""Chat templates through tests/unit/render_template: real ones against transformers, and their lookup."""

import json
import os
import subprocess
import warnings
from datetime import date
from pathlib import Path

import pytest

import chat_cases
from serving import Server

BUILD = Path(os.environ.get("TRIREME_BUILD", Path(__file__).parents[2] / "build"))
GOLDEN = json.loads(chat_cases.GOLDEN.read_text())
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}


def run(folder, variables, *override):
    command = [BUILD / "tests/unit/render_template", folder, *override]
    result = subprocess.run(command, input=json.dumps(variables).encode(), capture_output=True, timeout=120)
    output, error = result.stdout.decode(), result.stderr.decode()
    assert (result.returncode, error.count("\n")) in [(0, 0), (1, 1)], error
    return output, error


def render(folder, *override, **variables):
    output, error = run(folder, HELLO | variables, *override)
    assert not error
    return output


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


@pytest.fixture(scope="module")
def real_templates():
    if not os.environ.get("TRIREME_TEST_DATA"):
        reason = "real chat templates are NOT tested: set TRIREME_TEST_DATA to a folder with chat-templates/"
        warnings.warn(reason, stacklevel=1)
        pytest.skip(reason)
    return Path(os.environ["TRIREME_TEST_DATA"], "chat-templates")


def test_every_real_template_has_golden_hashes(real_templates):
    sources = {path.name: chat_cases.digest(path.read_text()) for path in real_templates.glob("*.jinja")}
    expected = {name: hashes["source"] for name, hashes in GOLDEN.items()}
    assert sources == expected, "run tests/reference/make_template_golden.py"


@pytest.mark.parametrize("name", GOLDEN)
def test_real_template_renders_as_in_transformers(real_templates, tmp_path, name):
    write(tmp_path, {"tokenizer_config.json": chat_cases.SPECIAL_TOKENS})
    for conversation, variables in chat_cases.CONVERSATIONS.items():
        started = date.today()
        output, error = run(tmp_path, variables, real_templates / name)
        rendered = None if error else chat_cases.digest(output, [started, date.today()])
        assert rendered == GOLDEN[name][conversation], f"{conversation}: {error or output}"


@pytest.mark.parametrize("name", GOLDEN)
def test_real_template_takes_ten_thousand_messages(real_templates, tmp_path, name):
    messages = [
        {"role": ["user", "assistant"][number % 2], "content": f"[{number}] " + "word " * 40}
        for number in range(10_001)
    ]
    if name.startswith("idefics"):
        messages = [
            message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages
        ]
    write(tmp_path, {"tokenizer_config.json": chat_cases.SPECIAL_TOKENS})
    assert render(tmp_path, real_templates / name, messages=messages).count("] word") == len(messages)


def test_tokenize_gives_the_template_tools_and_extra_variables(real_templates, tiny_model):
    with Server(tiny_model(), "--chat-template", real_templates / "qwen3.jinja") as server:
        for conversation in ("tools", "tool-call", "options"):
            extras = dict(chat_cases.CONVERSATIONS[conversation])
            body = {key: extras.pop(key, None) for key in ("messages", "tools", "add_generation_prompt")}
            tokens = server.post("/tokenize", body | {"chat_template_kwargs": extras})["tokens"]
            text = server.post("/detokenize", {"tokens": tokens})["prompt"]
            assert chat_cases.digest(text) == GOLDEN["qwen3.jinja"][conversation], text


def test_lookup_order(tmp_path):
    assert "has no chat template" in run(tmp_path, HELLO)[1]
    assert render(write(tmp_path, {"chat_template.json": {"chat_template": "processor"}})) == "processor"
    assert render(write(tmp_path, {"tokenizer_config.json": {"chat_template": "config"}})) == "config"
    assert render(write(tmp_path, {"preprocessor_config.json": {}})) == "processor"
    assert render(write(tmp_path, {"chat_template.jinja": "file\n"})) == "file"
    assert render(write(tmp_path, {"mine.txt": "path"}), tmp_path / "mine.txt") == "path"
    assert render(tmp_path, "{{ 'text' }}") == "text"
    assert "'mine.jinja', which is not a file" in run(tmp_path, HELLO, "mine.jinja")[1]


NAMES = ["default", "tool_use", "rag"]


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": [{"name": name, "template": name} for name in NAMES]}},
        {"chat_template.jinja": "default"}
        | {f"additional_chat_templates/{name}.jinja": name for name in NAMES[1:]},
    ],
)
def test_named_templates(tmp_path, files):
    write(tmp_path, files)
    assert render(tmp_path, tools=None) == "default"
    assert render(tmp_path, tools=chat_cases.TOOLS) == "tool_use"
    assert render(tmp_path, "rag", tools=chat_cases.TOOLS) == "rag"


def test_a_model_with_only_a_tool_template(tmp_path):
    write(tmp_path, {"additional_chat_templates/tool_use.jinja": "tool_use"})
    assert render(tmp_path, tools=[]) == "tool_use"
    assert "only for tool use" in run(tmp_path, HELLO)[1]


def test_special_tokens_and_defaults(tmp_path):
    template = "{{ [bos_token, eos_token, pad_token, image_token, tools, documents, add_generation_prompt] }}"
    config = {
        "bos_token": {"content": "B"},
        "eos_token": "E",
        "pad_token": None,
        "extra_special_tokens": {"image_token": "I"},
    }
    write(tmp_path, {"tokenizer_config.json": config, "special_tokens_map.json": {"eos_token": "old"}})
    assert render(tmp_path, template) == "['B', 'old', Undefined, 'I', None, None, False]"
    write(tmp_path, {"tokenizer_config.json": config | {"added_tokens_decoder": {}}})
    assert render(tmp_path, template, bos_token="mine") == "['mine', 'E', Undefined, 'I', None, None, False]"


def test_errors_say_where(tmp_path):
    write(tmp_path, {"chat_template.jinja": "a\n{% if %}"})
    assert "chat_template.jinja: line 2: " in run(tmp_path, HELLO)[1]
    assert run(tmp_path, HELLO, "\n{{ raise_exception('No.') }}")[1] == "chat template: line 2: No.\n"
    assert "messages[0] must be an object" in run(tmp_path, {"messages": ["Hi"]}, "{{ 1 }}")[1]
