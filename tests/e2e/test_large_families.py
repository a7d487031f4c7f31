"""The large families against transformers, on each kind of split and in both layouts of their tensors."""

import functools
import json

import pytest

import family_models
import golden
import large_families
from large_families import CONFIGS
from test_families import FLOAT32, servers

PROMPTS = family_models.Model({}).prompts()
MIXTURES = [name for name in CONFIGS if "expert" in json.dumps(CONFIGS[name])]
# Prompts are then cut into chunks that end anywhere in a page and in a window.
CHUNKS = ("--max-num-batched-tokens", 37)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(
        lambda name, layout="published": large_families.write_model(
            tmp_path_factory.mktemp(name), name, layout
        )
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_the_published_layout_on_one_and_three_shards(folder, name):
    with servers(folder(name), ("--threads", 2), ("-tp", 3, *CHUNKS), options=FLOAT32) as running:
        for server in running:
            golden.assert_matches_in_float32(server, name)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_saved_layout_on_two_stages_of_two_shards(folder, thorough, name):
    layouts = [("-tp", 2, "-pp", 2, *CHUNKS), *([("-tp", 2), ("-pp", 2)] if thorough else [])]
    with servers(folder(name, "saved"), *layouts, options=FLOAT32) as running:
        for server in running:
            golden.assert_matches_in_float32(server, name)
