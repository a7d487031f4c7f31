"""Scheduling changes no bit of an answer, and every request gives its pages back."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import golden
import tiny_models
from serving import Server, wait_until

PAGE_TOKENS = 16
NO_PREFIX_CACHE = "--no-enable-prefix-caching"


def mixed_requests(prompts, count, longest):
    """Greedy and sampled requests of different lengths, so that they leave the batch at different steps."""
    samplings = [{}, {"temperature": 1}, {"temperature": 0.8, "top_p": 0.9, "top_k": 40}]
    return [
        {"prompt": prompts[index % len(prompts)], "max_tokens": longest - index % 7, "seed": index}
        | samplings[index % len(samplings)]
        for index in range(count)
    ]


def one_by_one(server, requests):
    return [server.complete(**request) for request in requests]


def all_at_once(server, requests):
    with ThreadPoolExecutor(len(requests)) as clients:
        return list(clients.map(lambda request: server.complete(**request), requests))


def pool_option(server, pages):
    """The options that give a server with the same model and split a pool of so many pages."""
    page_bytes = max(shard["kv_bytes"] for shard in server.shards()) // server.scheduler()["kv_pages"]
    return "--kv-cache-memory-bytes", pages * page_bytes, "-dcp", 1


def sums_in_shared_memory(server):
    """Only that transport maps a System V segment."""
    return "/SYSV" in Path(f"/proc/{server.shards()[0]['pid']}/maps").read_text()


REQUESTS = mixed_requests(tiny_models.token_prompts(), 32, 40)
NEW_TOKENS = sum(request["max_tokens"] for request in REQUESTS)


ONE, THREE, TWO_IN_FLOAT32 = (1, "auto"), (3, "auto"), (2, "float32")


def on(*layouts):
    return pytest.mark.parametrize("baseline", layouts, indirect=True, ids=str)


@functools.cache
def run_alone(*arguments):
    with Server(*arguments, NO_PREFIX_CACHE) as server:
        return arguments, one_by_one(server, REQUESTS), pool_option(server, 24)


@pytest.fixture
def baseline(request, tiny_model):
    """Arguments for a server, the answers that it gives one at a time, and the option for a small pool."""
    shards, dtype = request.param
    return run_alone(tiny_model(), "-tp", shards, "--dtype", dtype)


@on(ONE, THREE)
def test_among_31_others_and_again_from_the_prefix_cache(baseline):
    arguments, alone, _ = baseline
    with Server(*arguments) as server:
        assert all_at_once(server, REQUESTS) == alone
        assert server.scheduler()["steps"] < NEW_TOKENS, "no step has served two requests"
        cached = server.cached_tokens()
        assert all_at_once(server, REQUESTS) == alone
        assert server.cached_tokens() > 2 * cached
        assert sums_in_shared_memory(server) == (len(server.shards()) > 1)
        server.wait_until_idle()


@on(ONE, TWO_IN_FLOAT32)
def test_with_other_chunks_and_threads(baseline):
    arguments, alone, _ = baseline
    with Server(*arguments, "--max-num-batched-tokens", 13, "--max-num-seqs", 5, "--threads", 2) as server:
        assert all_at_once(server, REQUESTS) == alone
        assert server.scheduler()["steps"] >= NEW_TOKENS / 5
        assert steps_for(server, [9] * 130, max_tokens=1) >= 10


@on(THREE)
def test_with_mpi_in_place_of_shared_memory(baseline):
    arguments, alone, _ = baseline
    with Server(*arguments, "--disable-custom-all-reduce") as server:
        assert not sums_in_shared_memory(server)
        assert all_at_once(server, REQUESTS) == alone


@on(ONE, TWO_IN_FLOAT32)
def test_when_preempted(baseline):
    arguments, alone, small_pool = baseline
    with Server(*arguments, *small_pool) as server:
        assert all_at_once(server, REQUESTS) == alone
        assert server.scheduler()["preemptions"] > 0
        server.wait_until_idle()


@pytest.mark.hub
def test_a_real_model_gives_the_same_bits_however_it_is_scheduled(real_model, thorough):
    arguments = (real_model("smollm2-135m"), "-tp", 2, NO_PREFIX_CACHE)
    count, longest_prompt, tokens, pages = (32, 59, 20, 20) if thorough else (8, 22, 10, 5)
    prompts = [case["prompt_ids"] for case in golden.load("smollm2-135m", longest_prompt)]
    requests = mixed_requests(prompts, count, tokens)
    with Server(*arguments) as server:
        together = all_at_once(server, requests)
        assert one_by_one(server, requests[::5]) == together[::5]
        small_pool = pool_option(server, pages)
    with Server(*arguments, *small_pool, "--max-num-batched-tokens", 19, "--max-num-seqs", 16) as server:
        assert all_at_once(server, requests) == together
        assert server.scheduler()["preemptions"] > 0


def steps_for(server, prompts, **fields):
    server.wait_until_idle()
    before = server.scheduler()["steps"]
    server.complete(prompts, **fields)
    return server.scheduler()["steps"] - before


def test_the_limits_shape_the_steps(tiny_model):
    limits = ("--max-num-seqs", 4, "--max-num-batched-tokens", 10)
    with Server(tiny_model(), NO_PREFIX_CACHE, *limits) as server:
        assert 20 <= steps_for(server, [7] * 200, max_tokens=1) <= 22
        assert 30 <= steps_for(server, [[7]] * 4, max_tokens=30) <= 36
        assert 60 <= steps_for(server, [[7]] * 8, max_tokens=30) <= 72


def test_the_context_is_fitted_to_the_pool_and_a_larger_prompt_stops_nobody(server, tiny_model):
    with Server(tiny_model(), "-tp", 2, *pool_option(server, 8)) as small:
        context = small.get("/v1/models")["data"][0]["max_model_len"]
        assert 7 * PAGE_TOKENS <= context <= 8 * PAGE_TOKENS
        assert any("context" in line and str(context) in line for line in small.log.splitlines())
        status, text = small.request("POST", "/v1/completions", {"prompt": [7] * 300})
        assert status == 400 and str(context) in text
        filling = small.complete([[7] * 100, [8] * 100], max_tokens=None)
        assert [len(choice["token_ids"]) for choice in filling] == [context - 100] * 2


ENDLESS = 200_000  # tokens: many minutes of work


@pytest.fixture
def long_context(edited_model):
    model = edited_model("wide-heads", max_position_embeddings=ENDLESS + PAGE_TOKENS)
    with Server(model, "--max-num-seqs", 2) as running:
        yield running


@contextlib.contextmanager
def endless_request(server, **fields):
    """A request whose client leaves at the end of the block."""
    body = {"prompt": [7], "max_tokens": ENDLESS, "ignore_eos": True} | fields
    with contextlib.closing(server.send("POST", "/v1/completions", body)):
        yield


def wait_for_counts(server, running, waiting):
    def reached():
        counts = server.scheduler()
        return (counts["running"], counts["waiting"]) == (running, waiting)

    wait_until(reached, f"{running} running and {waiting} waiting", 20)


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
def test_requests_join_a_running_batch_and_leave_with_their_clients(long_context, stream):
    server = long_context
    alone = server.complete("Hello")
    with endless_request(server, stream=stream):
        wait_for_counts(server, 1, 0)
        assert server.complete("Hello") == alone
        with endless_request(server, stream=stream, n=3):
            wait_for_counts(server, 2, 2)
        wait_for_counts(server, 1, 0)
    wait_for_counts(server, 0, 0)
    server.wait_until_idle()
    assert server.complete("Hello") == alone
