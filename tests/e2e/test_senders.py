"""In a crowd, sender threads write the streams. Clients must not be able to tell."""

import contextlib
import socket
import ssl
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from serving import Server, wait_until
from soak_cases import essence
from test_access import make_certificate
from test_limits import is_reset
from wire import Wire, ask, head, post

REPLICAS = 2
STREAMS = 48
STREAM = {"max_tokens": 60, "ignore_eos": True, "stream": True, "seed": 1}
CHAT = {"messages": [{"role": "user", "content": "Row"}]}
# Each event has some 700 bytes.
WORDY = STREAM | {"prompt": "Row", "logprobs": 20, "return_tokens_as_token_ids": True}
REQUESTS = [
    post("/v1/chat/completions", STREAM | CHAT | {"stream_options": {"include_usage": True}}),
    post("/v1/completions", STREAM | {"prompt": "Oars", "n": 3}),
    post("/v1/completions", STREAM | {"prompt": "Sail"}).replace(b"HTTP/1.1", b"HTTP/1.0"),
    post("/v1/completions", WORDY),
]


@pytest.fixture(scope="module", params=["plain", "tls"])
def replicated(request, streaming_model, tmp_path_factory):
    options, tls = ["-dp", REPLICAS, "-tp", 1, "--threads", 1, "--max-unsent-bytes", 100_000], None
    if request.param == "tls":
        files = make_certificate(tmp_path_factory.mktemp("tls"))
        options += ["--ssl-certfile", files.certificate, "--ssl-keyfile", files.key]
        tls = ssl.create_default_context(cafile=files.certificate)
    with Server(streaming_model, *options, tls=tls) as running:
        wait_until(lambda: len(senders(running)) == REPLICAS, "a sender for each replica")
        yield running


def senders(server):
    """For each sender thread, how often it has been given a core."""
    tasks = sorted(Path(f"/proc/{server.process.pid}/task").iterdir())
    named = [task for task in tasks if (task / "comm").read_text() == "sender\n"]
    return [int((task / "schedstat").read_text().split()[2]) for task in named]


@contextlib.contextmanager
def crowd(server):
    """Keeps STREAMS streams running during the block, and compares each with its answer when alone."""
    alone = [essence(ask(server, request)) for request in REQUESTS]
    before, ending = senders(server), []

    def repeat(index):
        kind = index % len(REQUESTS)
        while not ending:
            assert essence(ask(server, REQUESTS[kind])) == alone[kind]

    def senders_have_worked():
        return all(now > then + 10 for now, then in zip(senders(server), before, strict=True))

    with ThreadPoolExecutor(STREAMS) as pool:
        clients = [pool.submit(repeat, index) for index in range(STREAMS)]
        try:
            wait_until(senders_have_worked, "every sender to write")
            yield
        finally:
            ending.append(True)
        for client in clients:
            client.result()
    server.wait_until_idle()


def test_a_connection_serves_requests_that_were_sent_during_a_stream(replicated):
    alone = essence(ask(replicated, REQUESTS[0]))
    with crowd(replicated), Wire(replicated, REQUESTS[0]) as wire:
        assert not wire.is_closed()
        wire.send(head("GET", "/health"))
        assert essence(wire.reply()) == alone and wire.reply("GET").status == 200


def test_clients_that_leave_or_stall_disturb_no_other(replicated):
    with crowd(replicated):
        stalled = Wire(replicated, post("/v1/completions", WORDY | {"n": 16}), narrow=True)
        leaving = [Wire(replicated, request) for request in REQUESTS * 4]
        for index, wire in enumerate(leaving):
            assert not wire.is_closed()
            if index % 3 == 0:  # a reset, in place of an orderly end
                wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            wire.close()
        with stalled:
            wait_until(lambda: is_reset(stalled), "the server to drop the stalled client")
    assert "--max-unsent-bytes" in replicated.log
