"""The CUDA back end's start-up check, with faults planted in its kernels and in the harness's libraries."""

import functools
import json
import re

import pytest

import cuda_harness
import tiny_models
from cuda_harness import environment, events, planted, serve
from serving import Command, Server
from test_cuda import GRAPH, TOLERANCES, assert_matches_cpu

pytestmark = cuda_harness.needs_harness

# Of 1 and 129 tokens. Decoding after the second is split over blocks.
PROMPTS = [tiny_models.token_prompts()[index] for index in (0, 17)]
FEW_ROWS = ("--max-num-seqs", 2, "--max-num-batched-tokens", 48)
WINDOW = "a collective in a symmetric window"
OVERLAP, SCATTER = "an overlapping launch", "a reduce-scatter"

# Small, since the harness is slow, but with a head size that tensor cores take.
DENSE = tiny_models.llama_config(
    64, 2, 128, 267, head_dim=64, max_position_embeddings=528, torch_dtype="float16"
)
EXPERTS = DENSE | {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "num_key_value_heads": 2,
    "num_local_experts": 2,
    "num_experts_per_tok": 2,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny_model):
    """Gives the arguments that serve a model with random weights, which every back end makes alike."""

    @functools.cache
    def arguments(experts=False):
        folder = tmp_path_factory.mktemp("checked")
        (folder / "config.json").write_text(json.dumps(EXPERTS if experts else DENSE))
        return folder, "--load-format", "dummy", "--tokenizer", tiny_model(), *FEW_ROWS

    return arguments


@pytest.fixture(scope="module")
def cpu(model):
    with Server(*model(), "--dtype", "float32") as server:
        yield server


def replaced(server):
    """By the list in /cluster, of which the log must have warned."""
    (replica,) = server.get("/cluster")["replicas"]
    names = [each["variant"] for each in replica["replaced_variants"]]
    assert re.findall(r"WARNING the start-up check has replaced (.*?) by ", server.log) == names
    return names


def test_a_sound_back_end_keeps_every_variant(model, cpu):
    with serve(*model(), "-tp", 2, start_check=1, capability=9) as server:
        assert replaced(server) == []
        assert_matches_cpu(server, cpu, "float16", PROMPTS)
        assert {GRAPH, WINDOW, OVERLAP, "a cuBLASLt product"} <= events(server.log)


def test_the_shapes_of_real_models_raise_no_false_alarm():
    status, output = cuda_harness.run(cuda_harness.FOLDER / "check_geometries", start_check=1)
    assert status == 0 and output.count(": right") == 12, output


@pytest.mark.parametrize(
    ("fault", "variant"),
    [
        ("decode_attention", "decode attention"),
        ("prefill_attention", "prefill attention"),
        ("split_attention", "split attention"),
        ("wrong_fragment", "the thin product"),
    ],
)
def test_a_wrong_kernel_gives_way(model, cpu, fault, variant):
    with serve(*model(), plugin=planted(fault), start_check=1) as server:
        assert replaced(server) == [variant]
        assert_matches_cpu(server, cpu, "float16", PROMPTS)


@pytest.mark.parametrize(
    ("fault", "quantization", "variant"),
    [("pipelined_product", "int4", "the quantized product"), ("fused_rounding", "fp8", "fused kernels")],
)
def test_a_wrong_kernel_for_quantized_weights_gives_way(model, fault, quantization, variant):
    """A CPU rounds no inputs to FP8, so the sound back end is the judge."""
    arguments = (*model(), "--quantization", quantization)
    with (
        serve(*arguments, plugin=planted(fault), start_check=1, minor=9) as server,
        serve(*arguments, start_check=1, minor=9) as sound,
    ):
        assert replaced(server) == [variant] and replaced(sound) == []
        found, expected = (each.complete(PROMPTS[1][:30], max_tokens=3)[0] for each in (server, sound))
    assert found["token_ids"] == expected["token_ids"]
    logprobs = expected["logprobs"]["token_logprobs"]
    assert found["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=TOLERANCES["float16"])


def test_launches_that_overtake_each_other_stop_overlapping(model, cpu):
    with serve(*model(), start_check=1, capability=9, graph_fault="early_start") as server:
        assert replaced(server) == ["overlapping launches"]
        assert_matches_cpu(server, cpu, "float16", PROMPTS)
        assert GRAPH in events(server.log)


@pytest.mark.parametrize(
    ("layout", "fault", "variants"),
    [("-tp 2 -pp 2", "none", []), ("-tp 2", "wrong_piece", ["the reduce-scatter"])],
)
def test_in_a_large_step_each_shard_normalizes_its_own_rows(model, cpu, layout, fault, variants):
    """The first prompt's rows divide evenly among the shards, and the second's do not."""
    options = (*layout.split(), "--max-num-batched-tokens", 514, "--no-enable-prefix-caching")
    with serve(*model(), *options, start_check=int(fault != "none"), nccl_fault=fault, trace=2) as server:
        assert replaced(server) == variants
        for length in (514, 513):
            before = server.log.count(SCATTER)
            assert_matches_cpu(server, cpu, "float16", [(PROMPTS[1] * 4)[:length]])
            assert (server.log.count(SCATTER) > before) == (not variants)


def test_a_small_step_with_a_prompt_is_a_graph(model):
    with serve(*model(), trace=2) as server:
        before = server.log.count(GRAPH)
        server.complete(PROMPTS[1][:20], max_tokens=1)
        assert server.log.count(GRAPH) == before + 1


def test_a_wrong_expert_kernel_gives_way(model):
    with (
        serve(*model(True), plugin=planted("pipelined_product"), start_check=1) as server,
        Server(*model(True), "--dtype", "float32") as reference,
    ):
        assert replaced(server) == ["the expert product"]
        assert_matches_cpu(server, reference, "float16", PROMPTS)


@pytest.mark.parametrize(
    ("layout", "fault", "variants", "unused"),
    [
        ("-tp 2", {"nccl_fault": "early_window"}, ["the window all-reduce"], None),
        ("-tp 2", {"nccl_fault": "window_refusal"}, ["the window all-reduce"], WINDOW),
        ("-tp 2", {"nccl_fault": "wrong_sum"}, ["the window all-reduce", "NCCL"], None),
        ("-tp 2", {"graph_fault": "refusal"}, ["CUDA graphs"], None),
        ("-tp 2 -pp 2", {"graph_fault": "late_refusal"}, ["CUDA graphs"], None),
        (
            "-tp 2",
            {"graph_fault": "late_refusal", "capability": 9},
            ["overlapping launches", "CUDA graphs"],
            None,
        ),
        ("-tp 2", {"graph_fault": "wrong"}, ["CUDA graphs"], None),
        ("-tp 2", {"blas_fault": "wrong"}, ["cuBLASLt"], None),
    ],
    ids=lambda value: next(iter(value.values())) if isinstance(value, dict) else "",
)
def test_what_fails_on_one_rank_gives_way_on_all(model, cpu, layout, fault, variants, unused):
    with serve(*model(), *layout.split(), start_check=1, faulty_rank=1, **fault) as server:
        assert replaced(server) == variants
        assert_matches_cpu(server, cpu, "float16", PROMPTS)
        assert unused not in events(server.log)


@pytest.mark.parametrize("fault", ["no_algorithms", "refusal"])
def test_cublaslt_refusing_everything_leaves_the_ordered_product(model, cpu, fault):
    with serve(*model(), blas_fault=fault) as server:
        assert replaced(server) == ["a cuBLASLt algorithm"]
        assert_matches_cpu(server, cpu, "float16", PROMPTS)
        assert "a cuBLASLt product" not in events(server.log)


def test_cublaslt_refusing_under_traffic_costs_no_request(model, cpu):
    # Without drafts, warm-up meets only powers of two. The last chunk of the long prompt is none.
    options = ("--max-num-batched-tokens", 64, "--enforce-eager", "--no-speculative-decoding")
    with serve(*model(), *options, blas_fault="odd_refusal") as server:
        assert replaced(server) == []
        assert_matches_cpu(server, cpu, "float16", [PROMPTS[1][:75]])
        assert server.log.count("WARNING a cuBLASLt algorithm has been replaced") == 1
        assert server.get("/cluster")["replicas"][0]["restarts"] == 0


def test_with_no_right_variant_the_start_fails(model):
    variables = environment(planted("rope"), start_check=1)
    reason = Command("serve", *model(), "--port", 0, env=variables).refusal()
    assert "the start-up check of RoPE failed, and there is no plainer variant" in reason


def test_no_graph_is_captured_under_traffic(model):
    def captures(*requests):
        with serve(*model(), trace=2) as server:
            for fields in requests:
                server.complete([[1, 2], [3]], max_tokens=3, **fields)
        return server.log.count("saw: a capture")

    options = [{"logprobs": None}, {"top_k": 3, "temperature": 1}, {"presence_penalty": 1}]
    assert captures() == captures(*options) > 0


@pytest.mark.parametrize(
    ("flags", "timed"), [((), "a timed graph"), (("--enforce-eager",), "timed eager launches")]
)
def test_products_are_timed_as_they_will_be_launched(model, flags, timed):
    with serve(*model(), "--max-num-batched-tokens", 2, *flags) as server:
        assert {event for event in events(server.log) if "timed" in event} == {timed}
