"""How tokens become replies: whole characters, stop strings, end tokens, streams and logprob spellings.

The reciter's output is known, so each test states the exact reply.
"""

import json

import pytest

from tiny_models import ANSWER, ANSWER_TOKENS, RECITAL
from tiny_tokenizer import END_OF_TURN

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(params=["completion", "chat"])
def route(request):
    return request.param


def create(reciter, route, **fields):
    fields = {"model": reciter.name, "temperature": 0, "max_tokens": 40} | fields
    if route == "chat":
        return reciter.client.chat.completions.create(messages=HELLO, **fields)
    return reciter.client.completions.create(prompt="Go on.", **fields)


def ask(reciter, route, **fields):
    """The text, finish reason and token count of a reply, which must be the same when it is streamed."""
    plain = create(reciter, route, **fields)
    (choice,) = plain.choices
    text = choice.message.content if route == "chat" else choice.text

    *chunks, last = create(reciter, route, stream=True, stream_options={"include_usage": True}, **fields)
    parts = [chunk.choices[0] for chunk in chunks]
    assert "".join((part.delta.content or "") if route == "chat" else part.text for part in parts) == text
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    assert last.choices == [] and last.usage.completion_tokens == plain.usage.completion_tokens
    assert last.usage.total_tokens == plain.usage.prompt_tokens + plain.usage.completion_tokens
    return text, choice.finish_reason, plain.usage.completion_tokens


def test_characters_stay_whole_and_a_bad_byte_loses_no_text(reciter, route):
    assert ask(reciter, route) == (ANSWER, "stop", ANSWER_TOKENS)


@pytest.mark.parametrize(("limit", "text"), [(3, "Hi!"), (5, "Hi!\ufffd"), (6, "Hi!\ufffd"), (7, "Hi!😀")])
def test_max_tokens_inside_an_emoji(reciter, route, limit, text):
    assert ask(reciter, route, max_tokens=limit) == (text, "length", limit)


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        ("STO", "Hi!😀 the", 11),
        (["never", "heS"], "Hi!😀 t", 9),
        (["he", "😀 the"], "Hi!", 8),
        ("😀", "Hi!", 7),
        ("H", "", 1),
        ("STOPPED", ANSWER, ANSWER_TOKENS),
        ("z and more", ANSWER, ANSWER_TOKENS),
        ("Go on", ANSWER, ANSWER_TOKENS),
    ],
)
def test_stop_strings(reciter, route, stop, text, tokens):
    assert ask(reciter, route, stop=stop) == (text, "stop", tokens)


def test_the_start_of_a_stop_string_is_sent_at_the_token_limit(reciter, route):
    assert ask(reciter, route, stop="STOP", max_tokens=10) == ("Hi!😀 theST", "length", 10)


def test_every_end_token_of_the_generation_config_stops(reciter):
    (second,) = reciter.complete([END_OF_TURN], ignore_eos=False)
    assert (second["text"], second["finish_reason"]) == ("qr", "stop")


def test_ignore_eos_passes_them_all(reciter, route):
    tokens = len(RECITAL) + 2
    reply = ask(reciter, route, max_tokens=tokens, extra_body={"ignore_eos": True})
    assert reply == (f"{ANSWER}qrHi", "length", tokens)


def test_logprob_bytes_are_each_token_s_own(reciter):
    fields = {"logprobs": True, "top_logprobs": 2, "max_tokens": 8}
    entries = create(reciter, "chat", **fields).choices[0].logprobs.content
    assert [bytes(entry.bytes) for entry in entries] == [
        *(bytes([byte]) for byte in "Hi!😀".encode()),
        b" the",
    ]
    assert entries[-1].token == " the"
    for entry in entries:
        first, _ = entry.top_logprobs
        assert (first.bytes, first.logprob) == (entry.bytes, entry.logprob)

    streamed = [chunk.choices[0].logprobs for chunk in create(reciter, "chat", stream=True, **fields)]
    assert [entry for part in streamed if part for entry in part.content] == entries


def test_completion_logprobs(reciter):
    logprobs = create(reciter, "completion", logprobs=1, max_tokens=3).choices[0].logprobs
    assert logprobs.tokens == ["H", "i", "!"]
    assert logprobs.text_offset == [0, 1, 2]
    assert logprobs.top_logprobs == [
        dict([pair]) for pair in zip("Hi!", logprobs.token_logprobs, strict=True)
    ]


@pytest.mark.parametrize("include_usage", [False, True])
def test_the_events_of_a_stream(reciter, include_usage):
    body = {"messages": HELLO, "stream": True, "stream_options": {"include_usage": include_usage}}
    connection = reciter.send("POST", "/v1/chat/completions", body)
    reply = connection.getresponse()
    assert reply.headers.get_content_type() == "text/event-stream"
    *events, done, nothing = reply.read().decode().split("\n\n")
    connection.close()

    assert (done, nothing) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") for event in events)
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {
        (chunks[0]["id"], "chat.completion.chunk")
    }
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    with_usage = [chunk for chunk in chunks if chunk.get("usage")]
    assert with_usage == [chunk for chunk in chunks if not chunk["choices"]] == chunks[-1:] * include_usage
