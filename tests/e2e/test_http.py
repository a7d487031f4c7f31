"""HTTP itself: what clients may do works, and what a proxy could read differently is refused."""

import json
import socket

import pytest

from serving import wait_until
from tiny_models import CONTEXT
from wire import Wire, ask, head, post

GREEDY = {"prompt": "Hello", "max_tokens": 4, "temperature": 0, "ignore_eos": True}
CHUNKED = head("POST", "/tokenize", {"Transfer-Encoding": "chunked"})


def test_requests_sent_ahead_are_answered_in_order(server):
    requests = [
        post("/v1/completions", GREEDY),
        post("/v1/completions", GREEDY | {"stream": True}),
        head("HEAD", "/version"),
        b"\r\n" + post("/nothing", GREEDY),
        *(post("/detokenize", {"tokens": [97 + i] * 30_000}) for i in range(8)),
        head("GET", "http://example.invalid/health?x=1", {"Connection": "close"}),
    ]
    with Wire(server, b"".join(requests)) as wire:
        text = wire.reply().json()["choices"][0]["text"]
        assert "".join(event["choices"][0]["text"] for event in wire.reply().events()[:-1]) == text
        version = wire.reply("HEAD")
        assert int(version.headers["Content-Length"]) == len(server.request("GET", "/version")[1])
        assert "/nothing" in wire.reply().refusal(404)
        assert [wire.reply().json()["prompt"] for _ in range(8)] == [c * 30_000 for c in "abcdefgh"]
        assert wire.reply().status == 200 and wire.is_closed()


def test_a_chunked_body_after_permission(server):
    body = json.dumps({"prompt": "Hello"}).encode()
    headers = {"Transfer-Encoding": "Chunked", "Expect": "100-continue"}
    with Wire(server, head("POST", "/tokenize", headers)) as wire:
        assert wire.reader.readline() + wire.reader.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        wire.send(b"3;a=b\r\n%s\r\n%X\r\n%s\r\n0\r\nTrailer: 1\r\n\r\n" % (body[:3], len(body) - 3, body[3:]))
        assert wire.reply().json() == server.post("/tokenize", body)


def test_http_1_0_keeps_a_connection_only_if_asked(server):
    with Wire(server, b"GET /health HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n") as wire:
        assert wire.reply().headers["Connection"] == "keep-alive"
        wire.send(b"GET /health HTTP/1.0\r\n\r\n")
        assert wire.reply().status == 200 and wire.is_closed()


def test_a_client_that_ends_its_input_gets_a_quick_answer(server):
    with Wire(server, post("/tokenize", {"prompt": "a" * 100_000})) as wire:
        wire.socket.shutdown(socket.SHUT_WR)
        assert wire.reply().json()["count"] > 1000 and wire.is_closed()


def test_a_client_that_leaves_with_a_request_sent_ahead(server):
    long = GREEDY | {"best_of": 2048, "max_tokens": CONTEXT - 50, "temperature": 1}
    before = server.metric("vllm:generation_tokens_total")
    with Wire(server, post("/v1/completions", long)) as wire:
        wait_until(lambda: server.scheduler()["running"], "it to start")
        wire.send(head("GET", "/health"))
        server.get("/health")
        wire.send(head("GET", "/health"))
    wait_until(lambda: not server.scheduler()["running"], "it to stop", 30)
    server.wait_until_idle()
    assert server.metric("vllm:generation_tokens_total") - before < 1024 * long["max_tokens"]


@pytest.mark.parametrize(
    ("data", "status", "named"),
    [
        (b"\x16\x03\x01\x02\x00", 400, "not an HTTP request"),
        (b"GET /health\r\n\r\n", 400, "not an HTTP request"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505, "HTTP/1.1"),
        (b"GET /health HTTP/1.1\nA: b\n\n", 400, "CR LF"),
        (b"GET /health HTTP/1.1\r\nA: b\rC: d\r\n\r\n", 400, "control"),
        (b"GET /health HTTP/1.1\r\nA: b\0\r\n\r\n", 400, "control"),
        (b"GET /health HTTP/1.1\r\nA: b\r\n c\r\n\r\n", 400, "one line"),
        (head("POST", "/tokenize", {"Content-Length ": "2"}), 400, "NAME: VALUE"),
        (head("POST", "/tokenize", {"Content-Length": "+2"}), 400, "Content-Length"),
        (head("POST", "/tokenize", {"Content-Length": "2", "content-length": "2"}), 400, "Content-Length"),
        (post("/tokenize", b"{}", {"Transfer-Encoding": "chunked"}), 400, "Transfer-Encoding"),
        (head("POST", "/tokenize", {"Transfer-Encoding": "gzip, chunked"}), 501, "chunked"),
        (head("POST", "/tokenize", {"Content-Length": str(2**64 + 2)}), 413, "--max-body-bytes"),
        (CHUNKED + b"0x2\r\n{}\r\n0\r\n\r\n", 400, "hexadecimal"),
        (CHUNKED + b"1\r\n{}\r\n0\r\n\r\n", 400, "longer"),
        (CHUNKED + b"10000000000000002\r\n{}\r\n", 413, "--max-body-bytes"),
        (CHUNKED + b"0" * 100_000, 431, "--max-header-bytes"),
    ],
    ids=lambda value: repr(value[:80]) if isinstance(value, bytes) else None,
)
def test_malformed_requests_end_their_connection(server, data, status, named):
    with Wire(server, data + head("GET", "/health")) as wire:
        assert named in wire.reply().refusal(status)
        assert wire.is_closed()
    assert ask(server, head("GET", "/health")).status == 200
