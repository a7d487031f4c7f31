"""-dcp and sparse attention in the CUDA harness, against transformers and against the CPU."""

import functools
import itertools
import json

import pytest

import cuda_harness
import golden
from cuda_harness import events, planted, serve
from large_families import SPARSE, write_model
from test_cuda import GRAPH
from test_cuda_large_families import CACHED, FEW_ROWS, FLOAT16
from test_cuda_latent import FP8_CACHE, SHORT, best_logprobs, on_the_cpu
from test_cuda_start_check import replaced
from test_families import FLOAT32
from test_teams import team_of

pytestmark = cuda_harness.needs_harness

ALL_TO_ALL = "grouped sends"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: write_model(tmp_path_factory.mktemp(name), name))


def assert_matches(folder, name, layout, longest, **settings):
    """`layout` starts with -tp and -dcp."""
    with serve(folder(name), *layout, *FLOAT32, *FEW_ROWS, **settings) as server:
        assert team_of(server) == layout[3] and replaced(server) == []
        golden.assert_matches_in_float32(server, name, longest)
        if settings.get("devices") != 1:
            assert GRAPH in events(server.log) and (ALL_TO_ALL in events(server.log)) == (layout[3] > 1)


# Between them: teams that cut through groups of heads, sinks and windows, two teams in a stage, a member that
# has no head, a selection and streams that cross stages, and exchanges through the host.
@pytest.mark.parametrize(
    ("name", "layout", "settings"),
    [
        ("gpt-oss", ("-tp", 3, "-dcp", 3), {"start_check": 1}),
        ("minimax-m2", ("-tp", 4, "-dcp", 2), {}),
        ("deepseek-v3.2", ("-tp", 3, "-dcp", 3, "-ep"), {"capability": 9}),
        ("glm-5", ("-tp", 2, "-dcp", 2, "-pp", 2), {}),
        ("deepseek-v4", ("-tp", 3, "-dcp", 3, "-ep"), {"start_check": 1}),
        ("deepseek-v4", ("-tp", 2, "-dcp", 2, "-pp", 2), {"devices": 1}),
    ],
    ids=str,
)
def test_against_transformers(folder, name, layout, settings):
    assert_matches(folder, name, layout, CACHED, **settings)


@pytest.mark.parametrize("name", ["deepseek-v3", *SPARSE])
def test_every_layout_of_the_deepseek_class(folder, thorough, name):
    if not thorough:
        pytest.skip("--thorough runs it")
    for shards, stages, experts in itertools.product((1, 2, 3), (1, 2), ((), ("-ep",))):
        for team in {1, shards}:
            layout = ("-tp", shards, "-dcp", team, "-pp", stages, *experts)
            assert_matches(folder, name, layout, CACHED, devices=6)


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v4"])
def test_deterministic_bits_in_any_batch_and_from_the_prefix_cache(folder, name):
    with serve(folder(name), "-tp", 2, "-dcp", 2, *FLOAT16, *FEW_ROWS, "--deterministic") as server:
        together = server.complete(SHORT, max_tokens=3)
        for prompt, choice in zip(SHORT, together, strict=True):
            assert server.complete(prompt, max_tokens=3)[0]["logprobs"] == choice["logprobs"]
        assert server.cached_tokens() >= 32


# The published sizes of a head, with no choice that rounding to 16 bits could turn: GLM's only layer is dense,
# V4's experts are chosen by token, and the indexers select all but the last few tokens' entries.
INDEXER = {"index_head_dim": 128, "index_n_heads": 4}
REAL_HEADS = {
    "glm-5": INDEXER
    | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "qk_head_dim": 256, "v_head_dim": 256}
    | {"num_hidden_layers": 1, "indexer_types": ["full"], "mlp_layer_types": ["dense"], "index_topk": 64},
    "deepseek-v4": INDEXER
    | {"head_dim": 512, "qk_rope_head_dim": 64, "num_hidden_layers": 2, "compress_ratios": [4, 128, 0], "index_topk": 15},
}  # fmt: skip


@pytest.fixture(scope="module")
def real_heads(tmp_path_factory):
    @functools.cache
    def write(name):
        path = write_model(tmp_path_factory.mktemp(name), name) / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | REAL_HEADS[name]))
        return path.parent

    return write


DUMMY = ("--load-format", "dummy")


@pytest.mark.parametrize(
    ("name", "layout", "cache"), [("glm-5", ("-tp", 2), ()), ("deepseek-v4", (), FP8_CACHE)], ids=str
)
def test_heads_of_real_sizes_on_the_tensor_cores(real_heads, name, layout, cache):
    model = real_heads(name)
    with serve(model, *DUMMY, *layout, *cache, *FLOAT16, *FEW_ROWS, start_check=1, capability=9) as server:
        assert replaced(server) == []
        assert best_logprobs(server, SHORT) == on_the_cpu(model, SHORT, *DUMMY, *cache)
        assert GRAPH in events(server.log)


@pytest.mark.parametrize(
    ("fault", "variant"),
    [
        ("indexer_scores", "the indexer's scores"),
        ("sparse_attention", "sparse attention"),
        ("head_product", "the per-head product"),
    ],
)
def test_a_wrong_kernel_gives_way(real_heads, fault, variant):
    model = real_heads("glm-5")
    with serve(model, *DUMMY, *FLOAT16, *FEW_ROWS, plugin=planted(fault), start_check=1) as server:
        assert replaced(server) == [variant]
        assert best_logprobs(server, SHORT) == on_the_cpu(model, SHORT, *DUMMY)
