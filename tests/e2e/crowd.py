"""Opens thousands of streams at once and sends a huge prompt among them, while another process times /health.

PYTHONPATH=tests/reference .venv/bin/python tests/e2e/crowd.py [flags of trireme serve]
"""

import collections
import contextlib
import http.client
import io
import json
import multiprocessing
import resource
import selectors
import socket
import ssl
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import tiny_models
from serving import DEADLINE_SECONDS, Server
from soak_cases import essence
from wire import Reply, Wire, ask, head, post

STREAMS = 2000
KINDS = 8
HUGE_PROMPT = post("/v1/completions", {"prompt": "A trireme has 170 oars. " * (10_000_000 // 24)})


def allow_many_files():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most > 2 * STREAMS


def stream_requests(tokens):
    body = {"max_tokens": tokens, "ignore_eos": True, "stream": True}
    bodies = [body | {"prompt": f"Rower {kind}", "seed": kind} for kind in range(KINDS)]
    return [post("/v1/completions", body, {"Connection": "close"}) for body in bodies]


def shake_hands(server, streams):
    """All greet the server before any reads its answer."""
    streams = [server.tls.wrap_socket(stream, do_handshake_on_connect=False) for stream in streams]
    for stream in streams:
        stream.setblocking(False)
        with contextlib.suppress(ssl.SSLWantReadError):
            stream.do_handshake()
    for stream in streams:
        stream.settimeout(DEADLINE_SECONDS)
        stream.do_handshake()
    return streams


def open_streams(server, requests):
    """All are connected before any asks."""
    streams = [socket.create_connection((server.host, server.port), DEADLINE_SECONDS) for _ in range(STREAMS)]
    if server.tls:
        streams = shake_hands(server, streams)
    for index, stream in enumerate(streams):
        stream.sendall(requests[index % KINDS])
    return streams


def read_all(streams):
    received = {stream: bytearray() for stream in streams}
    with selectors.DefaultSelector() as selector:
        for stream in streams:
            selector.register(stream, selectors.EVENT_READ)
        while selector.get_map():
            ready = selector.select(DEADLINE_SECONDS)
            assert ready, "the streams have stalled"
            for key, _ in ready:
                received[key.fileobj] += (data := key.fileobj.recv(65536))
                if not data:
                    selector.unregister(key.fileobj).fileobj.close()
    return list(received.values())


def count_outcomes(received, known):
    """By status. Each is the whole right stream, or a refusal that says when to come back."""
    statuses = collections.Counter()
    for index, data in enumerate(received):
        response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _, data=data: io.BytesIO(data)))
        response.begin()
        reply = Reply(response.status, response.headers, response.read())
        if reply.status == 200:
            assert essence(reply) == known[index % KINDS]
        else:
            assert "try again" in reply.refusal(reply.status) and reply.headers["Retry-After"]
        statuses[reply.status] += 1
    return statuses


def probe(server, keeps_connection, stopping, results):
    """A load balancer opens a connection for each look. One that is kept sees the pauses that streams see."""
    looks, wire = [], None
    while not stopping.wait(0.01):
        start = time.monotonic()
        wire = wire or Wire(server)
        wire.send(head("GET", "/health"))
        assert wire.reply("GET").status == 200
        looks.append((start, time.monotonic() - start))
        if not keeps_connection:
            wire.close()
            wire = None
    results.put(looks)


def report(name, looks, start, end):
    times = sorted(1000 * took for at, took in looks if start <= at + took and at <= end)
    middle, high = times[len(times) // 2], times[len(times) * 99 // 100]
    print(
        f"{name}: {end - start:.1f} s, {len(times)} looks, median {middle:.1f} ms, 99% {high:.1f} ms, ",
        end="",
    )
    print(f"slowest {times[-1]:.1f} ms")


def measure(server):
    requests = stream_requests(100)
    known = [essence(ask(server, request)) for request in requests]
    stopping = multiprocessing.Event()
    results = {"new": multiprocessing.Queue()} | ({"kept": multiprocessing.Queue()} if server.tls else {})
    for kind, queue in results.items():
        multiprocessing.Process(
            target=probe, args=(server, kind == "kept", stopping, queue), daemon=True
        ).start()
    times = [time.monotonic()]
    streams = open_streams(server, requests)
    times.append(time.monotonic())
    with Wire(server, HUGE_PROMPT) as wire:
        print(f"the 10 MB prompt: {wire.reply().json()['error']['message']}")
    times.append(time.monotonic())
    print(f"then: {json.dumps(server.scheduler())}")
    received = read_all(streams)
    times.append(time.monotonic())
    stopping.set()
    for kind, queue in results.items():
        looks = queue.get(timeout=DEADLINE_SECONDS)
        for name, *span in zip(["opening", "10 MB prompt", "streaming"], times, times[1:], strict=False):
            report(f"/health on a {kind} connection while {name}", looks, *span)
    print(f"streams by status: {dict(count_outcomes(received, known))}")


def trusting_client():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


if __name__ == "__main__":
    assert allow_many_files(), "raise `ulimit -Hn`"
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_models.write_model(Path(folder), tiny_models.RECIPES["grouped"])
        tls = trusting_client() if "--ssl-certfile" in sys.argv else None
        with Server(model, *sys.argv[1:], tls=tls) as running:
            measure(running)
