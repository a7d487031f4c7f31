"""ms-swift's own client, and its /infer/: a list of chats in, and their replies out in the same order."""

import json

import pytest

import swift_client
from tiny_models import CONTEXT


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
def test_its_own_client_reads_chat_logprobs(server, stream):
    client, request, config = swift_client.load()
    messages = [{"role": "user", "content": "Hello"}]
    fields = {"max_tokens": 6, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    (reply,) = client(port=server.port).infer([request(messages)], config(stream=stream, **fields))
    choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]

    (expected,) = server.post("/v1/chat/completions", {"messages": messages} | fields)["choices"]
    text = "".join((choice.delta if stream else choice.message).content or "" for choice in choices)
    tokens = [token for choice in choices if choice.logprobs for token in choice.logprobs["content"]]
    assert (text, tokens) == (expected["message"]["content"], expected["logprobs"]["content"])
    assert len(tokens) == 6 and choices[-1].finish_reason == "length"


def item(text):
    """As ms-swift's client writes an InferRequest."""
    messages = [{"role": "user", "content": text}]
    return {"messages": messages, "images": [], "audios": [], "videos": [], "tools": None, "objects": {}}


def infer(server, items, **config):
    unset = dict.fromkeys(["max_tokens", "temperature", "top_k", "top_p", "seed", "best_of", "top_logprobs"])
    usual = {"num_beams": 1, "stop": [], "stream": False, "logprobs": False, "n": 1, "length_penalty": 1.0}
    return server.post("/infer/", {"infer_requests": items, "request_config": unset | usual | config})


def test_replies_keep_their_order_and_a_bad_item_stops_no_other(server):
    items = [
        item("a" * 200),
        {"messages": []},
        item("b"),
        7,
        item("c" * CONTEXT),
        item("d") | {"images": ["x"]},
    ]
    replies = infer(server, items, max_tokens=6, return_details=True)
    assert [reply["object"] for reply in replies] == ["chat.completion", "error", "chat.completion"] + [
        "error"
    ] * 3
    assert "messages" in replies[1]["message"] and str(CONTEXT) in replies[4]["message"]
    assert "images" in replies[5]["message"]
    for index in (0, 2):
        body = items[index] | {"max_tokens": 6, "temperature": 0, "return_token_ids": True}
        alone = server.post("/v1/chat/completions", body)
        assert (replies[index]["choices"], replies[index]["prompt_token_ids"]) == (
            alone["choices"],
            alone["prompt_token_ids"],
        )


def test_max_tokens_is_lowered_and_stop_words_are_kept(reciter):
    (reply,) = infer(reciter, [item("a")], max_tokens=10 * CONTEXT, stop=["STOP"])
    assert reply["choices"][0]["message"]["content"] == "Hi!😀 theSTOP"


def test_lists_with_nothing_to_run(server):
    assert infer(server, []) == []
    (reply,) = infer(server, [item("a")], stream=True)
    assert "stream" in reply["message"]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({}, "infer_requests"),
        ({"infer_requests": [], "request_config": 7}, "request_config"),
        ({"infer_requests": [], "adapter_request": {"name": "a", "path": "b"}}, "adapter_request"),
        ({"infer_requests": [item("a")] * 3, "request_config": {"n": 1000}}, "choices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_lists(server, body, named):
    status, text = server.request("POST", "/infer/", body)
    assert status == 400 and named in json.loads(text)["message"]
