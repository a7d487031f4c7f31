"""The large families in the formats that they are published in."""

import functools
import json

import numpy as np
import pytest

import golden
import quantized_families
from quantized_families import FAMILIES
from serving import Command, Server

FLOAT32 = ("--dtype", "float32")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda name: quantized_families.write_model(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("name", FAMILIES)
def test_it_matches_its_library_whole_and_split(checkpoint, name):
    for layout in (("-tp", 3), ("-tp", 2, "--enable-expert-parallel")):
        with Server(checkpoint(name), *FLOAT32, *layout) as server:
            golden.assert_matches_in_float32(server, f"quantized-{name}")
            assert "takes more memory" not in server.log


@pytest.mark.parametrize("name", FAMILIES)
def test_the_plan_knows_from_the_config_which_matrices_are_quantized(checkpoint, name):
    with Server(checkpoint(name)) as server:
        loaded = server.shards()[0]["weight_bytes"]
    plan = json.loads(Command("plan", checkpoint(name), "--json", "--devices", "1xh100").result())
    # It counts these for each layer of ordinary attention.
    without = dict.fromkeys(("deepseek-v3", "deepseek-v4", "kimi-k2.5"), 0)
    kv_scales = 8 * ({"gpt-oss": 2, "llama4": 4} | without).get(FAMILIES[name][0], 1)
    assert plan["layouts"][0]["shards"][0]["weight_bytes"] == loaded + kv_scales


def test_gpt_oss_gives_the_same_bits_on_any_shard_count(checkpoint):
    prompts = [case["prompt_ids"] for case in golden.load("quantized-gpt-oss-mxfp4")]
    answers = []
    for shards in (1, 2):
        with Server(checkpoint("gpt-oss-mxfp4"), "--deterministic", "-tp", shards) as server:
            answers.append(server.complete(prompts))
    assert answers[0] == answers[1]


def stacks_in(tensors):
    return [name for name in tensors if name.endswith("_proj")]


@pytest.mark.parametrize("per_output", [False, True])
def test_stacked_fp8_may_have_a_scale_for_each_expert_or_output(tmp_path, per_output):
    """Some scales change their sign together with their codes, which leaves the weights as they are."""
    tensors = quantized_families.random_tensors("gpt-oss-modelopt")
    for stack in stacks_in(tensors):
        dtype, codes = tensors[stack]
        experts, _, outputs = codes.shape
        flips = np.random.default_rng(1).integers(0, 2, (experts, outputs if per_output else 1))
        assert 0 < flips.mean() < 1
        tensors[stack] = (dtype, codes ^ (flips[:, None] << 7))
        scales = tensors[f"{stack}_weight_scale"][1] * (1 - 2 * flips).astype(np.float32)
        tensors[f"{stack}_weight_scale"] = ("F32", scales.squeeze())
    folder = quantized_families.write_model(tmp_path, "gpt-oss-modelopt", tensors)
    with Server(folder, *FLOAT32, "-tp", 2) as server:
        golden.assert_matches_in_float32(server, "quantized-gpt-oss-modelopt")


def test_stacked_nvfp4_may_have_a_factor_for_each_expert(tmp_path):
    """Expert e's scales are 2^e times smaller, and its factor as many times larger."""
    tensors = quantized_families.random_tensors("llama4-nvfp4")
    for stack in stacks_in(tensors):
        dtype, scales = tensors[f"{stack}_weight_scale"]
        powers = np.arange(len(scales))
        tensors[f"{stack}_weight_scale"] = (dtype, scales - 8 * powers[:, None, None])
        factors = tensors[f"{stack}_weight_scale_2"][1] * np.exp2(powers, dtype=np.float32)
        tensors[f"{stack}_weight_scale_2"] = ("F32", factors)
    folder = quantized_families.write_model(tmp_path, "llama4-nvfp4", tensors)
    with Server(folder, *FLOAT32) as server:
        golden.assert_matches_in_float32(server, "quantized-llama4-nvfp4")


@pytest.mark.parametrize(
    ("name", "leaf", "change", "named"),
    [
        ("llama4-nvfp4", "_weight_scale", lambda values: values.swapaxes(1, 2), "imply [4, 5, 64]"),
        ("llama4-nvfp4", "_weight_scale_2", None, "down_proj_weight_scale_2 is missing"),
        ("llama4-nvfp4", "", lambda values: values[0], "should be [experts, inputs, outputs]"),
        ("gpt-oss-modelopt", "_weight_scale", lambda values: values.repeat(3), "each of 5 experts"),
    ],
)
def test_a_damaged_stack_is_refused(tmp_path, name, leaf, change, named):
    tensors = quantized_families.random_tensors(name)
    damaged = next(stack for stack in stacks_in(tensors) if stack.endswith("down_proj")) + leaf
    dtype, values = tensors.pop(damaged)
    if change:
        tensors[damaged] = (dtype, change(values))
    folder = quantized_families.write_model(tmp_path, name, tensors)
    assert named in Command("serve", folder, "--port", 0, "--device", "cpu").refusal()


def test_stacked_mxfp8_is_refused(tmp_path):
    folder = quantized_families.write_model(tmp_path, "gpt-oss-modelopt")
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"FP8"', '"MXFP8"'))
    assert "holds stacked experts in" in Command("serve", folder, "--port", 0, "--device", "cpu").refusal()
