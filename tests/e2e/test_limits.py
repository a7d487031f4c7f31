"""Each limit lets through what just fits, refuses what does not, and names its flag."""

import contextlib
import json
import os
import select
import signal
import time

import openai
import psutil
import pytest

from serving import Server, wait_until
from test_every_dialect import ROUTES
from wire import ERROR_SHAPES, Wire, ask, head, post

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "Hello", "max_tokens": 2, "temperature": 0, "ignore_eos": True}
# Over 500 KB from few steps.
WORDY = {"prompt": [7] * 200, "n": 8, "max_tokens": 0, "echo": True, "logprobs": 20}
WORDY |= {"return_tokens_as_token_ids": True}
BODY_BYTES = 256 * 1024
TIMEOUT = 0.5

TIGHT = {
    "max-body-bytes": BODY_BYTES,
    "max-buffered-bytes": 3 * BODY_BYTES,
    "max-unsent-bytes": 100_000,
    "max-header-bytes": 1024,
    "max-json-depth": 8,
    "max-json-values": 300,
    "max-choices": 8,
    "max-stop-strings": 2,
    "max-stop-bytes": 5,
    "max-schema-bytes": 200,
    "max-connections": 6,
    "max-num-seqs": 1,
    "max-queue-length": 2,
}


def start(model, flags, **settings):
    flags = {"served-model-name": "tiny", "threads": 1} | flags
    return Server(model, *(f"--{name}={value}" for name, value in flags.items()), **settings)


@pytest.fixture(scope="module")
def tight(tiny_model):
    with start(tiny_model(), TIGHT) as running:
        yield running


@pytest.fixture(scope="module")
def impatient(tiny_model):
    with start(tiny_model(), {f"{name}-timeout": TIMEOUT for name in ("receive", "send", "idle")}) as running:
        yield running


@contextlib.contextmanager
def frozen(server):
    """Holds the shard still, so that requests stay where they are."""
    shard = psutil.Process(server.shards()[0]["pid"])
    shard.suspend()
    try:
        yield
    finally:
        shard.resume()


def padded(size):
    return json.dumps(SHORT).encode().ljust(size)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def schema(size):
    return {"guided_json": {"type": "boolean", "description": "a" * size}}


@pytest.mark.parametrize(
    ("flag", "fits", "too_much"),
    [
        ("json-depth", {"unused": nested(7)}, {"unused": nested(8)}),
        ("json-values", {"unused": [0] * 295}, {"unused": [0] * 296}),
        ("choices", {"n": 8}, {"n": 9}),
        ("choices", {"prompt": ["a"] * 4, "best_of": 2}, {"prompt": ["a"] * 3, "best_of": 3}),
        ("stop-strings", {"stop": ["a", "b"]}, {"stop": ["a", "b", "c"]}),
        ("stop-bytes", {"stop": "abcé"}, {"stop": "abcdé"}),
        ("schema-bytes", schema(100), schema(200)),
    ],
)
def test_limits_on_what_a_request_says(tight, flag, fits, too_much):
    assert tight.post(COMPLETIONS, SHORT | fits)["choices"]
    assert f"--max-{flag}" in ask(tight, post(COMPLETIONS, SHORT | too_much)).refusal(400)


def test_json_within_strings_has_limits_too(tight):
    zeros = json.dumps({"enum": [0] * 200})
    call = {"function": {"name": "f", "arguments": zeros}}
    chat = {"messages": [{"role": "assistant", "tool_calls": [call] * 2}]}
    extra = {"name": "extra_params", "shape": [1], "datatype": "BYTES", "data": [f"[{zeros},{zeros}]"]}
    for path, body in [
        ("/v1/chat/completions", chat),
        (COMPLETIONS, SHORT | {"guided_json": extra["data"][0]}),
        ("/v2/models/tiny/infer", {"inputs": [extra]}),
    ]:
        status, text = tight.request("POST", path, body)
        assert status == 400 and "--max-json-values" in text


def test_fields_are_not_searched_without_end(server):
    """Some are looked up once for each prompt."""
    fields = dict.fromkeys(range(1025))
    assert "1029 fields" in ask(server, post(COMPLETIONS, SHORT | fields)).refusal(400)
    reply = ask(server, post("/generate", {"inputs": "a", "parameters": fields}))
    assert "parameters has 1025 fields" in reply.refusal(422, "/generate")


def test_requests_that_just_fit(tight):
    room = 1024 - len(head("GET", "/health", {"A": ""}))
    assert ask(tight, head("GET", "/health", {"A": "a" * room})).status == 200
    assert ask(tight, head("GET", "/health", {"A": "a" * (room + 1)})).status == 431
    assert ask(tight, post(COMPLETIONS, padded(BODY_BYTES))).status == 200


@pytest.mark.parametrize("path", ERROR_SHAPES)
def test_large_requests_are_refused_before_they_have_come(tight, path):
    chunked = head("POST", path, {"Transfer-Encoding": "chunked"})
    for data, status, flag in [
        (head("POST", path, {"Content-Length": str(BODY_BYTES + 1)}), 413, "--max-body-bytes"),
        (chunked + b"%x\r\n%s\r\n1\r\n" % (BODY_BYTES, padded(BODY_BYTES)), 413, "--max-body-bytes"),
        (head("POST", path, {"A": "a" * 1024})[:-4], 431, "--max-header-bytes"),
    ]:
        assert flag in ask(tight, data).refusal(status, path)


def test_a_client_that_sends_all_before_it_reads_gets_the_refusal(tight):
    with pytest.raises(openai.APIStatusError, match="413.*--max-body-bytes"):
        tight.client.completions.create(model="tiny", prompt="a" * 20_000_000)


def test_a_full_queue(tight):
    with contextlib.ExitStack() as stack:
        with frozen(tight):
            wires = [stack.enter_context(Wire(tight, post(COMPLETIONS, SHORT))) for _ in range(3)]
            wait_until(
                lambda: sum(map(tight.scheduler().get, ["running", "waiting"])) == 3, "the queue to fill"
            )
            for path in ERROR_SHAPES:
                reply = ask(tight, post(path, ROUTES[path][0]({})))
                assert (
                    "--max-queue-length" in reply.refusal(429, path) and reply.headers["Retry-After"] == "1"
                )
            with pytest.raises(openai.RateLimitError):
                tight.client.completions.create(model="tiny", prompt="a")
            assert tight.get("/health") and tight.post("/tokenize", {"prompt": "a"})
        assert [wire.reply().status for wire in wires] == [200] * 3
    assert tight.post(COMPLETIONS, SHORT)


def begun(server, size):
    """A request that has its place, and all but the last byte of its body."""
    wire = Wire(server, head("POST", "/tokenize", {"Content-Length": str(size), "Expect": "100-continue"}))
    assert b" 100 " in wire.reader.readline() + wire.reader.readline()
    wire.send(padded(size)[:-1])
    return wire


def finish(wires):
    for wire in wires:
        with wire:
            wire.send(b" ")
            assert wire.reply().status == 200


def test_too_many_connections(tight):
    with Wire(tight), Wire(tight):  # idle ones take no place
        wires = [begun(tight, 100) for _ in range(6)]
        for path in ERROR_SHAPES:
            reply = ask(tight, post(path, {}))
            assert "--max-connections" in reply.refusal(503, path) and reply.headers["Retry-After"] == "1"
        assert tight.get("/health") and tight.get("/cluster")
        finish(wires)
    assert tight.post(COMPLETIONS, SHORT)


def test_too_many_large_bodies_at_once(tight):
    def is_refused():
        announced = head("POST", "/tokenize", {"Content-Length": "100000", "Expect": "100-continue"})
        with Wire(tight, announced) as wire:
            return b" 100 " not in wire.reader.peek(1) and wire.reply()

    wires = [begun(tight, BODY_BYTES - 1000) for _ in range(3)]
    assert "--max-buffered-bytes" in wait_until(is_refused, "the bodies to arrive").refusal(429)
    assert tight.post(COMPLETIONS, SHORT)
    finish(wires)
    assert not is_refused()


def is_reset(wire):
    poller = select.poll()
    poller.register(wire.socket, select.POLLERR)
    return poller.poll(0)


def test_a_stream_that_is_not_read_is_ended(tight):
    """With eight choices, the request would be near --max-buffered-bytes too."""
    body = WORDY | {"n": 4, "stream": True, "max_tokens": 300, "ignore_eos": True}
    steps = tight.scheduler()["steps"]
    with Wire(tight, post(COMPLETIONS, body), narrow=True) as wire:
        wait_until(lambda: is_reset(wire), "the server to drop it")
    tight.wait_until_idle()
    assert "--max-unsent-bytes" in tight.log and tight.scheduler()["steps"] - steps < 2 * 300


def test_a_whole_reply_may_be_larger_than_a_stream_may_fall_behind(tight):
    with Wire(tight, post(COMPLETIONS, WORDY), narrow=True) as wire:
        assert len(wire.reply().body) > 500_000


def test_silent_and_idle_connections_are_closed(impatient):
    with Wire(impatient) as silent, Wire(impatient, head("GET", "/health")) as idle:
        assert idle.reply().status == 200 and idle.is_closed() and silent.is_closed()


def test_sending_a_byte_at_a_time_buys_no_time(impatient):
    starts = {path: head("POST", path, {"Content-Length": "100000"}) for path in ERROR_SHAPES}
    starts[COMPLETIONS] = starts[COMPLETIONS][:-4]  # within its headers
    wires = {path: Wire(impatient, data) for path, data in starts.items()}

    def all_answered():
        waiting = [wire for wire in wires.values() if not select.select([wire.socket], [], [], 0)[0]]
        for wire in waiting:
            wire.send(b" ")
        return not waiting

    wait_until(all_answered, "the refusals")
    for path, wire in wires.items():
        with wire:
            assert "--receive-timeout" in wire.reply().refusal(408, path)


def test_a_long_generation_has_no_time_limit(impatient):
    with frozen(impatient):
        wires = [Wire(impatient, post(COMPLETIONS, SHORT | {"stream": stream})) for stream in (False, True)]
        for _ in range(2):  # each outlasts the timeouts once
            with Wire(impatient) as silent:
                assert silent.is_closed()
    with wires[0] as whole, wires[1] as stream:
        assert whole.reply().json()["choices"] and stream.reply().events()[-1] == "[DONE]"


def test_a_reply_that_is_not_read_is_dropped(impatient):
    with Wire(impatient, post(COMPLETIONS, WORDY), narrow=True) as wire:
        wait_until(lambda: is_reset(wire), "the server to drop it")
    assert "--send-timeout" in impatient.log


def test_running_out_of_descriptors(tiny_model):
    with start(tiny_model(), {}, launcher=["prlimit", "--nofile=48:128"]) as own:
        process = psutil.Process(own.process.pid)
        assert process.rlimit(psutil.RLIMIT_NOFILE) == (128, 128)
        expected = own.complete("Hello")
        shard = own.shards()[0]["pid"]
        with contextlib.ExitStack() as stack:
            wire = stack.enter_context(begun(own, 100))
            for _ in range(150):
                stack.enter_context(Wire(own))
            wait_until(lambda: "new connections wait" in own.log, "the server to be full")
            os.kill(shard, signal.SIGKILL)
            assert own.complete("Hello") == expected, "silent connections make room, and the shard comes back"
            finish([wire])

        # Now accept() itself fails.
        process.rlimit(psutil.RLIMIT_NOFILE, (3, 128))
        with Wire(own, head("GET", "/health")) as wire:
            before = sum(process.cpu_times()[:2])
            time.sleep(0.5)
            assert sum(process.cpu_times()[:2]) - before < 0.15, "it spins"
            process.rlimit(psutil.RLIMIT_NOFILE, (128, 128))
            assert wire.reply().status == 200
        assert own.log.count("new connections wait") == 1


@pytest.mark.resources
def test_a_large_request_leaves_no_memory_behind(impatient):
    """Its JSON takes 24 MB on whichever worker reads it."""
    process = psutil.Process(impatient.process.pid)
    before = process.memory_info().rss
    for _ in range(4):
        assert "context" in ask(impatient, post(COMPLETIONS, {"prompt": [7] * 300_000})).refusal(400)
    assert process.memory_info().rss - before < 8 * 2**20
