"""Sends 100 large requests at once to a server capped at 2 GiB, while another process times a stream's gaps.

PYTHONPATH=tests/reference .venv/bin/python tests/e2e/heavy.py [flags of trireme serve]

It exits with 1 if a gap reaches 0.2 s, or if the coordinator keeps 50 MiB more than it had when idle.
"""

import collections
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tiny_models
from serving import Server, wait_until
from wire import Wire, ask, post

MIB = 2**20
CAP = 2048 * MIB
REQUESTS = 100
LONGEST_GAP = 0.2
MOST_KEPT = 50 * MIB
CONTEXT = 131_072

COMPLETIONS = "/v1/completions"
LONG_PROMPT = {"prompt": "Row, row. " * 10_000, "n": 1024, "max_tokens": 1}
MANY_LOGPROBS = {"prompt": "Row", "n": 1024, "max_tokens": 32, "ignore_eos": True, "logprobs": 20}
KINDS = {
    "a 100 KB prompt with n 1024": LONG_PROMPT,
    "the same with echo": LONG_PROMPT | {"echo": True},
    "unstreamed logprobs": MANY_LOGPROBS,
}


def write_model(folder):
    """It has a long context and little else, so that the coordinator has most of the work."""
    config = tiny_models.llama_config(16, 1, 64, 267, num_hidden_layers=1, max_position_embeddings=CONTEXT)
    return tiny_models.write_model(folder, tiny_models.Recipe(config, "BF16"))


def memory(server, field="VmRSS"):
    """Of the coordinator. VmHWM is the most that it has had."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024


def time_stream(server, started, stopping, results):
    body = {"prompt": "Row", "max_tokens": CONTEXT - 10, "ignore_eos": True, "stream": True}
    longest, last = 0, None
    with Wire(server, post(COMPLETIONS, body)) as wire:
        while not stopping.is_set():
            data = wire.socket.recv(1 << 20)
            assert data and b"[DONE]" not in data, "the stream ended before the large requests"
            now = time.monotonic()
            longest, last = max(longest, now - (last or now)), now
            started.set()
    results.put(longest)


def status_of(server, request):
    """It is a whole reply, or a refusal that says when to come back."""
    with Wire(server, request) as wire:
        wire.socket.settimeout(None)
        reply = wire.reply()
    if reply.status == 200:
        assert reply.body.count(b'"finish_reason":') == 1024
    else:
        assert reply.refusal(429) and reply.headers["Retry-After"]
    return reply.status


def measure(server, name, body, idle):
    started, stopping, results = multiprocessing.Event(), multiprocessing.Event(), multiprocessing.Queue()
    multiprocessing.Process(
        target=time_stream, args=(server, started, stopping, results), daemon=True
    ).start()
    wait_until(started.is_set, "the stream to start")
    request = post(COMPLETIONS, body)
    with ThreadPoolExecutor(REQUESTS) as pool:
        statuses = collections.Counter(pool.map(lambda _: status_of(server, request), range(REQUESTS)))
    stopping.set()
    gap = results.get(timeout=10)
    server.wait_until_idle()
    time.sleep(1)
    kept = memory(server) - idle
    print(
        f"{name}: {statuses[200]} answered, {statuses[429]} refused with 429, longest gap {gap:.3f} s, "
        f"peak so far {memory(server, 'VmHWM') / MIB:.0f} MiB, afterwards {kept / MIB:+.0f} MiB"
    )
    return gap < LONGEST_GAP and kept < MOST_KEPT


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        capped = ["prlimit", f"--as={CAP}"]  # the shards inherit it
        with Server(write_model(Path(scratch)), "--threads", 1, *sys.argv[1:], launcher=capped) as running:
            assert ask(running, post(COMPLETIONS, {"prompt": "Row", "max_tokens": 1})).status == 200
            at_rest = memory(running)
            print(f"idle: {at_rest / MIB:.0f} MiB")
            passed = [measure(running, *kind, at_rest) for kind in KINDS.items()]
    sys.exit(not all(passed))
