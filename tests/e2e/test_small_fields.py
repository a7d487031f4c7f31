"""bad_words, suffix, grammars, allowed_tools and the other small things that clients send or call."""

import openai
import pytest

from scripted_agent import ANSWER, SCHEMA
from scripted_model import write_scripted_model
from serving import Server
from task_helpers import refusal

CHAT = "/v1/chat/completions"


def chat(server, cue, **fields):
    return server.post(
        CHAT, {"messages": [{"role": "user", "content": cue}], "temperature": 0, "max_tokens": 150} | fields
    )


def test_one_model_can_be_fetched(agent_server):
    assert agent_server.client.models.retrieve("agent") == agent_server.client.models.list().data[0]
    with pytest.raises(openai.NotFoundError, match="`other/one` does not exist"):
        agent_server.client.models.retrieve("other/one")


def test_reasoning_is_counted_and_may_be_left_out(agent_server):
    shown, hidden = chat(agent_server, "2", logprobs=True), chat(agent_server, "2", include_reasoning=False)
    tokens = [entry["token"] for entry in shown["choices"][0]["logprobs"]["content"]]
    counted = hidden["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert "</think>" in "".join(tokens[:counted]) and "</think>" not in "".join(tokens[: counted - 1])
    assert "reasoning" in shown["choices"][0]["message"]
    assert hidden["choices"][0]["message"] == {"role": "assistant", "content": ANSWER, "refusal": None}


def test_allowed_tools_narrow_the_calls_but_not_the_prompt(agent_server):
    tools = [
        {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
        {"type": "function", "function": {"name": "patch"}},
    ]

    def reply(mode, *allowed):
        choice = {
            "type": "allowed_tools",
            "allowed_tools": {"mode": mode, "tools": [tools[i] for i in allowed]},
        }
        found = chat(agent_server, "3", tools=tools, tool_choice=choice, parallel_tool_calls=False)
        calls = found["choices"][0]["message"].get("tool_calls", [])
        return [call["function"]["name"] for call in calls], found["usage"]["prompt_tokens"]

    names, length = reply("auto", 0, 1)
    assert names == ["patch"]
    assert reply("auto", 0) == reply("required", 0) == (["weather"], length)
    assert reply("auto") == ([], length)


def test_a_tool_that_is_not_strict_is_never_refused_for_its_schema(agent_server):
    odd = {
        "type": "function",
        "function": {"name": "odd", "parameters": {"contains": 1, "properties": {"a": {"$ref": "#/no"}}}},
    }
    strict = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}
    assert chat(agent_server, "1", tools=[odd, strict])["choices"][0]["finish_reason"] == "tool_calls"


def test_verbosity_reaches_the_template(tiny_model):
    with Server(tiny_model(), "--chat-template", "{{ messages[0].content }} {{ verbosity }}") as server:
        assert (
            chat(server, "Hi", verbosity="low", return_prompt_text=True, max_tokens=1)["prompt_text"]
            == "Hi low"
        )


@pytest.mark.parametrize("grammar", ['root ::= "(" root ")" | [xy]{2}', 'start: "(" start ")" | /[xy]{2}/'])
def test_a_grammar_is_enforced(server, grammar):
    for fields in {"structured_outputs": {"grammar": grammar}}, {"guided_grammar": grammar}:
        text = server.complete(
            "Hi", temperature=1, seed=1, max_tokens=99, logit_bias={ord("("): 1}, **fields
        )[0]["text"]
        assert text.strip("()") in ("xx", "xy", "yx", "yy") and text.count("(") == text.count(")")


def test_bad_words_are_barred_at_their_last_token(server):
    bias = {ord("x"): 100, ord("y"): 80, ord("z"): 60}

    def text(*words, **fields):
        return server.complete("Hi", max_tokens=6, logit_bias=bias, bad_words=words, **fields)[0]["text"]

    assert text() == "xxxxxx"
    assert text("x") == text(" x") == "yyyyyy"
    assert text("xxx") == "xxyxxy"
    assert text("xx", "xy") == "xzxzxz"
    assert text("xx", guided_regex="x{3}[xy]+") == "xxxyxy"  # a grammar that leaves no other token wins
    for fields in {"bad_words": [""]}, {"bad_words": "x"}, {"bad_words": ["x"], "num_beams": 2}:
        assert "bad_words" in refusal(server, "/v1/completions", {"prompt": "Hi"} | fields)


def test_a_suffix_asks_for_the_middle(server, tmp_path):
    marks = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
    scripts = {"?": ["<|fim_middle|>", "a + b", "<|file_sep|>", "another file"]}
    with Server(write_scripted_model(tmp_path, "", scripts, marks)) as coder:
        (choice,) = coder.complete("return ", suffix="\n}", ignore_eos=False, add_special_tokens=False)
        shown = coder.post("/detokenize", {"tokens": choice["prompt_token_ids"]})["prompt"]
    assert (shown, choice["text"]) == ("<|fim_prefix|>return <|fim_suffix|>\n}<|fim_middle|>", "a + b")
    assert "infill tokens" in refusal(server, "/v1/completions", {"prompt": "a", "suffix": "b"})
