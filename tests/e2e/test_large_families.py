"""The large families against transformers, on each kind of split and in both layouts of their tensors."""

import functools

import numpy as np
import pytest

import family_models
import golden
import large_families
from large_families import CONFIGS
from serving import Command, Server
from task_helpers import refusal
from test_families import FLOAT32, SMALL, servers

PROMPTS = family_models.Model({}).prompts()
# Prompts are then cut into chunks that end anywhere in a page and in a window.
CHUNKS = ("--max-num-batched-tokens", 37)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(
        lambda name, layout="published": large_families.write_model(
            tmp_path_factory.mktemp(name), name, layout
        )
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_the_published_layout_on_one_and_three_shards(folder, name):
    with servers(folder(name), ("--threads", 2), ("-tp", 3, *CHUNKS), options=FLOAT32) as running:
        for server in running:
            golden.assert_matches_in_float32(server, name)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_saved_layout_on_two_stages_of_two_shards(folder, thorough, name):
    layouts = [("-tp", 2, "-pp", 2, *CHUNKS), *([("-tp", 2), ("-pp", 2)] if thorough else [])]
    with servers(folder(name, "saved"), *layouts, options=FLOAT32) as running:
        for server in running:
            golden.assert_matches_in_float32(server, name)


def weights_of(server):
    return server.get("/cluster")["model"]["weights"]


# Between them: biases that count once, latent and shared experts, outputs that are normed apart,
# a scaled input, norms across heads, latent attention, and a shard that has no expert.
@pytest.mark.parametrize("name", ["gpt-oss", "nemotron-h", "gemma4-moe", "llama4", "minimax-m2", "kimi-k2.5"])
def test_whole_experts_give_the_bits_and_the_hash_of_any_other_layout(folder, name):
    whole = ("-tp", 3, "--enable-expert-parallel", "--tensor-split", "9,1,6")
    layouts = [CHUNKS, ("-tp", 2), whole]
    with servers(folder(name), *layouts, options=(*FLOAT32, "--deterministic")) as (alone, *others):
        golden.assert_matches_in_float32(others[1], name, longest_prompt=65)
        for server in others:
            assert server.complete(PROMPTS[:4]) == alone.complete(PROMPTS[:4])
            assert weights_of(server) == weights_of(alone)


@pytest.mark.parametrize(
    ("name", "flags", "is_even"),
    [("qwen3-next", (), True), ("qwen3-vl-moe", (), False), ("gpt-oss", ("-ep",), True)],
    ids=str,
)
def test_experts_are_whole_if_asked_or_if_many_and_narrow(folder, name, flags, is_even):
    """Split, Qwen3-Next's experts would all lie on one shard, and most of the others' would."""
    with Server(folder(name), "-tp", 2, *flags, *FLOAT32, *SMALL) as server:
        golden.assert_matches_in_float32(server, name, longest_prompt=33)
        assert ("whole experts" in server.log) == is_even


@pytest.mark.parametrize(
    "name", ["llama4", "mimo-v2-flash", "glm4-moe", "deepseek-v3", "glm-5", "deepseek-v4"]
)
def test_a_request_has_the_same_bits_in_any_batch_and_from_the_prefix_cache(folder, name):
    with servers(folder(name), ("--threads", 3), CHUNKS) as (together, chunked):
        expected = [choice["logprobs"] for choice in together.complete(PROMPTS)]
        for _ in range(2):
            assert [chunked.complete(prompt)[0]["logprobs"] for prompt in PROMPTS] == expected
        assert chunked.cached_tokens() > 300


@pytest.mark.parametrize(
    "name", ["qwen3.5-moe", "nemotron-h", "gpt-oss", "mimo-v2-flash", "deepseek-v3", "deepseek-v4"]
)
def test_weights_may_be_quantized_at_load_or_random(folder, name):
    (case,) = golden.load(name, part=slice(2, 3))
    layouts = [("-q", "int8", "-tp", 3), ("--load-format", "dummy", "-q", "int4", "--kv-cache-dtype", "fp8")]
    with servers(folder(name), *layouts) as (rounded, random):
        (top,) = golden.top_logprobs(rounded.complete(case["prompt_ids"], max_tokens=1, logprobs=20)[0])
        token, logprob = case["steps"][0][0]
        assert 0 < abs(top[token] - logprob) < 0.3
        assert np.isfinite(random.complete(case["prompt_ids"])[0]["logprobs"]["token_logprobs"]).all()


@pytest.mark.parametrize("name", ["gemma4", "llama4", "mistral3", "kimi-k2.5"])
def test_a_model_whose_tower_does_not_run_refuses_an_image_by_name(folder, name):
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with Server(folder(name), *SMALL) as server:
        message = refusal(server, "/v1/chat/completions", {"messages": [{"role": "user", "content": [part]}]})
    assert "image" in message and "only text" in message


def test_a_table_of_experts_that_names_one_too_many_is_refused(tmp_path):
    tensors = large_families.published_tensors("deepseek-v4")
    tensors["layers.1.ffn.gate.tid2eid"][200, 2] = 7
    folder = large_families.write_model(tmp_path, "deepseek-v4", tensors=tensors)
    assert "tid2eid has the value 7" in Command("serve", folder, "--port", 0, "--device", "cpu").refusal()
