"""The forward pass against transformers, on every kind of split, weight format and CPU kernel."""

import json
import math
from pathlib import Path

import pytest

import golden
import real_models
import tiny_models
from checkpoints import write_weights
from serving import Server

KERNEL_CPU_FLAGS = {
    "scalar": set(),
    "avx2": {"avx2", "fma", "f16c"},
    "avx512": {"avx512f", "avx512bw", "avx512vl"},
}


@pytest.mark.parametrize(
    ("name", "shards"),
    [
        *[("grouped", shards) for shards in (1, 2, 3, 4, 9)],
        *[("llama3", shards) for shards in (1, 3)],
        *[("newer", shards) for shards in (1, 2, 5)],
        ("wide-heads", 2),
    ],
)
def test_tiny_models_in_float32(tiny_model, name, shards):
    with Server(tiny_model(name), "-tp", shards, "--dtype", "float32") as server:
        assert len(server.shards()) == shards
        golden.assert_matches_in_float32(server, name)


@pytest.mark.parametrize("name", tiny_models.RECIPES)
def test_tiny_models_in_their_own_dtype(tiny_model, name):
    with Server(tiny_model(name), "-tp", 2) as server:
        golden.assert_close_in_default_dtype(server, name)


@pytest.mark.parametrize("kernels", KERNEL_CPU_FLAGS)
def test_each_set_of_cpu_kernels(tiny_model, thorough, kernels):
    if not KERNEL_CPU_FLAGS[kernels] <= set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip(f"this CPU cannot run the {kernels} kernels")
    longest = 65 if kernels == "scalar" and not thorough else math.inf
    with Server(
        tiny_model("llama3"), "--cpu-kernels", kernels, "--dtype", "float32", "--threads", 3
    ) as server:
        golden.assert_matches_in_float32(server, "llama3", longest)
    with Server(tiny_model("grouped"), "--cpu-kernels", kernels) as server:
        golden.assert_close_in_default_dtype(server, "grouped", longest)


def test_scaled_rope_inside_rope_parameters(edited_model):
    parameters = tiny_models.LLAMA3_SCALING | {
        "rope_theta": tiny_models.RECIPES["llama3"].config["rope_theta"]
    }
    model = edited_model("llama3", rope_theta=None, rope_scaling=None, rope_parameters=parameters)
    with Server(model, "--dtype", "float32") as server:
        golden.assert_matches_in_float32(server, "llama3")


def test_tensors_that_transformers_ignores_are_ignored(edited_model):
    model = edited_model()
    tensors = tiny_models.random_tensors(json.loads((model / "config.json").read_text()))
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = tiny_models.random_tensor("old buffer", (32,))
    write_weights(model, tensors, "BF16")
    with Server(model, "--dtype", "float32") as server:
        golden.assert_matches_in_float32(server, "grouped")


# Without --thorough each layout takes one dtype, and the 135M model's layouts share out its prompts.
REAL_LAYOUTS = [
    *[("smollm2-135m", shards, slice(shards - 1, None, 4)) for shards in (1, 2, 3, 4)],
    ("smollm2-360m", 2, slice(1, None, 12)),
]


def pytest_generate_tests(metafunc):
    if "part" in metafunc.fixturenames:
        some = REAL_LAYOUTS[1::2] if "float32" in metafunc.function.__name__ else REAL_LAYOUTS[::2]
        every = [(name, shards, golden.ALL) for name, shards, _ in REAL_LAYOUTS]
        metafunc.parametrize(("name", "shards", "part"), every if metafunc.config.option.thorough else some)


@pytest.mark.hub
def test_real_models_in_float32(real_model, name, shards, part):
    with Server(real_model(name), "-tp", shards, "--dtype", "float32") as server:
        golden.assert_matches_in_float32(server, name, part=part)


@pytest.mark.hub
def test_real_models_in_their_own_dtype(real_model, name, shards, part):
    with Server(real_model(name), "-tp", shards) as server:
        golden.assert_close_in_default_dtype(server, name, part=part)


@pytest.mark.hub
def test_the_default_model_reads_text_like_transformers_and_answers_sensibly(real_model):
    hub_id = real_model("smollm2-135m")
    with Server(hub_id, "-tp", 2) as server:
        for prompt, case in zip(real_models.PROMPTS, golden.load("smollm2-135m"), strict=True):
            body = {"prompt" if isinstance(prompt, str) else "messages": prompt}
            assert server.post("/tokenize", body)["tokens"] == case["prompt_ids"]

        question = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = list(
            server.client.chat.completions.create(
                model=hub_id, messages=question, temperature=0, max_tokens=100, stream=True
            )
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert chunks[-1].choices[0].finish_reason == "stop"
