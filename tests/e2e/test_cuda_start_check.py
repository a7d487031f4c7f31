"""The CUDA back end's start-up check, with faults planted in its kernels and in the harness's libraries."""

import functools
import json
import re

import pytest

import cuda_harness
import tiny_models
from cuda_harness import environment, events, planted, serve
from serving import Command, Server
from test_cuda import GRAPH, assert_matches_cpu

pytestmark = cuda_harness.needs_harness

# Of 1 and 129 tokens. Decoding after the second is split over blocks.
PROMPTS = [tiny_models.token_prompts()[index] for index in (0, 17)]
FEW_ROWS = ("--max-num-seqs", 2, "--max-num-batched-tokens", 48)
WINDOW = "a collective in a symmetric window"

# Small, since the harness is slow, but with a head size that tensor cores take.
DENSE = tiny_models.llama_config(64, 2, 128, 267, head_dim=64, torch_dtype="float16")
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
    with serve(*model(), "-tp", 2, start_check=1) as server:
        assert replaced(server) == []
        assert_matches_cpu(server, cpu, "float16", PROMPTS)
        assert {GRAPH, WINDOW, "a cuBLASLt product"} <= events(server.log)


def test_the_shapes_of_real_models_raise_no_false_alarm():
    status, output = cuda_harness.run(cuda_harness.FOLDER / "check_geometries", start_check=1)
    assert status == 0 and output.count(": right") == 6, output


@pytest.mark.parametrize(
    ("fault", "variant"),
    [
        ("decode_attention", "decode attention"),
        ("prefill_attention", "prefill attention"),
        ("wrong_fragment", "the thin product"),
    ],
)
def test_a_wrong_kernel_gives_way(model, cpu, fault, variant):
    with serve(*model(), plugin=planted(fault), start_check=1) as server:
        assert replaced(server) == [variant]
        assert_matches_cpu(server, cpu, "float16", PROMPTS)


def test_a_wrong_expert_kernel_gives_way(model):
    with (
        serve(*model(True), plugin=planted("expert_product"), start_check=1) as server,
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
    # Warm-up meets only powers of two, and the last chunk of the long prompt is none.
    with serve(*model(), "--max-num-batched-tokens", 64, blas_fault="odd_refusal") as server:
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
