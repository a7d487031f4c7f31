"""The large families in the formats that they are published in."""

import functools
import json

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
    kv_scales = 8 * {"gpt-oss-mxfp4": 2, "deepseek-v3-fp8": 0, "kimi-k2.5-int4": 0}.get(name, 1)
    assert plan["layouts"][0]["shards"][0]["weight_bytes"] == loaded + kv_scales


def test_gpt_oss_gives_the_same_bits_on_any_shard_count(checkpoint):
    prompts = [case["prompt_ids"] for case in golden.load("quantized-gpt-oss-mxfp4")]
    answers = []
    for shards in (1, 2):
        with Server(checkpoint("gpt-oss-mxfp4"), "--deterministic", "-tp", shards) as server:
            answers.append(server.complete(prompts))
    assert answers[0] == answers[1]
