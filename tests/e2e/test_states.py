"""The state cache of recurrent layers: what it reuses, what it takes, and that no answer changes by a bit.

test_large_families.py holds these models against transformers. Here the reference has a single state slot, so
it runs one sequence at a time, and computes each from its first token.
"""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

import large_families
from serving import Command, Server, wait_until
from test_windows import all_at_once, tokens
from tiny_models import CONTEXT

EXACT = ("--dtype", "float32", "--deterministic", "--threads", 1)


@dataclass
class Model:
    folder: Path
    state_bytes: int
    token_bytes: int

    def serve(self, *options):
        return Server(self.folder, *EXACT, *options)

    def one_slot(self):
        size = self.state_bytes + CONTEXT * self.token_bytes
        return "--max-model-len", CONTEXT, "--kv-cache-memory-bytes", size


def all_through_a_kill(server, requests, shard, steps):
    """The replies to requests that lose a shard after so many steps."""
    pid = server.shards()[shard]["pid"]
    last_step = server.scheduler()["steps"] + steps

    def is_under_way():
        """The shard runs only for moments, so the requests cannot end before the test has looked."""
        os.kill(pid, signal.SIGCONT)
        server.scheduler()
        os.kill(pid, signal.SIGSTOP)
        return server.scheduler()["steps"] > last_step

    with ThreadPoolExecutor(1) as client:
        replies = client.submit(all_at_once, server, requests)
        wait_until(is_under_way, "the requests to get on")
        os.kill(pid, signal.SIGKILL)
        return replies.result()


def plan(folder, *options):
    run = Command("plan", folder, "--json", "--device", "cpu", "--dtype", "float32", "-dp", 1, *options)
    return json.loads(run.result())["layouts"][0]


@pytest.fixture(scope="module", params=["qwen3-next", "nemotron-h"])
def model(request, tmp_path_factory):
    folder = large_families.write_model(tmp_path_factory.mktemp(request.param), request.param)
    layout = plan(folder)
    (shard,) = layout["shards"]
    return Model(
        folder, shard["state_bytes"] // layout["state_slots"], shard["kv_bytes"] // layout["kv_tokens"]
    )


@pytest.fixture(scope="module")
def reference(model):
    with model.serve(*model.one_slot()) as server:
        assert server.scheduler()["state_slots"] == 1
        yield server
        assert server.cached_tokens() == 0


@pytest.fixture(scope="module")
def server(model):
    with model.serve() as running:
        yield running


@pytest.fixture
def ask(server, reference):
    """Gives the cached tokens and the reply's tokens of a request, whose answer must be the reference's."""

    def cached_and_reply(prompt, **fields):
        before = server.cached_tokens()
        choices = server.complete(prompt, **fields)
        assert choices == reference.complete(prompt, **fields)
        return server.cached_tokens() - before, choices[0]["token_ids"]

    return cached_and_reply


def test_a_repeated_prompt_is_reused_within_its_salt(ask):
    prompt = tokens(10, 75)
    assert [ask(prompt, cache_salt=salt)[0] for salt in (None, None, "alice", "alice")] == [0, 64, 0, 64]


def test_the_next_turn_may_drop_the_prompts_last_tokens_or_go_on_past_the_reply(ask):
    prompt = tokens(11, 98)
    _, reply = ask(prompt, max_tokens=70)
    assert ask(prompt[:-4] + tokens(12, 40))[0] == 80
    assert ask(prompt + reply + tokens(13, 20))[0] == 160


def test_a_system_prompt_is_reused_from_its_third_use(ask):
    system = tokens(14, 100)
    chats = [system + tokens(seed, 60) for seed in (15, 16, 17)]
    assert [ask(chat)[0] for chat in chats] == [0, 0, 96]
    assert ask(chats[1] + tokens(18, 20))[0] == 144


def test_a_token_run_past_the_end_reaches_no_later_prompt(ask, reference):
    """The step after a stop token is planned before that token is known."""
    for stop_at in (62, 63, 64):
        prompt = tokens(stop_at, stop_at - 2)
        reply = reference.complete(prompt, max_tokens=3)[0]["token_ids"]
        _, said = ask(prompt, stop_token_ids=reply[-1:])
        ask(prompt + said[:-1] + tokens(19, 20))
        assert ask(prompt + said + tokens(20, 20))[0] >= 48


def test_choices_share_one_prefill_without_the_prefix_cache(model, reference):
    request = {"prompt": tokens(21, 200), "n": 5, "temperature": 1, "seed": 1, "max_tokens": 1}
    with model.serve("--no-enable-prefix-caching") as server:
        assert server.complete(**request) == reference.complete(**request)
        assert server.metric("vllm:iteration_tokens_total_sum") == 200 + 4 * 8


# Prompts that part at different places, and every way of drawing tokens.
SHARED = tokens(22, 350)
REQUESTS = [
    {"prompt": SHARED[: 50 * index] + tokens(index, 7 + 11 * index), "max_tokens": 70} | extra
    for index, extra in enumerate(
        [
            {"use_beam_search": True, "n": 3, "logprobs": None, "max_tokens": 36},
            {"temperature": 1, "seed": 1, "n": 3, "repetition_penalty": 1.2},
            {"echo": True, "logprobs": 1},
            {"temperature": 1, "seed": 2, "structured_outputs": {"regex": "([a-f][0-9]){30}"}},
            {"temperature": 1, "seed": 3, "n": 2, "max_tokens": 250},
            {"max_tokens": 190},
            {"max_tokens": 130},
            {"temperature": 1, "seed": 4, "n": 2},
        ]
    )
]


@pytest.fixture(scope="module")
def expected(reference):
    return [reference.complete(**request) for request in REQUESTS]


# The weaker shard has no recurrent head. Of four stages, some have no attention, and some no recurrent layer.
LAYOUTS = [("-tp", 2, "--tensor-split", "9,1"), ("-pp", 4), ("-dp", 2)]


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout[0][1:])
def test_a_batch_in_odd_chunks_and_again_from_the_cache(model, expected, layout):
    with model.serve(*layout, "--max-num-batched-tokens", 53, "--max-num-seqs", 8) as server:
        for _ in range(2):
            assert all_at_once(server, REQUESTS) == expected
        assert server.cached_tokens() > 0
        assert layout[0] == "-dp" or any(shard["state_bytes"] == 0 for shard in server.shards())
        assert layout[0] != "-pp" or any(shard["kv_bytes"] == 0 for shard in server.shards())


def test_few_slots_preemption_and_a_killed_shard(model, expected):
    with model.serve("--kv-cache-memory-bytes", 8 * model.state_bytes) as server:
        assert "holds 4 recurrent states, which lowers --max-num-seqs from 256 to 3" in server.log
        assert all_at_once(server, REQUESTS) == expected
        before = server.scheduler()
        assert before["preemptions"] > 0

        assert all_through_a_kill(server, REQUESTS, shard=0, steps=60) == expected
        after = server.get("/cluster")
        assert after["replayed_sequences"] > 0
        for key in ("state_slots", "max_running", "kv_pages"):
            assert after["scheduler"][key] == before[key]


def test_embeddings_are_the_same_in_chunks_and_from_the_cache(model):
    def embed(server, prompts):
        return [item["embedding"] for item in server.post("/v1/embeddings", {"input": prompts})["data"]]

    prompts = [request["prompt"] for request in REQUESTS]
    with model.serve("--task", "embed", *model.one_slot()) as alone:
        expected = embed(alone, prompts)
    with model.serve("--task", "embed", "--max-num-batched-tokens", 37) as server:
        assert embed(server, prompts) == embed(server, prompts) == expected
        assert server.cached_tokens() > 1000


def test_the_plan_the_log_and_the_routes_tell_of_the_same_slots(model):
    options = ("-tp", 2, "-pp", 2, "--kv-cache-memory-bytes", "2M", "--max-num-seqs", 5)
    layout = plan(model.folder, *options)
    slots = layout["state_slots"]
    with model.serve(*options) as server:
        for planned, running in zip(layout["shards"], server.shards(), strict=True):
            assert (planned["state_bytes"], planned["kv_bytes"]) == (
                running["state_bytes"],
                running["kv_bytes"],
            )
            assert running["state_bytes"] + running["kv_bytes"] <= 2 << 20
        assert sum(shard["state_bytes"] for shard in server.shards()) == slots * model.state_bytes
        assert f"INFO the memory holds {slots} recurrent states" in server.log
        server.complete(tokens(23, 60), max_tokens=1)
        counts = server.scheduler()
        assert (counts["state_slots"], counts["state_snapshots"], counts["max_running"]) == (slots, 1, 5)
        names = ("state_slots", "state_snapshots", "max_running_requests")
        assert [server.metric(f"trireme_{name}") for name in names] == [slots, 1, 5]


def test_memory_that_holds_no_sequence_is_refused(model):
    def refusal(*options):
        return Command("serve", model.folder, "--device", "cpu", "--port", 0, *EXACT, *options).refusal()

    *flags, enough = model.one_slot()
    message = refusal(*flags, enough - 1)
    assert "for a sequence's recurrent state" in message and f"holds {CONTEXT - 16} tokens" in message
    message = refusal("--kv-cache-memory-bytes", model.state_bytes)
    assert "for a sequence's recurrent state; raise --kv-cache-memory-bytes" in message
