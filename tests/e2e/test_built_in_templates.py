"""The chat templates for DeepSeek-V3.2 and V4, which ship none, against DeepSeek's encoders."""

import json

import pytest

import chat_cases
import deepseek_chats
import large_families
from deepseek_chats import MODEL_TYPES, assistant, call, result, said, user
from serving import Server
from test_chat_templates import HELLO, render, run, write

GOLDEN = json.loads(deepseek_chats.GOLDEN.read_text())


@pytest.fixture(params=MODEL_TYPES)
def model_type(request):
    return request.param


@pytest.fixture
def folder(tmp_path, model_type):
    return write(tmp_path, {"config.json": {"model_type": model_type}})


def test_it_gives_the_encoder_s_prompt(folder, model_type):
    cases = deepseek_chats.cases(model_type)
    assert cases.keys() == GOLDEN[model_type].keys(), "run tests/reference/make_deepseek_template_golden.py"
    for name, variables in cases.items():
        prompt = render(folder, **variables)
        assert chat_cases.digest(prompt) == GOLDEN[model_type][name], f"{name}: {prompt}"


def test_any_other_template_wins(folder):
    assert render(folder, "{{ 'given' }}") == "given"
    assert render(write(folder, {"tokenizer_config.json": {"chat_template": "own"}})) == "own"
    assert render(folder, "deepseek_v32") == "<｜begin▁of▁sentence｜><｜User｜>Hi"


def test_other_model_types_get_none(tmp_path):
    write(tmp_path, {"config.json": {"model_type": "deepseek_v3"}})
    assert "has no chat template" in run(tmp_path, HELLO)[1]


def test_it_takes_a_long_agent_s_chat(folder):
    messages = [user("Go")]
    for step in range(3000):
        messages += [
            assistant("", "hm", call("a", {"n": step}), call("b", {})),
            result("b", "B"),
            result("a", "A"),
        ]
    many = [str(number) for number in range(3000)]
    messages += [assistant("", "hm", *(call(each, {}) for each in many))]
    messages += [result(each, f"<{each}>") for each in reversed(many)]
    prompt = render(folder, messages=messages)
    assert prompt.count("<｜DSML｜invoke") == 9000
    assert prompt.index("<0>") < prompt.index("<1>") < prompt.index("<2999>")


def test_a_server_gives_the_same_prompts(tiny_model, model_type):
    """It rewrites no chat, since the template drops nothing."""
    with Server(tiny_model(), "--chat-template", model_type) as server:

        def prompt_of(body):
            tokens = server.post("/tokenize", body)["tokens"]
            return server.post("/detokenize", {"tokens": tokens})["prompt"]

        for name, variables in deepseek_chats.cases(model_type).items():
            body = {key: variables.pop(key, None) for key in ("messages", "tools", "add_generation_prompt")}
            prompt = prompt_of(body | {"chat_template_kwargs": variables})
            assert chat_cases.digest(prompt) == GOLDEN[model_type][name], f"{name}: {prompt}"

        begun = {"messages": [user("Hi"), assistant("Hel", "hm")], "continue_final_message": True}
        prompt = prompt_of(begun | {"chat_template_kwargs": {"thinking": True}})
        assert prompt.endswith("<｜User｜>Hi<｜Assistant｜><think>hm</think>Hel")

        developer = prompt_of({"messages": [said("developer", "Be brief."), user("Hi")]})
        assert developer.index("<｜User｜>") < developer.index("Be brief.")

        status, reply = server.request("POST", "/tokenize", {"messages": [said("critic", "No")]})
        assert status == 400 and "has no role 'critic'" in str(reply)


@pytest.mark.parametrize("name", ["deepseek-v3.2", "deepseek-v4"])
def test_a_model_without_a_template_gets_that_of_its_type(tmp_path, name):
    folder = large_families.write_model(tmp_path, name)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings.pop("chat_template", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with Server(folder) as server:
        reply = server.post("/v1/chat/completions", HELLO | {"max_tokens": 1, "return_prompt_text": True})
    assert "<｜User｜>Hi<｜Assistant｜>" in reply["prompt_text"]
