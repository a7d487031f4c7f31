"""--quantization and --kv-cache-dtype: near transformers' answer, smaller, and unmoved by batching."""

import statistics

import pytest

import cuda_harness
import golden
import tiny_models
from serving import Server
from test_batching import NO_PREFIX_CACHE, all_at_once, mixed_requests, one_by_one
from test_cuda import assert_matches_cpu

# A weight's rounding error is about 0.5% of the weights' spread in int8, 3% in FP8 and 7% in int4. The tiny
# models' logits have a spread of a few units, and pass through about ten products.
MEAN_ERROR = {"int8": 0.1, "fp8": 0.4, "int4": 1.0}
BITS = {"int8": 8.5, "int4": 4.75}


def mean_error(server, name, count=20):
    """Of the logprob of transformers' first token, over the golden prompts."""
    cases = golden.load(name)[:count]
    choices = server.complete([case["prompt_ids"] for case in cases], max_tokens=1, logprobs=20)
    errors = []
    for case, choice in zip(cases, choices, strict=True):
        token, logprob = case["steps"][0][0]
        errors.append(abs(golden.top_logprobs(choice)[0][token] - logprob))
    print(f"{name}: mean logprob error {statistics.mean(errors):.2g}")
    return statistics.mean(errors)


def assert_has_the_error_of(quantization, server, name, count=20):
    """Without quantization the error is below the lower bound: about 0.001, and 0.02 on CUDA in bfloat16."""
    assert MEAN_ERROR[quantization] / 6 < mean_error(server, name, count) < MEAN_ERROR[quantization]


# The next two tests check the error of the other pairs of a model and a format.
@pytest.mark.parametrize(
    ("name", "shards", "quantization"),
    [("llama3", 3, "fp8"), ("llama3", 3, "int4"), ("newer", 2, "int8"), ("newer", 1, "fp8")],
)
def test_logprobs_stay_near_those_of_transformers(tiny_model, name, shards, quantization):
    with Server(tiny_model(name), "-tp", shards, "--quantization", quantization) as server:
        assert_has_the_error_of(quantization, server, name)


@pytest.mark.parametrize("quantization", MEAN_ERROR)
def test_batching_changes_no_bit(tiny_model, quantization):
    requests = mixed_requests(tiny_models.token_prompts(), 16, 20)
    with Server(tiny_model(), "-tp", 2, "-q", quantization, NO_PREFIX_CACHE) as server:
        assert_has_the_error_of(quantization, server, "grouped")
        assert all_at_once(server, requests) == one_by_one(server, requests)


@pytest.mark.parametrize(("name", "quantization"), [("newer", "int4"), ("llama3", "int8")])
def test_heads_of_any_size_are_rounded_alike_on_any_shard_count(tiny_model, name, quantization):
    """Their sizes are 20 and 24."""
    answers = []
    for shards in (1, 3):
        with Server(tiny_model(name), "-tp", shards, "-q", quantization, "--deterministic") as server:
            assert_has_the_error_of(quantization, server, name)
            answers.append(server.complete(tiny_models.token_prompts()[:12]))
    assert answers[0] == answers[1]


@cuda_harness.needs_harness
def test_on_cuda_too_heads_of_any_size_are_rounded_as_on_one_shard(tiny_model):
    model, options, prompts = (
        tiny_model("newer"),
        ("-q", "int4", "--dtype", "float32"),
        tiny_models.token_prompts()[2:7:2],
    )
    with (
        Server(model, *options, "--cpu-kernels", "scalar") as whole,
        cuda_harness.serve(model, *options, "-tp", 2) as split,
    ):
        assert_has_the_error_of("int4", whole, "newer")
        assert_matches_cpu(split, whole, "float32", prompts)


@cuda_harness.needs_harness
def test_fp8_takes_the_tensor_cores_of_a_gpu_that_has_them(tiny_model):
    with cuda_harness.serve(tiny_model("wide-heads"), "-q", "fp8", minor=9) as server:
        assert_has_the_error_of("fp8", server, "wide-heads", 12)
        assert "an FP8 product without scales" in cuda_harness.events(server.log)


def test_an_fp8_kv_cache_holds_twice_as_much_and_batching_changes_no_bit(tiny_model):
    requests = mixed_requests(tiny_models.token_prompts(), 8, 20)
    options = ("--kv-cache-dtype", "fp8", "--kv-cache-memory-bytes", "6M", NO_PREFIX_CACHE)
    with Server(tiny_model(), *options) as server:
        assert server.scheduler()["kv_pages"] == (6 << 20) // (2 * 2 * 16 * 3 * 64)  # a byte for each value
        assert 0.005 < mean_error(server, "grouped") < MEAN_ERROR["fp8"]
        assert all_at_once(server, requests) == one_by_one(server, requests)


@cuda_harness.needs_harness
def test_an_fp8_kv_cache_on_cuda(tiny_model):
    options = ("--kv-cache-dtype", "fp8_e4m3", "--kv-cache-memory-bytes", "1M")
    with cuda_harness.serve(tiny_model("wide-heads"), *options) as server:
        assert server.scheduler()["kv_pages"] == (1 << 20) // (2 * 2 * 16 * (128 + 1))
        assert_has_the_error_of("fp8", server, "wide-heads", 12)


@pytest.mark.hub
@pytest.mark.parametrize("quantization", BITS)
def test_a_real_model_is_smaller_and_still_answers(real_model, quantization):
    embedding, layers = 49152 * 576, 30 * 576 * (960 + 576 + 3 * 1536)
    with Server(real_model("smollm2-135m"), "--quantization", quantization) as server:
        expected = (embedding * BITS["int8"] + layers * BITS[quantization]) / 8
        assert server.shards()[0]["weight_bytes"] == pytest.approx(expected, rel=0.01)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.post(
            "/v1/chat/completions", {"messages": question, "temperature": 0, "max_tokens": 20}
        )
        assert "Paris" in reply["choices"][0]["message"]["content"]
