"""A stream's bytes arrive whole and in order, however its client reads them."""

import contextlib
import json
import signal
import socket

import pytest

from serving import DEADLINE_SECONDS, Server, wait_until


@pytest.fixture
def server(streaming_model):
    with Server(streaming_model, "-tp", 2) as running:
        yield running


def events_of(stream):
    *events, done, rest = stream.decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def test_a_client_that_reads_only_at_the_end(server):
    choices, tokens = 32, 128
    body = {
        "messages": [{"role": "user", "content": "Hello"}],
        "n": choices,
        "max_tokens": tokens,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": 20,
        "return_tokens_as_token_ids": True,
        "stream": True,
    }
    with contextlib.closing(server.send("POST", "/v1/chat/completions", body)) as connection:
        reply = connection.getresponse()
        server.wait_until_idle()
        stream = reply.read()
    assert len(stream) > 5 * 2**20, "it must be more than the sockets hold"
    counts = [0] * choices
    for event in events_of(stream):
        [choice] = event["choices"]
        counts[choice["index"]] += len(choice["logprobs"]["content"])
    assert counts == [tokens] * choices


def test_an_http_1_0_stream_has_no_chunks(server):
    body = json.dumps({"prompt": "Hello", "max_tokens": 8, "ignore_eos": True, "stream": True})
    head = f"POST /v1/completions HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), DEADLINE_SECONDS) as client:
        client.sendall((head + body).encode())
        with client.makefile("rb") as reply:
            _, stream = reply.read().split(b"\r\n\r\n", 1)
    assert events_of(stream)[-1]["choices"][0]["finish_reason"] == "length"


def test_a_stopping_server_sends_all_of_a_long_reply(server):
    """It is more than the sockets hold, and its client reads only after the signal."""
    body = {"prompt": [7] * 400, "n": 32, "max_tokens": 0, "echo": True, "logprobs": 20}
    with contextlib.closing(server.send("POST", "/v1/completions", body)) as connection:
        reply = connection.getresponse()
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "stopping" in server.log, "the signal")
        data = reply.read()
        assert len(data) > 5 * 2**20 and len(json.loads(data)["choices"]) == 32
        assert server.wait() == 0
