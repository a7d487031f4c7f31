"""The cache of latent attention: no answer changes by a bit, whatever happens to its pages.

test_large_families.py holds these models against transformers.
"""

import pytest

import golden
import large_families
from serving import Server
from test_states import all_through_a_kill
from test_windows import all_at_once, tokens

NAME = "kimi-k2.5"
VALUES_PER_TOKEN = 3 * (32 + 8)  # in each layer, the latent vector and the rotated key
# The prompts share their start, and some fork.
REQUESTS = [
    {
        "prompt": tokens(0, 40) + tokens(i, 7 * i),
        "max_tokens": 60,
        "n": 1 + i % 2,
        "seed": i,
        "temperature": 1,
    }
    for i in range(1, 17)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return large_families.write_model(tmp_path_factory.mktemp(NAME), NAME)


@pytest.mark.parametrize("kv_dtype", ["auto", "fp8"])
def test_preemption_forks_and_a_killed_shard_change_no_bit(folder, kv_dtype):
    exact = ("--deterministic", "--threads", 1, "--kv-cache-dtype", kv_dtype)
    with Server(folder, *exact, "--no-enable-prefix-caching") as alone:
        expected = [alone.complete(**request) for request in REQUESTS]
    small = ("--max-model-len", 256, "--kv-cache-memory-bytes", 1000 * VALUES_PER_TOKEN)
    with Server(folder, *exact, "-tp", 2, *small) as server:
        assert all_at_once(server, REQUESTS) == expected
        assert server.scheduler()["preemptions"] > 0 and server.cached_tokens() > 0
        assert all_through_a_kill(server, REQUESTS, shard=1, steps=20) == expected
        assert server.get("/cluster")["replayed_sequences"] > 0


@pytest.mark.parametrize("kernels", ["auto", "scalar"])
def test_an_fp8_cache_equals_transformers_with_that_rounding(folder, kernels):
    flags = ("--cpu-kernels", kernels) * (kernels != "auto")
    with Server(folder, "--dtype", "float32", "--kv-cache-dtype", "fp8", *flags) as server:
        golden.assert_matches_in_float32(server, f"{NAME}-fp8-cache")
