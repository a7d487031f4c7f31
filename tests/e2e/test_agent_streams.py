"""Streams of the Responses and Messages routes through silence and through the loss of a shard."""

import contextlib
import os
import re
import signal

import pytest

from serving import Server, parse_named_events, wait_until

LONG = {"stream": True, "ignore_eos": True, "seed": 1}
BODIES = {
    "/v1/responses": {"input": "Hello", "max_output_tokens": 1000} | LONG,
    "/v1/messages": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1000} | LONG,
}


def without_ids_and_times(stream):
    return re.sub(rb'(?<=_at":)\d+|(?<=_)[0-9a-f]{16,}(?:-[-0-9a-f]+)?', b"0", stream)


def begin_streams(server, stack, **fields):
    """Returns a reply of each route, once both have begun."""
    sent = [server.send("POST", path, body | fields) for path, body in BODIES.items()]
    return [stack.enter_context(contextlib.closing(connection)).getresponse() for connection in sent]


def test_streams_come_through_a_killed_shard(edited_model):
    flags = ["-tp", 2, "--no-enable-prefix-caching", "--stream-keep-alive", 600]
    with (
        Server(edited_model(max_position_embeddings=2048), *flags) as server,
        contextlib.ExitStack() as stack,
    ):
        expected = [server.request("POST", path, body)[1].encode() for path, body in BODIES.items()]
        shard = server.shards()[1]["pid"]
        replies = begin_streams(server, stack)
        os.kill(shard, signal.SIGKILL)
        found = [reply.read() for reply in replies]
        assert server.get("/cluster")["replayed_sequences"] == 2
    assert list(map(without_ids_and_times, found)) == list(map(without_ids_and_times, expected))
    assert all(len(parse_named_events(stream.decode())) > 300 for stream in found)


@pytest.mark.parametrize(
    ("path", "sign"), [("/v1/responses", "response.in_progress"), ("/v1/messages", "ping")]
)
def test_a_silent_stream_sends_events_that_its_client_counts(tiny_model, path, sign):
    with Server(tiny_model(), "--stream-keep-alive", 0.05) as server:
        shard = server.shards()[0]["pid"]
        os.kill(shard, signal.SIGSTOP)
        try:
            connection = server.send("POST", path, BODIES[path] | {"max_tokens": 4, "max_output_tokens": 4})
            reply, lines = connection.getresponse(), []
            wait_until(
                lambda: lines.append(reply.readline()) or lines.count(f"event: {sign}\n".encode()) == 3,
                "signs",
            )
        finally:
            os.kill(shard, signal.SIGCONT)
        types = [event["type"] for event in parse_named_events((b"".join(lines) + reply.read()).decode())]
        connection.close()
    assert types[0] in ("response.created", "message_start") and types.count(types[0]) == 1
    assert types[-1] in ("response.incomplete", "message_stop")


def test_a_stream_that_fails_says_so_in_its_own_way(edited_model):
    with Server(edited_model(max_position_embeddings=50_000)) as server, contextlib.ExitStack() as stack:
        replies = begin_streams(server, stack, max_tokens=40_000, max_output_tokens=40_000)
        server.process.send_signal(signal.SIGINT)
        response, message = (parse_named_events(reply.read().decode())[-1] for reply in replies)
        assert server.wait() == 0
    assert (response["type"], response["response"]["error"]["code"]) == ("response.failed", "server_error")
    assert (message["type"], message["error"]["type"]) == ("error", "overloaded_error")
