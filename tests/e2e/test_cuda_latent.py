"""Latent attention of DeepSeek's sizes in the CUDA harness, on the tensor cores, against the CPU."""

import json

import pytest

import cuda_harness
from cuda_harness import events, planted, serve
from golden import DEFAULT_DTYPE_TOLERANCE
from large_families import write_model
from serving import Server
from test_cuda import GRAPH
from test_cuda_large_families import CACHED, FEW_ROWS, FLOAT16
from test_cuda_start_check import replaced
from test_families import FLOAT32
from test_large_families import PROMPTS

pytestmark = cuda_harness.needs_harness

EXPANDED = 192  # the fewest rows of a run whose context is expanded
LONG_STEPS = ("--max-num-seqs", 1, "--max-num-batched-tokens", EXPANDED, "--enforce-eager")
FP8_CACHE = ("--kv-cache-dtype", "fp8")

SHORT = [prompt for prompt in PROMPTS if len(prompt) in (15, CACHED)]
LONG = [(max(PROMPTS, key=len) * EXPANDED)[:EXPANDED]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Only the dense first layer. In the second, rounding to 16 bits can send a token to another expert."""
    folder = write_model(tmp_path_factory.mktemp("latent"), "deepseek-v3")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"num_hidden_layers": 1, "num_nextn_predict_layers": 2})
    )
    return folder


def best_logprobs(server, prompts):
    choices = server.complete(prompts, max_tokens=3)
    return [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"]]


def on_the_cpu(model, prompts, *options):
    with Server(model, *FLOAT32, *options) as server:
        return pytest.approx(best_logprobs(server, prompts), abs=DEFAULT_DTYPE_TOLERANCE)


@pytest.fixture(scope="module")
def expected(model):
    return on_the_cpu(model, SHORT)


def test_two_shards_with_graphs_and_the_start_check(model, expected):
    with serve(model, "-tp", 2, "-dcp", 2, *FLOAT16, *FEW_ROWS, start_check=1, capability=9) as server:
        assert replaced(server) == []
        assert best_logprobs(server, SHORT) == expected
        assert GRAPH in events(server.log)


def test_a_long_prompt_in_an_fp8_cache(model):
    with serve(model, *FLOAT16, *FP8_CACHE, *LONG_STEPS, start_check=1) as server:
        assert replaced(server) == []
        assert best_logprobs(server, LONG) == on_the_cpu(model, LONG, *FP8_CACHE)


def test_deterministic_bits_in_any_batch_and_from_the_prefix_cache(model):
    with serve(model, *FLOAT16, *FEW_ROWS, "--deterministic") as server:
        together = server.complete(SHORT, max_tokens=3)
        for prompt, choice in zip(SHORT, together, strict=True):
            assert server.complete(prompt, max_tokens=3)[0]["logprobs"] == choice["logprobs"]
        assert server.cached_tokens() >= 48


@pytest.mark.parametrize(
    ("fault", "variant"), [("latent_attention", "latent attention"), ("head_product", "the per-head product")]
)
def test_a_wrong_kernel_of_the_absorbed_form_gives_way(model, expected, fault, variant):
    with serve(model, *FLOAT16, *FEW_ROWS, plugin=planted(fault), start_check=1) as server:
        assert replaced(server) == [variant]
        assert best_logprobs(server, SHORT) == expected


def test_a_wrong_expanded_form_gives_way(model):
    with serve(model, *FLOAT16, *LONG_STEPS, plugin=planted("expanded_latents"), start_check=1) as server:
        assert replaced(server) == ["expanded latent attention"]
        assert best_logprobs(server, LONG) == on_the_cpu(model, LONG)
