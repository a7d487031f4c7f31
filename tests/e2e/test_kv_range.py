"""A bfloat16 model whose keys and values leave float16's range, which the CPU's KV cache has by default.

Each model is "grouped" with channels of its keys and values multiplied by powers of two, and the queries and
the output projection divided by the same. That changes no logit, so transformers' answers for "grouped" hold.
"""

import functools

import numpy as np
import pytest

import golden
import quantized_models
import tiny_models
from serving import Server

RECIPE = tiny_models.RECIPES["grouped"]
FP8 = ("--kv-cache-dtype", "fp8")
KV_HEADS, GROUP, HEAD_SIZE = 3, 3, 64

# For each KV head: which channels of each half of the head, and by which power of two. RoPE pairs the halves.
RESCALINGS = {
    # All of a head; one channel, so that only some tokens overflow; and one far above the rest.
    "large": [(slice(None), 20), (slice(3, 4), 16), (slice(5, 6), 45)],
    "small": [(slice(None), -30), (slice(None), 0), (slice(None), -22)],
    "whole heads": [(slice(None), 12), (slice(None), -20), (slice(None), 40)],
}


def write_rescaled(folder, name):
    factors = np.ones((KV_HEADS, 2, HEAD_SIZE // 2), np.float32)
    for head, (channels, power) in enumerate(RESCALINGS[name]):
        factors[head, :, channels] = 2.0**power
    of_kv, of_queries = factors.reshape(-1), factors.repeat(GROUP, axis=0).reshape(-1)
    tensors = tiny_models.random_tensors(RECIPE.config)
    for layer in range(RECIPE.config["num_hidden_layers"]):
        attention = f"model.layers.{layer}.self_attn"
        tensors[f"{attention}.k_proj.weight"] *= of_kv[:, None]
        tensors[f"{attention}.v_proj.weight"] *= of_kv[:, None]
        tensors[f"{attention}.q_proj.weight"] /= of_queries[:, None]
        tensors[f"{attention}.o_proj.weight"] /= of_queries
    return tiny_models.write_model(folder, RECIPE, tensors)


@pytest.fixture(scope="module")
def rescaled(tmp_path_factory):
    return functools.cache(lambda name: write_rescaled(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize(
    ("name", "flags", "longest"),
    [
        ("large", ["-tp", 2], 300),
        ("small", [], 300),
        *((name, ["--cpu-kernels", "scalar"], 17) for name in ("large", "small")),
    ],
    ids=str,
)
def test_answers_match_transformers(rescaled, name, flags, longest):
    with Server(rescaled(name), *flags) as server:
        golden.assert_close_in_default_dtype(server, "grouped", longest)


def test_an_fp8_cache_scales_its_keys_and_values(tmp_path, tiny_model):
    """Powers of two then change no bit, however far outside FP8's range they take a head."""
    prompts = tiny_models.token_prompts()[8:17]
    with (
        Server(tiny_model(), *FP8) as plain,
        Server(write_rescaled(tmp_path, "whole heads"), *FP8) as rescaled,
    ):
        assert rescaled.complete(prompts) == plain.complete(prompts)


def test_an_fp8_cache_takes_the_scales_of_a_checkpoint(tmp_path):
    """They change only which values round up. Scales for each head are left out, and are no error."""
    model = quantized_models.MODELS["fp8-block"]
    scales = {
        "none": {},
        "per head": {"k_scale": np.full((2, 1, 1), 5.0)},
        "modelopt": {"k_proj.k_scale": np.array(0.021), "v_proj.v_scale": np.array(5.3)},
        "compressed": {"k_scale": np.array([0.021]), "v_scale": np.array([5.3])},
    }
    cases = golden.load("quantized-fp8-block")
    logprobs = {}
    for kind, saved in scales.items():
        tensors = quantized_models.random_tensors(model)
        tensors |= {f"model.layers.0.self_attn.{name}": ("F32", values) for name, values in saved.items()}
        with Server(quantized_models.write_model(tmp_path / kind, model, tensors), *FP8, "-tp", 2) as server:
            choices = server.complete([case["prompt_ids"] for case in cases], max_tokens=1, logprobs=20)
        tops = [golden.top_logprobs(choice)[0] for choice in choices]
        logprobs[kind] = np.array(
            [top[case["steps"][0][0][0]] for top, case in zip(tops, cases, strict=True)]
        )
    assert (logprobs["none"] == logprobs["per head"]).all() and (
        logprobs["modelopt"] == logprobs["compressed"]
    ).all()
    exact = np.array([case["steps"][0][0][1] for case in cases])
    assert (logprobs["modelopt"] != logprobs["none"]).all()
    assert abs(logprobs["modelopt"] - exact).max() < 0.3


def test_load_changes_no_bit(rescaled):
    """In the tight server, pages are reused, copied for choices and beams, and computed again."""
    prompts = tiny_models.token_prompts()[8:17]
    kinds = [{}, {"n": 3, "temperature": 1, "seed": 1}, {"n": 3, "use_beam_search": True}]

    def essence(choices):
        return [(choice["token_ids"], choice["logprobs"]) for choice in choices]

    with Server(rescaled("large"), "--no-enable-prefix-caching", "--max-num-seqs", 1) as server:
        alone = [essence(server.complete(prompts, max_tokens=40, **kind)) for kind in kinds]
    tight = ["--max-num-batched-tokens", 23, "--kv-cache-memory-bytes", "500K", "--threads", 2]
    with Server(rescaled("large"), *tight) as server:
        assert [essence(server.complete(prompts, max_tokens=40, **kind)) for kind in kinds] == alone
        assert server.scheduler()["preemptions"] > 0
