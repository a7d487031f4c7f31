"""The edges of reasoning, from a model that follows a script. Each reply is checked whole and streamed."""

import pytest

from scripted_model import write_scripted_model
from serving import Server
from task_helpers import refusal

CHAT = "/v1/chat/completions"
# `opening` is the generation prompt. The prompt's last character picks the script.
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.content }}{% endfor %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% if add_generation_prompt %}<|turn|>{{ opening }}"
    "{% if switch and enable_thinking is false %}<think>\n\n</think>\n\n2{% endif %}{% endif %}"
)
CALL = '<tool_call>\n{"name": "tides", "arguments": {}}\n</tool_call>'
SCRIPTS = {
    "1": ["<think>\nFirst STOP, then\n\nmore.\n", "</think>", "\n\nIt is low.\nSTOP Done."],
    "2": ["Plainly STOP here."],
    "3": ["<think>\nAsk for it.\n", CALL],
    "4": [" still on.\n</think>\n\nHigh STOP tide."],
    "5": ['<think>\nMaybe <tool_call>{"name": "tides"}</tool_call> or not.\n</think>\n\nNo need.'],
    "/": ["think>\n\nClosed now."],
    ">": ["\n\nRight away."],
}
THOUGHT, ANSWER = "First STOP, then\n\nmore.", "It is low.\nSTOP Done."
TOOLS = [{"type": "function", "function": {"name": "tides"}}]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = write_scripted_model(tmp_path_factory.mktemp("thinker"), TEMPLATE, SCRIPTS, ["</think>"])
    with Server(folder, "--tool-call-parser", "hermes") as server:
        yield server


def body_of(opening, question="Hi", prefill=None, switch=False, **fields):
    messages = [{"role": "user", "content": question}]
    if prefill is not None:
        messages.append({"role": "assistant", "content": prefill})
        fields["continue_final_message"] = True
    variables = {"opening": opening, "switch": switch}
    return {
        "messages": messages,
        "chat_template_kwargs": variables,
        "temperature": 0,
        "max_tokens": 99,
    } | fields


def parts_of(messages, finish):
    def joined(key):
        return "".join(message.get(key) or "" for message in messages)

    functions = [call["function"] for message in messages for call in message.get("tool_calls", [])]
    calls = "".join(function.get("name", "") + function["arguments"] for function in functions)
    return joined("reasoning"), joined("content"), calls, finish


def reply(server, opening, **fields):
    """The reasoning, the content, the calls and the finish reason."""
    body = body_of(opening, **fields)
    (choice,) = server.post(CHAT, body)["choices"]
    whole = parts_of([choice["message"]], choice["finish_reason"])
    chunks = [event["choices"][0] for event in server.events(CHAT, body | {"stream": True})[:-1]]
    assert parts_of([chunk["delta"] for chunk in chunks], chunks[-1]["finish_reason"]) == whole
    return whole


@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"stop": "STOP"}, "It is low.\n"),
        ({"stop": "STOP", "include_stop_str_in_output": True}, "It is low.\nSTOP"),
        ({"stop": "STOP", "min_tokens": 2}, "It is low.\n"),
        ({"stop": "\n"}, "It is low."),
        ({"stop": ["\n\n", "<", "think", "more"]}, ANSWER),
        ({"stop": "</think>"}, ""),
    ],
)
def test_stop_strings_apply_to_the_answer(thinker, fields, content):
    reasoning, *rest = reply(thinker, "1", **fields)
    assert (reasoning.rstrip("\n"), *rest) == (THOUGHT, content, "", "stop")


def test_stop_strings_apply_to_the_answers_of_beams(thinker):
    (choice,) = thinker.post(CHAT, body_of("1", stop="STOP", num_beams=2, max_tokens=30))["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == (THOUGHT, "It is low.\n")


def test_stop_strings_apply_from_the_start_without_reasoning(thinker):
    assert reply(thinker, "2", stop="STOP") == ("", "Plainly ", "", "stop")
    assert reply(thinker, ">", stop="\n") == ("", "", "", "stop")
    assert thinker.complete("1", stop="STOP")[0]["text"] == "<think>\nFirst "


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": [{"type": "function", "function": {"name": "tides", "strict": True}}]},
    ],
)
def test_a_call_may_end_the_reasoning(thinker, fields):
    assert reply(thinker, "3", **fields) == ("Ask for it.", "", "tides{}", "tool_calls")


def test_a_call_that_is_only_thought_of_stays_reasoning(thinker):
    draft = 'Maybe <tool_call>{"name": "tides"}</tool_call> or not.'
    assert reply(thinker, "5", tools=TOOLS) == (draft, "No need.", "", "stop")
    assert reply(thinker, "3", tools=TOOLS, tool_choice="none") == (f"Ask for it.\n{CALL}", "", "", "stop")
    tokens = thinker.post(CHAT, body_of("3"))["usage"]["completion_tokens"]
    assert reply(thinker, "3", tools=TOOLS, max_tokens=tokens - 1) == (
        f"Ask for it.\n{CALL}",
        "",
        "",
        "length",
    )


UNSPLIT = " still on.\n</think>\n\nHigh "


@pytest.mark.parametrize(
    ("opening", "fields", "reasoning", "content"),
    [
        ("<think>\nStep 4", {}, " still on.", "High "),
        ("<think></think>", {}, "", "It is low.\n"),
        ("<think>\n\n</think>\n\n2", {}, "", "Plainly "),
        ("Use <think> tags. 2", {}, "", "Plainly "),
        ("2", {"question": "What does this mean?\n<think>\n"}, "", "Plainly "),
        ("", {"prefill": "<think>\n" + "A long thought. " * 9 + "4"}, " still on.", "High "),
        ("", {"prefill": "<think>\nStep 4", "echo": True}, "Step 4 still on.", "High "),
        ("", {"prefill": "<think>\nSo.\n</"}, "", "Closed now."),
        ("", {"prefill": "<think>\nSo.\n</think>"}, "", "It is low.\n"),
        ("", {"prefill": "<think>\nSo.\n</think>", "echo": True}, "So.", "It is low.\n"),
        ("", {"prefill": "<think>\nSo.\n</think>\n\nAnd 4"}, "", UNSPLIT),
        ("", {"prefill": "And 4"}, "", UNSPLIT),
        ("", {"prefill": "And 1"}, "", "<think>\nFirst "),
    ],
)
def test_the_reply_starts_where_the_prompt_leaves_it(thinker, opening, fields, reasoning, content):
    assert reply(thinker, opening, stop="STOP", **fields) == (reasoning, content, "", "stop")


def test_a_grammar_starts_after_reasoning_that_is_under_way(thinker):
    choice = {"choice": ["High STOP tide.", "No."]}
    found = reply(thinker, "", prefill="<think>\nStep 4", structured_outputs=choice)
    assert found == (" still on.", "High STOP tide.", "", "stop")


@pytest.mark.parametrize("fields", [{}, {"structured_outputs": {"choice": [ANSWER, "No."]}}])
def test_the_thinking_budget_closes_the_reasoning(thinker, fields):
    def tokens(**more):
        body = body_of("1", logprobs=True, **fields, **more)
        return [entry["token"] for entry in thinker.post(CHAT, body)["choices"][0]["logprobs"]["content"]]

    free = tokens()
    opener, closer = 2, free.index("</think>")  # the opener takes two tokens
    for budget in (0, 2):
        assert tokens(thinking_token_budget=budget) == free[: opener + budget] + free[closer:]
    assert tokens(thinking_token_budget=closer - opener) == tokens(thinking_token_budget=-1) == free
    assert reply(thinker, "1", thinking_token_budget=2, **fields)[1] == ANSWER
    assert reply(thinker, "2", thinking_token_budget=0)[1] == "Plainly STOP here."


def test_a_budget_that_cannot_be_kept_is_refused(thinker, server):
    for fields in ({"num_beams": 2}, {"allowed_token_ids": [1]}, {"thinking_token_budget": -2}):
        assert "thinking_token_budget" in refusal(
            thinker, CHAT, body_of("1", thinking_token_budget=1) | fields
        )
    assert "--reasoning-parser" in refusal(server, CHAT, body_of("", thinking_token_budget=1))


def test_an_effort_of_none_ends_thinking_under_any_template(thinker):
    assert reply(thinker, "1", switch=True, reasoning_effort="none")[:2] == ("", "Plainly STOP here.")
    assert reply(thinker, "1", switch=True, reasoning_effort="high")[:2] == (THOUGHT, ANSWER)
    reasoning, content, *_ = reply(thinker, "1", reasoning_effort="none")
    assert THOUGHT.startswith(reasoning) and len(reasoning) < 5  # what shares a token with the opener
    assert content == ANSWER
    opened = thinker.post("/tokenize", body_of("<think>\n", reasoning_effort="none"))
    assert thinker.post("/detokenize", opened)["prompt"].endswith("<think>\n\n</think>\n\n")
