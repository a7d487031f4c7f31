"""The fields that vLLM and ms-swift add to OpenAI's routes, as a client sees them."""

import pytest

from tiny_models import ANSWER, CONTEXT
from tiny_tokenizer import BOS

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = "/v1/chat/completions"


def mean_logprob(choice):
    return sum(choice["logprobs"]["token_logprobs"]) / len(choice["token_ids"])


def test_best_of_keeps_the_likeliest(server):
    fields = {"temperature": 1, "seed": 2, "max_tokens": 6}
    candidates = server.complete(["a", "b"], n=5, **fields)
    expected = [
        choice["token_ids"]
        for first in (0, 5)
        for choice in sorted(candidates[first : first + 5], key=mean_logprob, reverse=True)[:2]
    ]
    best = server.complete(["a", "b"], n=2, best_of=5, logprobs=None, **fields)
    assert [(choice["index"], choice["token_ids"]) for choice in best] == list(enumerate(expected))
    assert {choice["logprobs"] for choice in best} == {None}


def test_truncation_keeps_the_end_of_the_prompt(server):
    assert server.complete("abcdef", truncate_prompt_tokens=3) == server.complete(list(b"def"))
    assert server.complete("ab", truncate_prompt_tokens=3) == server.complete("ab")
    (choice,) = server.complete([1, 2] * CONTEXT, truncate_prompt_tokens=-1, max_tokens=3)
    assert choice["prompt_token_ids"] == ([1, 2] * CONTEXT)[3 - CONTEXT :]


def test_echo_repeats_the_prompt(reciter):
    def text(prompt, **fields):
        return reciter.complete(prompt, echo=True, max_tokens=2, logprobs=None, **fields)[0]["text"]

    assert (text("é\0"), text([BOS, 97]), text("abc", truncate_prompt_tokens=2)) == (
        "é\0Hi",
        "<s>aHi",
        "bcHi",
    )
    chunks = reciter.client.completions.create(
        model=reciter.name, prompt="Go", echo=True, stream=True, temperature=0
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == f"Go{ANSWER}"


def test_a_final_message_is_continued(reciter):
    messages = [*HELLO, {"role": "narrator", "content": "Say: Hi"}]
    body = {"messages": messages, "continue_final_message": True, "temperature": 0, "max_tokens": 1}
    rendered = reciter.post("/detokenize", reciter.post("/tokenize", body))["prompt"]
    assert rendered == "<s><|turn|>user\nHello<|end|><|turn|>narrator\nSay: Hi"
    for echo, content in [(False, "!"), (True, "Say: Hi!")]:
        message = reciter.post(CHAT, body | {"echo": echo})["choices"][0]["message"]
        assert (message["role"], message["content"]) == ("narrator", content)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_can_be_kept(reciter, stream):
    body = {
        "prompt": "Go",
        "temperature": 0,
        "stop": "heS",
        "include_stop_str_in_output": True,
        "stream": stream,
    }
    parts = (
        reciter.events("/v1/completions", body)[:-1] if stream else [reciter.post("/v1/completions", body)]
    )
    assert "".join(part["choices"][0]["text"] for part in parts) == "Hi!😀 theS"


def test_token_ids_and_running_usage_in_a_stream(server):
    body = {"messages": HELLO, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_details": True}
    plain = server.post(CHAT, body)
    assert plain["prompt_token_ids"] == server.post("/tokenize", body)["tokens"]

    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last, _ = server.events(CHAT, body | {"stream": True, "stream_options": options})
    assert [chunk["usage"]["completion_tokens"] for chunk in [*chunks, last]] == [1, 2, 3, 4, 4]
    assert [chunk.get("prompt_token_ids") for chunk in chunks] == [
        plain["prompt_token_ids"],
        None,
        None,
        None,
    ]
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == plain["choices"][0][
        "token_ids"
    ]


def test_special_tokens_can_be_shown(reciter):
    fields = {"max_tokens": 16, "skip_special_tokens": False}
    assert reciter.complete("Go", **fields)[0]["text"] == f"{ANSWER}<|end|>q"
