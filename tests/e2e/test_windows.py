"""Sliding layers free the KV pages behind their windows, and no answer changes by a bit.

test_families.py holds these models against transformers. Here the reference is one sequence at a time in a
large pool with no prefix cache.
"""

import functools
import json
import os
import random
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cuda_harness
import family_models
from family_models import VOCABULARY, Model, shape
from serving import Command, Server, wait_until

CONTEXT = 4096
HEAD_SIZE = 64
CONFIGS = {
    "sliding": shape("MistralForCausalLM", "mistral", 48, 2, 1, 64, sliding_window=64),
    # Two full layers and four sliding ones: three page tables, and on two stages a full layer in each.
    "mixed": shape(
        "Gemma3ForCausalLM", "gemma3_text", 48, 2, 1, 64, layers=6,
        sliding_window=40, sliding_window_pattern=3,
    ),
    # As in Gemma 4, the full layers have another shape of head, and take half as much for a token.
    "two-sizes": shape(
        "Gemma3ForCausalLM", "gemma3_text", 48, 4, 4, 64, layers=6,
        sliding_window=40, sliding_window_pattern=3,
        per_layer_config={layer: {"head_dim": 128, "num_key_value_heads": 1} for layer in "25"},
    ),
}  # fmt: skip
ALONE = ("--no-enable-prefix-caching", "--max-num-seqs", 1, "--threads", 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @functools.cache
    def write(name):
        config = CONFIGS[name] | {"head_dim": HEAD_SIZE, "max_position_embeddings": CONTEXT}
        return family_models.write_model(tmp_path_factory.mktemp(name), Model(config))

    return write


def pool_of(name, tokens, stages=1):
    """The option for a pool that holds so many tokens in every layer, with K and V in 16 bits."""
    config = {"head_dim": HEAD_SIZE} | CONFIGS[name]
    layers = [family_models.layer_config(config, index) for index in range(config["num_hidden_layers"])]
    elements = sum(2 * layer["num_key_value_heads"] * layer["head_dim"] for layer in layers)
    return "--kv-cache-memory-bytes", tokens * elements * 2 // stages, "-dcp", 1


def tokens(seed, count):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


def cached_tokens(server, prompt):
    usage = server.post("/v1/completions", {"prompt": prompt, "max_tokens": 1})["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def all_at_once(server, requests):
    with ThreadPoolExecutor(len(requests)) as clients:
        return list(clients.map(lambda request: server.complete(**request), requests))


def test_a_prompt_of_3000_tokens_is_read_in_a_pool_of_1024_and_found_again(folder):
    prompt = tokens(0, 3000)
    with Server(folder("sliding"), *ALONE) as large:
        assert large.scheduler()["kv_pages"] * 16 > CONTEXT
        expected = large.complete(prompt)
        expected_scores = large.complete(prompt, echo=True, max_tokens=1, logprobs=1)
    with Server(folder("sliding"), *pool_of("sliding", 1024), "--max-num-batched-tokens", 2048) as small:
        assert small.scheduler()["kv_pages"] * 16 == 1024
        assert f"whole context of {CONTEXT} tokens fits" in small.log and "holds 1024, and more" in small.log
        assert small.complete(prompt) == expected
        assert cached_tokens(small, prompt) == 2992
        assert small.complete(prompt) == expected
        # The pool still has the window before this parting, but not the one before an early parting.
        assert cached_tokens(small, prompt[:2800] + tokens(1, 20)) == 2800
        assert cached_tokens(small, prompt[:1000] + tokens(1, 20)) == 0
        assert small.complete(prompt, echo=True, max_tokens=1, logprobs=1) == expected_scores
        small.wait_until_idle()


# Prompts that part at different places, with choices and beams that outgrow the window.
SHARED = tokens(2, 400)
REQUESTS = [
    {"prompt": SHARED[: 50 * index] + tokens(index, 7 + 11 * index), "max_tokens": 70} | extra
    for index, extra in enumerate(
        [
            {"use_beam_search": True, "n": 3, "logprobs": None},
            {"temperature": 1, "seed": 1, "n": 3},
            {},
            {"use_beam_search": True, "n": 2, "logprobs": None},
            {"temperature": 1, "seed": 2, "n": 4},
            {},
            {"max_tokens": 200},
            {"temperature": 1, "seed": 3, "n": 2},
        ]
    )
]


@pytest.fixture(scope="module")
def expected(folder):
    @functools.cache
    def answers(name):
        with Server(folder(name), *ALONE, "--deterministic") as server:
            return [server.complete(**request) for request in REQUESTS]

    return answers


@pytest.mark.parametrize(
    ("name", "shards", "stages", "pool"),
    [("sliding", 1, 2, 320), ("mixed", 2, 1, 400), ("mixed", 1, 2, 400), ("two-sizes", 1, 1, 400)],
)
def test_forks_and_preemption_in_a_pool_shorter_than_one_sequence(
    folder, expected, name, shards, stages, pool
):
    options = ("-tp", shards, "-pp", stages, "--deterministic", "--threads", 1, *pool_of(name, pool, stages))
    with Server(folder(name), *options) as server:
        assert server.scheduler()["kv_pages"] * 16 == pool
        for _ in range(2):
            assert all_at_once(server, REQUESTS) == expected(name)
        assert server.scheduler()["preemptions"] > 0
        server.wait_until_idle()


def test_a_sequence_longer_than_the_pool_outlives_its_shards(folder):
    request = {"prompt": tokens(3, 900), "max_tokens": 1500, "logprobs": 0}
    with Server(folder("mixed"), "--threads", 1, *pool_of("mixed", 1024)) as server:
        expected = server.complete(**request)
        before = server.scheduler()["steps"]
        pid = server.shards()[0]["pid"]

        def has_outgrown_the_pool():
            """The shard runs only for moments, so the sequence cannot end before the test has looked."""
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.005)
            os.kill(pid, signal.SIGSTOP)
            return server.scheduler()["steps"] > before + 200

        with ThreadPoolExecutor(1) as client:
            reply = client.submit(server.complete, **request)
            wait_until(has_outgrown_the_pool, "the sequence to outgrow the pool")
            os.kill(pid, signal.SIGKILL)
            assert reply.result() == expected
        assert server.get("/cluster")["replayed_sequences"] == 1


def test_the_context_is_what_the_full_layers_can_hold_beside_the_windows(folder):
    # 64 pages for each of three tables. A window takes 3 behind a row, the row's own, and 8 for a chunk.
    longest = (3 * 64 - 2 * 12) * 16
    options = (folder("mixed"), "--device", "cpu", *pool_of("mixed", 1024))
    with Server(*options) as server:
        assert server.get("/v1/models")["data"][0]["max_model_len"] == longest
        assert len(server.complete(tokens(4, longest - 2), max_tokens=2)[0]["token_ids"]) == 2
    refusal = Command("serve", *options, "--port", 0, "--max-model-len", longest + 1).refusal()
    assert f"holds {longest} tokens" in refusal


@cuda_harness.needs_harness
@pytest.mark.parametrize("name", ["sliding", "two-sizes"])
def test_on_the_tensor_cores_and_in_the_graphs_of_the_cuda_harness(folder, name):
    """The reference keeps every page: with so short a context, groups would save nothing."""
    prompt = tokens(5, 150)
    requests = [{"prompt": prompt, "max_tokens": 4}, {"prompt": prompt[:135], "max_tokens": 3, "n": 2}]
    options = ("--dtype", "float16", "--max-num-seqs", 2)

    def answers(server):
        return [server.complete(**request, temperature=1, seed=1) for request in requests]

    with cuda_harness.serve(folder(name), *options, "--max-model-len", 160) as server:
        assert "sliding window" not in server.log
        expected = answers(server)
    with cuda_harness.serve(folder(name), *options, *pool_of(name, 256)) as server:
        assert server.get("/v1/models")["data"][0]["max_model_len"] > 256
        assert answers(server) == expected
        assert "a graph launch" in cuda_harness.events(server.log)
        assert "has replaced" not in server.log


def test_plan_gives_gemma_3_27b_the_tokens_that_its_windows_allow():
    if not os.environ.get("TRIREME_TEST_DATA"):
        reason = "gemma-3-27b is NOT planned: set TRIREME_TEST_DATA to a folder with model-configs/"
        warnings.warn(reason, stacklevel=1)
        pytest.skip(reason)
    model = Path(os.environ["TRIREME_TEST_DATA"], "model-configs/google--gemma-3-27b-it")

    def plan(length, *layout):
        options = ("--json", "--devices", "2xh100", "--sequence-length", length, *layout)
        (only,) = json.loads(Command("plan", model, *options).result())["layouts"]
        assert only["fits"]
        return only["kv_tokens"], sum(shard["kv_bytes"] for shard in only["shards"]) // only["dp"]

    layer_bytes = 2 * 16 * 128 * 2  # a token's K and V in 16 heads of 128
    for length, layout, least_share in [
        (131072, ("-tp", 1, "-pp", 1), 0.99),
        (131072, ("-tp", 2), 0.99),
        (131072, ("-pp", 2), 0.8),
        (1024, ("-tp", 2), 0.95),
    ]:
        kv_tokens, kv_bytes = plan(length, *layout)
        # 10 full layers, and 52 with a window of 1,024.
        sequence_bytes = (10 * length + 52 * 1024) * layer_bytes
        assert least_share <= kv_tokens / length * sequence_bytes / kv_bytes <= 1, (length, layout)
