"""Temperature, top-k, top-p, seeds and `n`, with the vocabulary split over two shards."""

import collections
import math

import pytest

import golden

PROMPT = [84]  # one token, because thousands of draws each compute it


def tokens(server, **fields):
    return [choice["token_ids"] for choice in server.complete(PROMPT, **fields)]


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 1e-40}, {"temperature": 1, "top_p": 1e-4}, {"temperature": 2, "top_k": 1}],
    ids=str,
)
def test_settings_that_leave_one_token_are_greedy(server, fields):
    assert tokens(server, **fields) == tokens(server)


@pytest.mark.parametrize("top_k", [-1, 0, 100_000])
def test_top_k_can_cut_nothing(server, top_k):
    assert tokens(server, temperature=1, seed=1, top_k=top_k) == tokens(server, temperature=1, seed=1)


def test_seeds_repeat_and_keep_all_their_bits(server):
    seeds = [0, 1, -1, 2**53, 2**53 + 1, 2**63 - 1]
    answers = [tokens(server, temperature=1, seed=seed) for seed in seeds]
    assert answers == [tokens(server, temperature=1, seed=seed) for seed in seeds]
    assert len(set(map(str, answers))) == len(seeds)


def test_requests_without_a_seed_differ(server):
    assert tokens(server, temperature=1) != tokens(server, temperature=1)


def test_choices_differ_repeat_and_each_finish_once(server):
    fields = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "n": 4, "seed": 5}
    fields |= {"temperature": 1, "max_tokens": 16, "extra_body": {"ignore_eos": True}}
    plain = server.client.chat.completions.create(**fields)
    texts = {choice.index: choice.message.content for choice in plain.choices}
    assert list(texts) == [0, 1, 2, 3] and len(set(texts.values())) == 4
    assert plain.usage.completion_tokens == 4 * 16
    assert plain.usage.prompt_tokens == server.post("/tokenize", {"messages": fields["messages"]})["count"]

    streamed, finished = collections.defaultdict(str), []
    for chunk in server.client.chat.completions.create(stream=True, **fields):
        for choice in chunk.choices:
            assert choice.index not in finished
            streamed[choice.index] += choice.delta.content or ""
            finished += [choice.index] if choice.finish_reason else []
    assert streamed == texts and sorted(finished) == [0, 1, 2, 3]


def test_logprobs_are_those_before_temperature_and_cuts(server):
    (greedy,) = server.complete(PROMPT, max_tokens=1, logprobs=20)
    (sampled,) = server.complete(PROMPT, max_tokens=1, logprobs=20, temperature=1.7, top_k=5, seed=3)
    (top,) = golden.top_logprobs(greedy)
    assert len(top) == 20
    assert golden.top_logprobs(sampled) == [top]
    assert sampled["logprobs"]["token_logprobs"] == [top[sampled["token_ids"][0]]]


def expected_shares(logprobs, temperature, top_k, top_p):
    ranked = sorted(logprobs, key=logprobs.get, reverse=True)[:top_k]
    weights = {token: math.exp(logprobs[token] / temperature) for token in ranked}
    kept = {}
    for token, weight in weights.items():
        if sum(kept.values()) < top_p * sum(weights.values()):
            kept[token] = weight
    return {token: weight / sum(kept.values()) for token, weight in kept.items()}


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, 8, 1), (0.5, 6, 1), (2, 20, 0.5)])
def test_samples_follow_the_distribution(server, temperature, top_k, top_p):
    (logprobs,) = golden.top_logprobs(server.complete(PROMPT, max_tokens=1, logprobs=20)[0])
    shares = expected_shares(logprobs, temperature, top_k, top_p)
    fields = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "max_tokens": 1, "n": 50}
    counts = collections.Counter(
        token for seed in range(30) for (token,) in tokens(server, seed=seed, **fields)
    )

    assert len(shares) > 2 and set(counts) <= set(shares)
    draws = counts.total()
    for token, share in shares.items():
        assert abs(counts[token] - draws * share) <= 4 * math.sqrt(draws * share * (1 - share))
