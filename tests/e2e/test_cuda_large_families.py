"""The large families in the CUDA harness, against transformers."""

import functools

import pytest

import cuda_harness
import golden
from cuda_harness import events, planted, serve
from large_families import CONFIGS, write_model
from test_cuda import GRAPH
from test_cuda_start_check import replaced
from test_families import FLOAT32
from test_large_families import PROMPTS

pytestmark = cuda_harness.needs_harness

# Longer than the models' windows, chunks and periods, and than two pages.
LONGEST = 33
CACHED = 65  # a shorter prompt leaves no state in the prefix cache
FEW_ROWS = ("--max-num-seqs", 3, "--max-num-batched-tokens", 24)
FLOAT16 = ("--dtype", "float16")

# The others have one shard. On two, Qwen3-Next takes whole experts by itself.
LAYOUTS = {
    "gpt-oss": ("-tp", 2, "--enable-expert-parallel"),
    **dict.fromkeys(("qwen3-next", "nemotron-h", "minimax-m2", "gemma4-moe", "olmo3"), ("-tp", 2)),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: write_model(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("name", CONFIGS)
def test_in_float32(folder, name):
    with serve(folder(name), *LAYOUTS.get(name, ()), *FLOAT32, *FEW_ROWS, capability=9) as server:
        golden.assert_matches_in_float32(server, name, LONGEST)
        assert GRAPH in events(server.log)


def test_a_hybrid_on_two_stages_and_from_the_prefix_cache(folder):
    """The first stage has no KV pool, with which the start-up check must compare its graphs."""
    with serve(folder("qwen3.5-moe"), "-pp", 2, *FLOAT32, *FEW_ROWS, start_check=1) as server:
        for _ in range(2):
            golden.assert_matches_in_float32(server, "qwen3.5-moe", CACHED, part=slice(3, 4))
        assert server.cached_tokens() == 48 and replaced(server) == []


@pytest.mark.parametrize("name", ["qwen3.5", "mimo-v2-flash", "gemma4", "gpt-oss"])
def test_in_float16_on_the_tensor_cores(folder, name):
    with serve(folder(name), *FLOAT16, *FEW_ROWS, start_check=1) as server:
        assert replaced(server) == []
        golden.assert_close_in_default_dtype(server, name, LONGEST)


def test_a_shard_may_have_no_recurrent_heads(folder):
    with serve(folder("qwen3.5"), "-tp", 3, *FLOAT16, *FEW_ROWS) as server:
        golden.assert_close_in_default_dtype(server, "qwen3.5", 17)


def test_a_wrong_chunked_form_gives_way(folder):
    with serve(
        folder("qwen3.5"), *FLOAT16, *FEW_ROWS, plugin=planted("chunked_recurrence"), start_check=1
    ) as server:
        assert replaced(server) == ["chunked recurrence"]
        golden.assert_close_in_default_dtype(server, "qwen3.5", 17)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_deterministic_bits_in_any_batch_and_from_the_prefix_cache(folder, name):
    prompts = [prompt for prompt in PROMPTS if len(prompt) in (15, CACHED)]
    with serve(folder(name), *FLOAT16, *FEW_ROWS, "--deterministic") as server:
        together = server.complete(prompts, max_tokens=3)
        for prompt, choice in zip(prompts, together, strict=True):
            assert server.complete(prompt, max_tokens=3)[0]["logprobs"] == choice["logprobs"]
        assert server.cached_tokens() >= 48
