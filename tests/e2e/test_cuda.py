"""The real server on the CUDA back end, with the host harness in place of GPUs, against the CPU back end."""

import functools
import os
import re
import signal
import socket

import pytest

import cuda_harness
import golden
import tiny_models
from cuda_harness import SMALL_STEPS, environment, events, serve
from serving import TRIREME, Command, Server, mpirun, wait_until

pytestmark = cuda_harness.needs_harness

GRAPH, ALL_REDUCE = "a graph launch", "an all-reduce"
MIB = 1 << 20

# Seven lengths from 1 to 129: more than run at once, one longer than a step, and one whose decode is split.
PROMPTS = [tiny_models.token_prompts()[index] for index in (0, 3, 6, 7, 8, 11, 17)]
STEPS = 5

# Of a logprob, against float32. bfloat16 keeps 8 bits of each activation and KV value, and float16 keeps 11.
TOLERANCES = {"float32": golden.FLOAT32_TOLERANCE, "float16": 0.025, "bfloat16": 0.2}


@pytest.fixture(scope="module")
def cpu(tiny_model):
    """Gives a CPU server in float32 for each model."""
    servers = []

    @functools.cache
    def start(name):
        servers.append(Server(tiny_model(name), "--dtype", "float32"))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


def assert_matches_cpu(server, reference, dtype, prompts=PROMPTS):
    """At every step, the CPU gives the same logprobs after the same tokens."""
    errors = []
    for prompt, choice in zip(prompts, server.complete(prompts, max_tokens=STEPS), strict=True):
        tokens = choice["token_ids"]
        (scored,) = reference.complete(prompt + tokens, echo=True, max_tokens=0, logprobs=20)
        expected = golden.top_logprobs(scored, len(prompt))
        for token, top, wanted_top in zip(tokens, golden.top_logprobs(choice), expected, strict=True):
            errors += [abs(logprob - wanted_top[listed]) for listed, logprob in top.items()]
            errors.append((max(wanted_top.values()) - wanted_top[token]) / 2)
    print(f"{dtype}: largest logprob error {max(errors):.2g}")
    assert max(errors) <= TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("name", "dtype", "shards", "graphs"),
    [
        ("grouped", "float16", 2, True),
        ("grouped", "bfloat16", 3, False),
        ("wide-heads", "bfloat16", 1, False),
        ("llama3", "float16", 2, False),
        ("newer", "float32", 3, True),
    ],
)
def test_tiny_models_match_the_cpu(tiny_model, cpu, name, dtype, shards, graphs):
    eager = [] if graphs else ["--enforce-eager"]
    with serve(tiny_model(name), "-tp", shards, "--dtype", dtype, *eager, seed=shards) as server:
        assert [shard["device"] for shard in server.shards()] == [f"cuda:{rank}" for rank in range(shards)]
        assert_matches_cpu(server, cpu(name), dtype)
        assert (GRAPH in events(server.log)) == graphs
        assert (ALL_REDUCE in events(server.log)) == (shards > 1)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_integer_weights_match_the_cpu(tiny_model, quantization):
    model, options = tiny_model("wide-heads"), ("--quantization", quantization, "-tp", 2)
    with (
        Server(model, *options, "--dtype", "float32", "--cpu-kernels", "scalar") as reference,
        serve(model, *options, "--dtype", "float16") as server,
    ):
        assert server.weight_bytes() < 0.6 * (model / "model.safetensors").stat().st_size
        assert_matches_cpu(server, reference, "float16", PROMPTS[:3])  # the scalar reference is slow


def test_seeded_draws_are_those_of_the_cpu(tiny_model, cpu):
    with serve(tiny_model("newer"), "-tp", 2) as server:
        for cuts in ({"logprobs": None}, {"top_k": 5}, {"top_p": 0.6}, {"top_k": 40, "top_p": 0.8}):
            fields = {"max_tokens": 8, "temperature": 1.3, "seed": 7} | cuts
            drawn, expected = (each.complete(PROMPTS[:3], **fields) for each in (server, cpu("newer")))
            assert [choice["token_ids"] for choice in drawn] == [choice["token_ids"] for choice in expected]


def test_shards_that_share_a_gpu_exchange_through_the_host(tiny_model, cpu):
    with serve(tiny_model("newer"), "-tp", 3, env={"CUDA_VISIBLE_DEVICES": "3,1"}) as server:
        assert [shard["device"] for shard in server.shards()] == ["cuda:0", "cuda:1", "cuda:0"]
        assert_matches_cpu(server, cpu("newer"), "float32")
        assert "some shards share a GPU" in server.log
        assert not {GRAPH, ALL_REDUCE} & events(server.log)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"env": {"CUDA_VISIBLE_DEVICES": "-1"}}, "using the CPU.*no GPU is visible"),
        (
            {"capability": 7},
            "WARNING using the CPU, because the GPU on .* cannot be used.*compute capability 7",
        ),
        ({"plugin": "/nonexistent/plugin.so"}, "using the CPU.*plug-in does not load"),
    ],
)
def test_with_no_usable_gpu_auto_takes_the_cpu_and_says_why(tiny_model, settings, reason):
    with serve(tiny_model(), on_gpus=False, **settings) as server:
        assert [shard["device"] for shard in server.shards()] == ["cpu"]
        assert re.search(reason, server.log)


@pytest.mark.parametrize("replicas", [1, 2])
def test_one_rank_without_a_gpu_ends_the_job(tiny_model, replicas):
    arguments = ["serve", tiny_model("newer"), "--port", 0, "-dp", replicas, *SMALL_STEPS]
    launcher = [*mpirun(1), TRIREME, *map(str, arguments), ":", "-np", "1", "env", "CUDA_VISIBLE_DEVICES=-1"]
    reason = Command(*arguments, env=environment(), launcher=launcher).refusal()
    assert f"shard {2 - replicas} on {socket.gethostname()} has no usable GPU" in reason
    assert "no GPU is visible" in reason


def test_a_restart_that_finds_no_gpu_does_not_take_the_cpu(tiny_model, tmp_path):
    with serve(tiny_model("newer"), "--max-restarts", 1, unplugged=tmp_path / "unplugged") as server:
        (tmp_path / "unplugged").touch()
        os.kill(server.shards()[0]["pid"], signal.SIGKILL)
        wait_until(lambda: server.process.poll() is not None or "ready again" in server.log, "the restart")
        assert "ready again" not in server.log
        reason = server.refusal()
    assert f"shard 0 on {socket.gethostname()} has no usable GPU, though the server has run on GPUs" in reason


def test_asking_for_cuda_without_a_gpu_is_refused(tiny_model):
    command = Command("serve", tiny_model(), "--port", 0, "--device", "cuda", env=environment(devices=0))
    assert "--device cuda needs a GPU: no GPU is visible" in command.refusal()


def test_a_model_takes_the_fewest_gpus_that_hold_it(edited_model):
    model = edited_model("wide-heads", intermediate_size=8192)  # 25 MiB of weights
    options = ("--load-format", "dummy", "--max-num-seqs", 1, "--max-num-batched-tokens", 4)

    def refusal(*more, **settings):
        variables = environment(memory=28 * MIB, **settings)
        return Command("serve", model, "--port", 0, *options, *more, env=variables).refusal()

    assert "the model would fit with -tp 2" in refusal("-tp", 1)
    assert "visible GPUs are too few" in refusal(devices=1)
    for memory, devices in ((28 * MIB, ["cuda:0", "cuda:1"]), (48 * MIB, ["cuda:0"])):
        with Server(model, "--device", "auto", *options, env=environment(memory=memory)) as server:
            assert [shard["device"] for shard in server.shards()] == devices
            assert len(server.complete([1, 2, 3], max_tokens=2)[0]["token_ids"]) == 2


def test_the_kv_pool_takes_what_memory_utilization_leaves(tiny_model):
    def pool_bytes(share):
        with serve(tiny_model("newer"), "--gpu-memory-utilization", share, memory=64 * MIB) as server:
            return server.scheduler()["kv_pages"] * 2 * 2 * 16 * 100 * 4  # layers, K and V, tokens, width

    half, three_quarters = pool_bytes(0.5), pool_bytes(0.75)
    assert 20 * MIB < half < 32 * MIB
    assert three_quarters - half == pytest.approx(16 * MIB, rel=0.01)


def test_nccl_failing_at_start_is_one_clear_error(tiny_model):
    variables = environment(nccl_fault="error")
    command = Command("serve", tiny_model("newer"), "--port", 0, "-tp", 2, *SMALL_STEPS, env=variables)
    assert "NCCL failed" in command.refusal()


@pytest.mark.hub
def test_the_default_model_gives_the_right_first_tokens(real_model, thorough):
    case = min(golden.load("smollm2-135m"), key=lambda case: len(case["prompt_ids"]))
    options = ("--device", "cuda", "--max-num-seqs", 1, "--max-num-batched-tokens", 16 if thorough else 2)
    variables = environment(memory=320 * MIB, start_check=int(thorough))
    with Server(real_model("smollm2-135m"), *options, env=variables) as server:
        assert server.get("/cluster")["replicas"][0]["replaced_variants"] == []
        (choice,) = server.complete(case["prompt_ids"], max_tokens=3)
        assert choice["token_ids"] == golden.greedy_tokens(case)[:3]
        expected = [top[0][1] for top in case["steps"][:3]]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=TOLERANCES["bfloat16"])
        assert GRAPH in events(server.log)
