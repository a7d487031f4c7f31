"""-dcp and sparse attention in the CUDA harness, against transformers and against the CPU."""

import functools
import itertools
import re

import pytest

import cuda_harness
import golden
import tiny_models
from cuda_harness import events, planted, serve
from large_families import CONFIGS, SPARSE, latent_sizes, published_tensors, random_tensor, write_model
from test_cuda import GRAPH
from test_cuda_large_families import CACHED, FEW_ROWS, FLOAT16, LONGEST
from test_cuda_latent import FP8_CACHE, LONG, LONG_STEPS, SHORT, best_logprobs, on_the_cpu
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
def test_against_transformers(folder, thorough, name, layout, settings):
    """GLM's indexer leaves entries out only in the longer prompts."""
    assert_matches(folder, name, layout, CACHED if thorough or name == "glm-5" else LONGEST, **settings)


@pytest.mark.parametrize("name", ["deepseek-v3", *SPARSE])
def test_every_layout_of_the_deepseek_class(folder, thorough, name):
    if not thorough:
        pytest.skip("--thorough runs it")
    for shards, stages, experts in itertools.product((1, 2, 3), (1, 2), ((), ("-ep",))):
        for team in {1, shards}:
            layout = ("-tp", shards, "-dcp", team, "-pp", stages, *experts)
            assert_matches(folder, name, layout, CACHED, devices=6)


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3.2", "deepseek-v4"])
def test_a_long_run_gathers_its_pages(folder, thorough, name):
    if not thorough:
        pytest.skip("--thorough runs it")
    with serve(folder(name), "-tp", 2, "-dcp", 2, *FLOAT32, *LONG_STEPS) as server:
        assert best_logprobs(server, LONG) == on_the_cpu(folder(name), LONG)


def test_deterministic_bits_in_any_batch_and_from_the_prefix_cache(folder):
    with serve(folder("deepseek-v4"), "-tp", 2, "-dcp", 2, *FLOAT16, *FEW_ROWS, "--deterministic") as server:
        together = server.complete(SHORT, max_tokens=3)
        for prompt, choice in zip(SHORT, together, strict=True):
            assert server.complete(prompt, max_tokens=3)[0]["logprobs"] == choice["logprobs"]
        assert server.cached_tokens() >= 32


# The published sizes of a head, in the first layers. Rounding to 16 bits can send no token to another expert
# there, and the indexers leave out only a few entries. Each has a config, and the sizes that take the place
# of others in the tensors whose names have some text.
REAL_HEADS = {
    "glm-5": (
        latent_sizes(40, 512, 192, 64, 256) | {
            "num_hidden_layers": 1, "indexer_types": ["full"], "mlp_layer_types": ["dense"],
            "index_head_dim": 128, "index_topk": 62,
        },
        {"kv_": {32: 512, 40: 576, 280: 2240}, "_proj": {160: 1280}, "indexer": {16: 128, 512: 4096}},
    ),
    "deepseek-v4": (
        {"num_hidden_layers": 2, "head_dim": 512, "index_head_dim": 128, "index_topk": 15},
        {"attn.": {40: 512, 80: 1024, 120: 1536, 240: 3072}, "indexer": {16: 128, 32: 256, 384: 3072}},
    ),
}  # fmt: skip


def with_real_heads(folder, model):
    changes, larger = REAL_HEADS[model]
    tensors = {}
    for name, values in published_tensors(model).items():
        layer = re.search(r"layers\.(\d+)", name)
        if layer and int(layer[1]) >= changes["num_hidden_layers"]:
            continue
        sizes = {old: new for text, pairs in larger.items() if text in name for old, new in pairs.items()}
        tensors[name] = random_tensor(model, name, [sizes.get(size, size) for size in values.shape])
    return tiny_models.write_model(folder, tiny_models.Recipe(CONFIGS[model] | changes, "BF16"), tensors)


@pytest.fixture(scope="module")
def real_heads(tmp_path_factory):
    return functools.cache(lambda name: with_real_heads(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize(
    ("name", "layout", "cache"), [("glm-5", ("-tp", 2), ()), ("deepseek-v4", (), FP8_CACHE)], ids=str
)
def test_heads_of_real_sizes_on_the_tensor_cores(real_heads, name, layout, cache):
    model = real_heads(name)
    with serve(model, *layout, *cache, *FLOAT16, *FEW_ROWS, start_check=1, capability=9) as server:
        assert replaced(server) == []
        assert best_logprobs(server, SHORT) == on_the_cpu(model, SHORT, *cache)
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
    with serve(model, *FLOAT16, *FEW_ROWS, plugin=planted(fault), start_check=1) as server:
        assert replaced(server) == [variant]
        assert best_logprobs(server, SHORT) == on_the_cpu(model, SHORT)
