"""Every model family against transformers: on each kind of split, and on both back ends."""

import contextlib
import functools
import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuda_harness
import family_models
import golden
import real_models
import rounded_mixture
import tiny_models
from family_models import MODELS
from serving import Command, Server

FLOAT32 = ("--dtype", "float32")
SMALL = ("--max-num-seqs", 20, "--kv-cache-memory-bytes", "96M", "--threads", 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(
        lambda name: family_models.write_model(tmp_path_factory.mktemp(name), MODELS[name])
    )


def shards_in_harness(name):
    return 1 + list(MODELS).index(name) % 2


@contextlib.contextmanager
def servers(model, *layouts, options=()):
    """One for each layout. They all start at once."""
    with ThreadPoolExecutor(len(layouts)) as pool, contextlib.ExitStack() as stack:
        starts = [pool.submit(Server, model, *SMALL, *options, *layout) for layout in layouts]
        for start in starts:
            if not start.exception():
                stack.enter_context(start.result())
        yield [start.result() for start in starts]


@pytest.mark.parametrize("name", MODELS)
def test_on_one_two_and_three_shards(folder, thorough, name):
    """Without --thorough, it leaves out the count that the model has in the CUDA harness."""
    layouts = [("-tp", shards) for shards in (1, 2, 3) if thorough or shards != shards_in_harness(name)]
    with servers(folder(name), *layouts, options=(*FLOAT32, *MODELS[name].options)) as running:
        for server in running:
            golden.assert_matches_in_float32(server, name)


# Each has something that crosses a stage's edge or must be counted once: a norm, a bias, the routing.
@pytest.mark.parametrize("name", ["gemma3", "gpt2", "mixed-layers"])
def test_stages_unequal_shares_and_deterministic_sums(folder, name):
    layouts = [("-pp", 2), ("-tp", 2, "--tensor-split", "1,3")]
    prompts = MODELS[name].prompts()
    with servers(folder(name), *layouts, options=(*FLOAT32, "--deterministic")) as (stages, unequal):
        golden.assert_matches_in_float32(stages, name)
        light, heavy = (shard["weight_bytes"] for shard in unequal.shards())
        assert light < heavy
        assert stages.complete(prompts) == unequal.complete(prompts)


@pytest.mark.parametrize("name", ["gemma2", "mixtral"])
def test_a_request_has_the_same_bits_in_any_batch_and_chunks(folder, name):
    prompts = MODELS[name].prompts()
    with servers(folder(name), ("--threads", 3), ("--max-num-batched-tokens", 23)) as (together, chunked):
        for prompt, choice in zip(prompts, together.complete(prompts), strict=True):
            assert chunked.complete(prompt)[0]["logprobs"] == choice["logprobs"]
        assert chunked.scheduler()["steps"] > 16 * len(prompts), "no prompt was cut into chunks"


@cuda_harness.needs_harness
@pytest.mark.parametrize("name", MODELS)
def test_in_the_cuda_harness(folder, name):
    shards = shards_in_harness(name)
    with cuda_harness.serve(folder(name), "-tp", shards, *FLOAT32, *MODELS[name].options) as server:
        golden.assert_matches_in_float32(server, name, longest_prompt=33)
        assert "a graph launch" in cuda_harness.events(server.log)


@cuda_harness.needs_harness
@pytest.mark.parametrize("name", ["gemma2", "mixtral", "mixed-layers"])
def test_on_the_tensor_cores_of_the_cuda_harness(folder, name):
    with cuda_harness.serve(folder(name), "--dtype", "float16") as server:
        golden.assert_close_in_default_dtype(server, name, longest_prompt=33)


def test_the_rounded_mixture_without_its_rounding_is_that_of_transformers():
    for case in golden.load("qwen3-moe", longest_prompt=65):
        computed = rounded_mixture.logprobs(case["prompt_ids"], golden.greedy_tokens(case), rounds=False)
        for row, top in zip(computed, case["steps"], strict=True):
            assert all(abs(row[token] - value) <= golden.FLOAT32_TOLERANCE for token, value in top)


@cuda_harness.needs_harness
def test_a_mixture_in_bfloat16_differs_by_its_rounding_alone(folder):
    prompts = [tiny_models.token_prompts()[index] for index in (0, 3, 6, 7, 8, 11)]
    errors = []
    with cuda_harness.serve(folder("qwen3-moe"), "--dtype", "bfloat16") as server:
        for prompt, choice in zip(prompts, server.complete(prompts, max_tokens=5), strict=True):
            steps = zip(
                rounded_mixture.logprobs(prompt, choice["token_ids"]),
                golden.top_logprobs(choice),
                strict=True,
            )
            errors.append(max(abs(row[token] - value) for row, top in steps for token, value in top.items()))
    print("largest logprob errors:", *(f"{error:.2g}" for error in errors))
    # One prompt may have a sum so near a rounding boundary that the order of its terms decides.
    assert sorted(errors)[-2] <= golden.FLOAT32_TOLERANCE


@pytest.mark.parametrize(
    ("name", "old", "new", "spare"),
    [
        ("gpt2", "transformer.", "", "h.0.attn.bias"),
        ("gemma3-vision", "language_model.model.", "model.language_model.", "model.vision_tower.probe.bias"),
    ],
)
def test_the_other_names_that_checkpoints_have(tmp_path, name, old, new, spare):
    tensors = family_models.random_tensors(MODELS[name].config)
    tensors = {key.replace(old, new): values for key, values in tensors.items()}
    tensors[spare] = family_models.random_tensor(spare, (1, 1, 4, 4), name)
    model = family_models.write_model(tmp_path, MODELS[name], tensors)
    with Server(model, *FLOAT32, "--cpu-kernels", "scalar") as server:
        golden.assert_matches_in_float32(server, name, longest_prompt=65)


def test_the_command_line_overrides_the_generation_config(edited_model):
    model = edited_model()
    (model / "generation_config.json").write_text(json.dumps({"temperature": 50.0, "top_p": 0.99}))
    case = golden.load("grouped")[3]
    with Server(model, *FLOAT32, "--override-generation-config", '{"temperature": 0}') as server:
        assert server.complete(case["prompt_ids"], temperature=None)[0]["token_ids"] == golden.greedy_tokens(
            case
        )


@pytest.mark.parametrize(("quantization", "bits"), [("none", 16), ("int8", 8.5)])
def test_random_weights_of_phi_3_mini_s_real_shape(tmp_path, thorough, quantization, bits):
    if not thorough:
        pytest.skip("it needs 8 GB of memory; --thorough runs it")
    config = family_models.shape(
        "Phi3ForCausalLM", "phi3", 3072, 32, 32, 8192, layers=32, sliding_window=2047
    )
    config |= {"vocab_size": 32064, "max_position_embeddings": 4096, "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with Server(tmp_path, "--load-format", "dummy", "-tp", 2, "-q", quantization, *SMALL) as server:
        stored = sum(shard["weight_bytes"] for shard in server.shards())
        assert stored == pytest.approx(3_821_079_552 * bits / 8, rel=0.001)
        (choice,) = server.complete([1, 2, 3], max_tokens=3, logprobs=0)
        assert [-20 < logprob < 0 for logprob in choice["logprobs"]["token_logprobs"]] == [True] * 3


@pytest.mark.hub
@pytest.mark.parametrize(("name", "counts"), [("gpt2-124m", [2]), ("distilgpt2", [1, 3])], ids=str)
def test_real_gpt2_on_one_two_and_three_shards(real_model, thorough, name, counts):
    hub_id = real_models.MODELS[name]
    if name == "gpt2-124m" and Command("pull", hub_id, env={"HF_HUB_OFFLINE": 1}).wait() != 0:
        pytest.skip(f"only a larger DistilGPT2, so not worth a download; `trireme pull {hub_id}` turns it on")
    texts = [prompt for prompt in real_models.PROMPTS if isinstance(prompt, str)]
    layouts = [("-tp", shards) for shards in ((1, 2, 3) if thorough else counts)]
    with servers(real_model(name), *layouts, options=FLOAT32) as running:
        for text, case in zip(texts, golden.load(name), strict=True):
            assert running[0].post("/tokenize", {"prompt": text})["tokens"] == case["prompt_ids"]
        for server in running:
            golden.assert_matches_in_float32(server, name, longest_prompt=20)


def largest_error(choice, steps):
    if choice["token_ids"] != golden.greedy_tokens({"steps": steps}):
        return math.inf
    pairs = zip(golden.top_logprobs(choice), steps, strict=True)
    return max(abs(top[token] - value) for top, expected in pairs for token, value in expected)


@pytest.mark.hub
@pytest.mark.parametrize("shards", [1, 2, 3])
def test_real_granite_experts(real_model, thorough, shards):
    if not thorough:
        pytest.skip("it downloads 2.7 GB; --thorough runs it")
    with Server(real_model("granite-moe-1b"), "-tp", shards, *FLOAT32) as server:
        cases = golden.load("granite-moe-1b")
        choices = server.complete([case["prompt_ids"] for case in cases], max_tokens=16, logprobs=10)
        # Where two experts tie in float32, the golden file has transformers' answer for each outcome.
        errors = [
            min(largest_error(choice, steps) for key, steps in case.items() if key.startswith("steps"))
            for case, choice in zip(cases, choices, strict=True)
        ]
        print(f"largest logprob error {max(errors):.2g}")
        assert max(errors) <= golden.FLOAT32_TOLERANCE

        messages = []
        for question, answer in [
            ("My name is Ada. What is the capital of Japan?", "Tokyo"),
            ("What is my name?", "Ada"),
        ]:
            messages.append({"role": "user", "content": question})
            request = {"messages": messages, "temperature": 0, "max_tokens": 100}
            (choice,) = server.post("/v1/chat/completions", request)["choices"]
            print(choice["message"]["content"])
            assert answer in choice["message"]["content"] and choice["finish_reason"] == "stop"
            messages.append({"role": "assistant", "content": choice["message"]["content"]})
