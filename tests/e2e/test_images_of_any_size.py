"""Qwen3-VL's and Qwen3.5's images: transformers' answers on every layout, the caches, faults and refusals."""

import functools
import json

import pytest

import cuda_harness
import golden
import prompt_models
import qwen_image_models
import test_images
from checkpoints import uniform
from image_models import chat, image_part, noise
from qwen_image_models import IMAGE_TOKEN, NAMES, PROCESSOR, TAG, area
from serving import Command, Server
from task_helpers import refusal
from test_families import SMALL, servers
from test_images import FLOAT32, PAGE_TOKENS, ask, ask_all, choices, planned_weight_bytes, work

CHAT = "/v1/chat/completions"
CHUNKS = ("--max-num-batched-tokens", 23)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(
        lambda name, layout="published": qwen_image_models.write_model(
            tmp_path_factory.mktemp(name), name, layout
        )
    )


@pytest.fixture(scope="module", params=["qwen3-vl", "qwen3.5-moe"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def viewer(folder, name):
    with Server(folder(name), *SMALL, *FLOAT32, "-tp", 2) as running:
        yield running


def assert_matches_transformers(server, name, **options):
    return test_images.assert_matches_transformers(
        server, name=f"{name}-images", asked=qwen_image_models.cases, **options
    )


@pytest.mark.parametrize("model", NAMES)
def test_one_and_three_shards_and_two_stages_match_transformers(folder, model):
    with servers(folder(model), (), ("-tp", 3, *CHUNKS), options=FLOAT32) as running:
        for server in running:
            assert_matches_transformers(server, model)
    with Server(folder(model, "saved"), *SMALL, *FLOAT32, "-tp", 2, "-pp", 2, *CHUNKS) as server:
        assert_matches_transformers(server, model)


def test_more_shards_than_heads_and_more_stages_than_taps_allow_give_the_same_bits(folder):
    """The tower has three heads. The split would leave the first stage one layer, and deepstack needs two."""
    layouts = [(), ("-tp", 4, *CHUNKS), ("-pp", 3, "--tensor-split", "1,9,9")]
    with servers(folder("qwen3-vl"), *layouts, options=(*FLOAT32, "--deterministic")) as running:
        answers = [assert_matches_transformers(server, "qwen3-vl") for server in running]
    assert answers[0] == answers[1] == answers[2]
    assert (
        "images need 2 layers on the first"
        in Command("serve", folder("qwen3-vl"), "-pp", 4, "--port", 0).refusal()
    )


@cuda_harness.needs_harness
@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ((*FLOAT32, "-tp", 2, *CHUNKS), golden.FLOAT32_TOLERANCE),
        (("--dtype", "float16", "--max-num-batched-tokens", 1), golden.DEFAULT_DTYPE_TOLERANCE),
    ],
    ids=["float32 on two", "graphs"],
)
def test_the_cuda_back_end_does_too(folder, options, tolerance, thorough):
    with cuda_harness.serve(folder("qwen3-vl"), *options) as server:
        assert server.shards()[0]["device"].startswith("cuda")
        assert_matches_transformers(
            server, "qwen3-vl", tolerance=tolerance, part=golden.ALL if thorough else slice(1, 2)
        )


def test_a_hit_in_the_prefix_cache_keeps_the_positions(viewer):
    picture = noise(64, 56, "cached")
    turns = [[picture, "Say what it is, at some length, please."]]
    first, *counts = work(viewer, turns)
    assert counts == [0, 1]
    again, cached, tiles = work(viewer, turns)
    assert (again, tiles) == (first, 0) and cached > 56 + PAGE_TOKENS

    turns += [["Noise."], ["And ", noise(30, 50, "second"), picture, "?"]]
    later, cached, tiles = work(viewer, turns)
    assert tiles == 1 and cached > 56 + PAGE_TOKENS
    assert work(viewer, turns, cache_salt="cold") == (later, 0, 0)

    # The same bytes in another shape are another image.
    turned = noise(56, 64)
    turned.frombytes(picture.tobytes())
    assert work(viewer, [[turned, turns[0][1]]])[1:] == (0, 1)


def test_choices_share_an_image(viewer):
    turns = [[noise(100, 60, "choices"), "Hi"]]
    sampled, _, tiles = work(viewer, turns, n=3, temperature=1, seed=1)
    assert tiles == 1 and len({tuple(each["token_ids"]) for each in sampled}) == 3
    assert sampled[0] == ask(viewer, turns, temperature=1, seed=1, cache_salt="alone")["choices"][0]


def test_chunks_preemption_and_a_small_store_change_no_bit(folder, name, viewer):
    cases = [([[noise(30 + 9 * index, 60, f"crowd {index}"), "Hi"]], {}) for index in range(8)]
    expected = choices(ask_all(viewer, cases, max_tokens=150))
    limits = ("--kv-cache-memory-bytes", "500K", "--image-cache-tokens", 1, "--max-num-seqs", 8, *CHUNKS)
    with Server(folder(name), *FLOAT32, "-tp", 2, "--threads", 1, *limits) as server:
        assert choices(ask_all(server, cases, max_tokens=150)) == expected
        assert (
            work(server, cases[0][0], cache_salt="again")[2]
            + work(server, cases[1][0], cache_salt="again")[2]
            > 0
        )
        assert server.scheduler()["preemptions"] > 0
        server.wait_until_idle()


def test_a_shard_that_dies_at_an_image_changes_no_bit(viewer):
    turns = [[noise(70, 50, "interrupted"), "Hi"]]
    replayed, tiles = test_images.work_through_a_lost_shard(viewer, turns)
    assert tiles == 2
    assert work(viewer, turns, cache_salt="undisturbed") == (replayed, 0, 0)


def test_text_cannot_stand_for_an_image(viewer):
    picture = noise(20, 20)
    for forged in ("<|image_pad|>", TAG):
        assert "stands 2 times" in refusal(viewer, CHAT, {"messages": chat([forged, picture])})
        assert work(viewer, [[forged]])[2] == 0
    listed = ask(viewer, [["A <image>?"]], images=[image_part(picture)["image_url"]["url"]])
    assert listed["choices"] == ask(viewer, [["A ", picture, "?"]])["choices"]
    assert listed["prompt_token_ids"].count(IMAGE_TOKEN) == 4


def test_what_the_model_cannot_take_is_refused_by_name(viewer):
    video = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
    assert "video_url" in refusal(viewer, CHAT, {"messages": [{"role": "user", "content": [video]}]})
    for picture, settings, reason in [
        (noise(201, 1), {}, "at most 200 times"),
        (noise(160, 160), {"max_pixels": 10**6}, "400 tokens; the limit is 200"),
        (noise(9, 9), {"min_pixels": 10**9}, "min_pixels"),
        (noise(9, 9), {"size": {"height": 9}}, "size must be an object"),
        (noise(9, 9), {"patch_size": 14}, "patch_size must be 4"),
        (noise(9, 9), {"resample": 1}, "bicubic"),
    ]:
        assert reason in refusal(viewer, CHAT, {"messages": chat([picture]), "mm_processor_kwargs": settings})


def test_plan_counts_the_tower(folder, name, viewer):
    assert planned_weight_bytes(folder(name), 2, *FLOAT32) == [
        each["weight_bytes"] for each in viewer.shards()
    ]


def test_without_images_there_is_no_tower(folder, tmp_path):
    tensors = qwen_image_models.tensors_of("qwen3-vl")
    text = {name: values for name, values in tensors.items() if "visual" not in name}
    towerless = qwen_image_models.write_model(tmp_path / "towerless", "qwen3-vl", tensors=text)
    assert "--language-model-only" in Command("serve", towerless, "--port", 0, "--device", "cpu").refusal()
    bare = qwen_image_models.write_model(tmp_path / "bare", "qwen3-vl")
    (bare / "preprocessor_config.json").unlink()
    for model, options, cause in [
        (towerless, ("--language-model-only",), "--language-model-only"),
        (folder("qwen3-vl"), ("--limit-mm-per-prompt", '{"image": 0}'), "--limit-mm-per-prompt"),
        (bare, (), "no preprocessor_config.json"),
    ]:
        with Server(model, *SMALL, *FLOAT32, *options) as server:
            assert_matches_transformers(server, "qwen3-vl", part=slice(-1, None))
            assert cause in refusal(server, CHAT, {"messages": chat([noise(9, 9)])})
            assert "is not used" not in server.log and "are not used" not in server.log
            assert [server.weight_bytes()] == planned_weight_bytes(model, 1, *FLOAT32, *options)
            assert [server.weight_bytes()] < planned_weight_bytes(folder("qwen3-vl"), 1, *FLOAT32)


def test_the_folders_largest_image_needs_the_operators_word(tmp_path):
    """It also has the tower's tensors under their older names."""
    tensors = qwen_image_models.tensors_of("qwen3-vl")
    tensors = {name.replace("model.visual.", "visual."): values for name, values in tensors.items()}
    model = qwen_image_models.write_model(tmp_path, "qwen3-vl", tensors=tensors)
    (model / "preprocessor_config.json").write_text(json.dumps(PROCESSOR | area(64, 1 << 24)))
    layouts = [(), ("--mm-processor-kwargs", json.dumps({"max_pixels": 1 << 20}))]
    with servers(model, *layouts) as running:
        prompts = [
            each.post("/tokenize", {"messages": chat([noise(800, 800)])})["tokens"] for each in running
        ]
        assert [prompt.count(IMAGE_TOKEN) for prompt in prompts] == [4096, 10000]
        assert ["scaled down to 262144 pixels" in each.log for each in running] == [True, False]


def test_deepstack_adds_nothing_to_a_soft_prompt_in_an_images_old_place(folder, tmp_path):
    prompt_models.write_adapter(tmp_path, "short", uniform("soft", (5, 64), -0.6, 0.6), token_dim=64)
    options = (*FLOAT32, "--prompt-adapters", f"soft={tmp_path}", "--image-cache-tokens", 1)
    with servers(folder("qwen3-vl"), (), ("--language-model-only",), options=options) as (full, plain):
        ask_all(full, [([[noise(64, 56, f"filler {index}")]], {}) for index in range(24)], max_tokens=1)
        assert choices([ask(full, [["Hi"]], model="soft")]) == choices([ask(plain, [["Hi"]], model="soft")])


@pytest.mark.parametrize("like", ["qwen3.5-moe-fp8", "nemotron-h-nvfp4"])
def test_a_quantized_text_model_may_have_a_tower_of_floats(tmp_path, like):
    model = qwen_image_models.write_quantized(tmp_path, like)
    cases = [([[noise(40, 30, name)]], {}) for name in "ab"]
    with servers(model, (), ("-tp", 2), options=FLOAT32) as running:
        alone, split = (
            [each[0]["logprobs"]["content"][0]["logprob"] for each in choices(ask_all(server, cases))]
            for server in running
        )
    assert split == pytest.approx(alone, abs=golden.FLOAT32_TOLERANCE) and alone[0] != alone[1]
