"""Penalties, biases, stop tokens, beams and prompt logprobs against transformers, however they are scheduled.

tests/reference/make_sampling_golden.py wrote the answers.
"""

import collections
import json
import math
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuda_harness
import golden
import tiny_models
import traffic
from serving import ROOT, Server

PROMPTS = {len(prompt): prompt for prompt in tiny_models.token_prompts()}
CASES = collections.defaultdict(list)
for line in map(json.loads, (ROOT / "tests/reference/golden/sampling.jsonl").read_text().splitlines()):
    CASES[line["kind"]].append(line)
PATTERN = r"([a-f]{2}[0-9]{3}-){8}"
for seed, length in enumerate((3, 17, 47)):
    sampled = {"temperature": seed, "seed": seed, "frequency_penalty": 1, "max_tokens": 60}
    CASES["masks"].append(
        {"kind": "masks", "prompt_length": length, "fields": sampled | {"guided_regex": PATTERN}}
    )
REPEATABLE = CASES["greedy"] + CASES["masks"] + CASES["beams"] + CASES["scores"]
FLOAT32 = ("--dtype", "float32")
PAGE_BYTES = 2 * 2 * 16 * 3 * 64 * 4  # layers, K and V, tokens, KV heads, head size, float32


@pytest.fixture(scope="module")
def servers(tiny_model):
    with Server(tiny_model(), *FLOAT32) as one, Server(tiny_model(), *FLOAT32, "-tp", 3) as three:
        yield {1: one, 3: three}


def ask(server, case):
    fields = {"echo": True, "max_tokens": 0} if case["kind"] == "scores" else case["fields"]
    return server.complete(PROMPTS[case["prompt_length"]], ignore_eos=False, logprobs=2, **fields)


def ask_all(server, cases):
    with ThreadPoolExecutor(len(cases)) as clients:
        return list(clients.map(lambda case: ask(server, case), cases))


def close_to(expected):
    return pytest.approx(expected, abs=golden.FLOAT32_TOLERANCE)


def assert_right(case, choices):
    logprobs = [choice["logprobs"]["token_logprobs"] for choice in choices]
    tokens = [choice["token_ids"] for choice in choices]
    if case["kind"] == "masks":
        assert re.fullmatch(PATTERN, choices[0]["text"])
    elif case["kind"] == "scores":
        assert logprobs[0][0] is None and logprobs[0][1:] == close_to(case["logprobs"])
    elif case["kind"] == "greedy":
        assert tokens == [case["tokens"]], case["fields"]
        assert logprobs[0] == close_to(case["logprobs"])
    else:
        assert tokens == case["beams"], case["fields"]
        scores = [sum(beam) / len(beam) ** case["fields"]["length_penalty"] for beam in logprobs]
        assert scores == pytest.approx(case["scores"], rel=1e-4, abs=1e-4)
    if case["kind"] in ("greedy", "beams"):
        ends = {tiny_models.EOS, *case["fields"].get("stop_token_ids", [])}
        reasons = ["stop" if beam[-1] in ends else "length" for beam in tokens]
        assert [choice["finish_reason"] for choice in choices] == reasons


def assert_all_right(server, cases):
    answers = ask_all(server, cases)
    for case, choices in zip(cases, answers, strict=True):
        assert_right(case, choices)
    server.wait_until_idle()
    return answers


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("kind", ["greedy", "beams", "scores"])
def test_answers_are_those_of_transformers(servers, kind, shards):
    assert_all_right(servers[shards], CASES[kind])


@pytest.mark.parametrize(
    ("caching", "first"), [("--enable-prefix-caching", 0), ("--no-enable-prefix-caching", 1)]
)
def test_chunks_preemption_and_the_cache_change_no_bit(servers, tiny_model, caching, first):
    cases = REPEATABLE[first::3] + CASES["scores"]
    limits = ("--max-num-seqs", 7, "--max-num-batched-tokens", 23, "--kv-cache-memory-bytes", 10 * PAGE_BYTES)
    with Server(tiny_model(), *FLOAT32, caching, *limits) as squeezed:
        assert ask_all(squeezed, cases) == ask_all(servers[1], cases)
        assert squeezed.scheduler()["preemptions"] > 0
        squeezed.complete(PROMPTS[47], max_tokens=1)
        before = squeezed.cached_tokens()
        squeezed.complete(PROMPTS[47], max_tokens=1)
        assert squeezed.cached_tokens() - before == (0 if "--no-" in caching else 32)
        squeezed.wait_until_idle()


def test_pipeline_stages_and_a_lost_shard_change_no_bit(servers, tiny_model):
    cases = REPEATABLE[2::6] + CASES["masks"]
    expected = [ask(servers[1], case) for case in cases]
    recovered = threading.Event()

    def repeat(case, answer):
        while not recovered.is_set():
            assert ask(server, case) == answer

    with Server(tiny_model(), *FLOAT32, "-pp", 2) as server, ThreadPoolExecutor(len(cases)) as pool:
        clients = [pool.submit(repeat, *pair) for pair in zip(cases, expected, strict=True)]
        try:
            before = traffic.wait_for_steps(server, 30)
            os.kill(server.shards()[1]["pid"], signal.SIGKILL)
            traffic.wait_for_restart(server, before)
        finally:
            recovered.set()
        for client in clients:
            client.result()


@cuda_harness.needs_harness
def test_cuda_gives_the_same_answers(servers, tiny_model):
    short = [case for case in REPEATABLE if case["prompt_length"] == 17][1::2]
    with cuda_harness.serve(tiny_model(), *FLOAT32, "-tp", 2) as server:
        *_, (masked,) = assert_all_right(server, [CASES["beams"][3], *short, CASES["masks"][2]])
        assert masked["token_ids"] == ask(servers[1], CASES["masks"][2])[0]["token_ids"]
        assert "a graph launch" in cuda_harness.events(server.log)


def chi_square_limit(freedom):
    """The 99.9th percentile, by Wilson and Hilferty's approximation."""
    return freedom * (1 - 2 / (9 * freedom) + 3.0902 * math.sqrt(2 / (9 * freedom))) ** 3


@pytest.mark.long
@pytest.mark.parametrize("case", CASES["shares"], ids=lambda case: ",".join(list(case["fields"])[1:]))
def test_frequencies_pass_a_chi_square_test(servers, case):
    draws, shares = 1000, dict(case["shares"])
    fields = case["fields"] | {"n": draws, "seed": 11, "logprobs": None}
    for server in servers.values():
        counts = collections.Counter(
            choice["token_ids"][0] for choice in server.complete(PROMPTS[1], **fields)
        )
        assert set(counts) <= set(shares)
        # Tokens that are expected fewer than five times make one class together.
        observed, expected = collections.Counter(), collections.Counter()
        for token, share in shares.items():
            name = token if share * draws >= 5 else "rare"
            observed[name] += counts[token]
            expected[name] += share * draws
        statistic = sum((observed[name] - mean) ** 2 / mean for name, mean in expected.items())
        assert len(expected) > 2 and statistic < chi_square_limit(len(expected) - 1)


def test_choices_share_their_prompt_without_the_prefix_cache(tiny_model):
    with Server(tiny_model(), "--no-enable-prefix-caching", "--max-num-batched-tokens", 10) as server:
        for attempt in (1, 2):
            server.complete(PROMPTS[129], n=8, temperature=1, max_tokens=1)
            assert 13 * attempt <= server.scheduler()["steps"] <= 15 * attempt


def test_stop_strings_wait_for_min_tokens(reciter):
    def text(**fields):
        return reciter.complete([0], stop=["i", "T"], **fields)[0]["text"]

    assert (text(), text(min_tokens=2)) == ("H", "Hi!😀 theS")


def test_stop_strings_cut_beams(reciter):
    (choice,) = reciter.complete([0], num_beams=2, stop="STOP")
    assert (choice["text"], choice["finish_reason"]) == ("Hi!😀 the", "stop")


def test_min_tokens_gives_way_where_only_an_end_is_allowed(server):
    (choice,) = server.complete([0], allowed_token_ids=[5], stop_token_ids=[5], min_tokens=3)
    assert choice["token_ids"] == [5]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"num_beams": 20}, "too wide"),
        ({"num_beams": 2, "repetition_penalty": 1.2}, "penalty"),
        ({"num_beams": 2, "logit_bias": {"1": 1}}, "logit_bias"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused(server, fields, reason):
    status, text = server.request("POST", "/v1/completions", {"prompt": [1]} | fields)
    assert status == 400 and reason in text
