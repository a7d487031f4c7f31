"""Streams that run on through faults, each checked against an undisturbed run."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

from serving import wait_until

STREAMS = 16


def stream(server, index):
    """The text, tokens and logprobs of one stream, which is greedy if `index` is even, else seeded."""
    body = {
        "prompt": f"Stream {index} " * (1 + index),
        "max_tokens": 120 + 5 * index,
        "temperature": index % 2,
    }
    body |= {"seed": index, "stream": True, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    status, text = server.request("POST", "/v1/completions", body)
    *events, last = (line.removeprefix("data: ") for line in text.splitlines() if line)
    assert (status, last) == (200, "[DONE]"), text
    assert "error" not in json.loads(events[-1]), events[-1]
    choices = [json.loads(event)["choices"][0] for event in events]
    assert len(choices) == body["max_tokens"]
    return [(choice["text"], choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices]


@contextlib.contextmanager
def traffic(server):
    """Keeps STREAMS streams running. Leaving the block waits for them, and fails if any differed."""
    stopping = threading.Event()

    def repeat(index, expected):
        while not stopping.is_set():
            assert stream(server, index) == expected

    with ThreadPoolExecutor(STREAMS) as pool:
        undisturbed = list(pool.map(lambda index: stream(server, index), range(STREAMS)))
        clients = [pool.submit(repeat, *pair) for pair in enumerate(undisturbed)]
        try:
            yield
        except BaseException:
            server.kill()
            raise
        finally:
            stopping.set()
        for client in clients:
            client.result()


def wait_for_steps(server, count=8):
    """Waits until streams are under way, and returns /cluster."""
    start = server.scheduler()["steps"]

    def under_way():
        cluster = server.get("/cluster")
        return (
            cluster["scheduler"]["steps"] >= start + count and cluster["scheduler"]["running"] > 1 and cluster
        )

    return wait_until(under_way, "streams to get on")


def wait_for_restart(server, before, index=0):
    """Waits until a replica is ready with more restarts than it had in `before`, and returns it."""

    def restarted():
        replica = server.get("/cluster")["replicas"][index]
        return (
            replica["state"] == "ready"
            and replica["restarts"] > before["replicas"][index]["restarts"]
            and replica
        )

    return wait_until(restarted, "the replica to restart")
