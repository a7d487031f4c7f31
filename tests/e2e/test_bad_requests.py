"""A bad request gets an error in OpenAI's shape that names the fault, and harms no later request."""

import json
import re

import openai
import pytest

from tiny_models import CONTEXT, RECIPES

VOCABULARY = RECIPES["grouped"].config["vocab_size"]
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(autouse=True)
def still_serving(server):
    before = server.complete("Hello", max_tokens=2)
    yield
    assert server.request("GET", "/health")[0] == 200
    assert server.complete("Hello", max_tokens=2) == before
    server.wait_until_idle()


def refusal(server, path, body, status=400, method="POST"):
    actual, text = server.request(method, path, body)
    assert actual == status, text
    error = json.loads(text)["error"]
    assert {"message", "type", "param", "code"} <= set(error)
    return error["message"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", "1e999"),
        ("temperature", "NaN"),
        ("temperature", "-1"),
        ("temperature", '"warm"'),
        ("top_p", "-0.1"),
        ("top_p", "1.5"),
        ("top_k", "-2"),
        ("top_k", "1.5"),
        ("seed", str(2**64)),
        ("n", "0"),
        ("n", "1000000000"),
        ("max_tokens", "-1"),
        ("max_tokens", str(CONTEXT)),
        ("max_tokens", str(2**31 - 1)),
        ("stop", "7"),
        ("stop", '["a", 7]'),
        ("stream", '"yes"'),
        ("presence_penalty", "2.5"),
        ("frequency_penalty", "-2.5"),
        ("repetition_penalty", "0"),
        ("logit_bias", '{"7": 101}'),
        (
            "response_format",
            '{"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "("}}}',
        ),
    ],
)
def test_bad_or_unsupported_fields_are_refused_by_name(server, field, value):
    for path, required in [(COMPLETIONS, '"prompt": "Hello"'), (CHAT, f'"messages": {json.dumps(HELLO)}')]:
        message = refusal(server, path, f'{{{required}, "{field}": {value}}}'.encode())
        assert re.search(rf"\b{field}\b", message), message


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (COMPLETIONS, {}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [[7], []]}, "prompt"),
        (COMPLETIONS, {"prompt": [7, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": {"text": "a"}}, "prompt"),
        (COMPLETIONS, {"prompt": "a", "logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, "echo"),
        (COMPLETIONS, {"prompt": "a", "n": 3, "best_of": 2}, "best_of"),
        (COMPLETIONS, {"prompt": "a", "num_beams": 2, "stream": True}, "stream"),
        (COMPLETIONS, {"prompt": "a", "num_beams": 2, "top_p": 0.5}, "top_p"),
        (CHAT, {"messages": HELLO, "continue_final_message": True, "add_generation_prompt": True}, "both"),
        (COMPLETIONS, {"prompt": "a", "num_beams": 2, "best_of": 3}, "best_of"),
        (COMPLETIONS, {"prompt": "a" * 500, "n": 2048, "prompt_logprobs": 20}, "lower n"),
        (CHAT, {}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["Hello"]}, "messages[0]: a message is an object"),
        (CHAT, {"messages": [{"content": "Hello"}]}, "role"),
        (CHAT, {"messages": [{"role": "user", "content": 7}]}, "content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text"),
        (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"messages": HELLO, "tools": [{"type": "function"}]}, "tools"),
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": "a"}, "tokens"),
    ],
    ids=str,
)
def test_bad_inputs(server, path, body, named):
    assert named in refusal(server, path, body)


@pytest.mark.parametrize("token", [-1, VOCABULARY, 2**32 + 7, 1.5])
def test_token_ids_outside_the_vocabulary(server, token):
    rule = f"from 0 to {VOCABULARY - 1}"
    for prompt in ([7, token], [[7], [token]]):
        assert rule in refusal(server, COMPLETIONS, {"prompt": prompt})
    assert rule in refusal(server, "/detokenize", {"tokens": [token]})


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"", "the text is empty"),
        (b"[]", "must be a JSON object"),
        (b'{"messages": ', "ends early"),
        (b'{"messages": [{"role": "user", "content": "a"}]} trailing', "more text follows"),
        (b'{"messages": [{"role": "user", "content": "\xff"}]}', "not UTF-8"),
        (b'{"tools": ' + b"[" * 3000 + b"]" * 3000 + b"}", "--max-json-depth"),
    ],
    ids=["empty", "array", "cut", "trailing", "not UTF-8", "nested"],
)
def test_bodies_that_are_no_json_object(server, body, named):
    assert named in refusal(server, CHAT, body)


def test_prompts_around_the_context_limit(server):
    (choice,) = server.complete([7] * (CONTEXT - 1), max_tokens=None)
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (1, "length")
    assert server.complete([7] * (CONTEXT - 1), max_tokens=1) == [choice]
    for length in (CONTEXT, CONTEXT + 1):
        assert str(CONTEXT) in refusal(server, COMPLETIONS, {"prompt": [7] * length})


def test_a_stream_that_cannot_start_is_an_ordinary_error(server):
    with pytest.raises(openai.BadRequestError, match=str(CONTEXT)):
        server.client.completions.create(model="tiny", prompt="x" * 1_000_000, stream=True)


def test_unknown_routes_and_methods(server):
    assert "/v1/nothing" in refusal(server, "/v1/nothing", None, 404, "GET")
    assert "POST" in refusal(server, COMPLETIONS, None, 405, "GET")
