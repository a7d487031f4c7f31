"""Images in chats: transformers' answers on every layout and back end, the caches, and faults."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import cuda_harness
import golden
import image_models
from image_models import ROWS_PER_TILE, chat, edge, noise
from serving import Command, Server, wait_until
from traffic import wait_for_restart

FLOAT32 = ("--dtype", "float32")
PAGE_TOKENS = 16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return image_models.write_model(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="module")
def viewer(model):
    with Server(model, *FLOAT32, "-tp", 2) as running:
        yield running


def ask(server, turns, settings=None, **fields):
    body = {"messages": chat(*turns), "mm_processor_kwargs": settings, "max_tokens": 8, "temperature": 0}
    body |= {"ignore_eos": True, "logprobs": True, "top_logprobs": 10, "return_tokens_as_token_ids": True}
    return server.post("/v1/chat/completions", body | {"return_token_ids": True} | fields)


def ask_all(server, cases, **fields):
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(lambda case: ask(server, *case, **fields), cases))


def choices(replies):
    return [reply["choices"] for reply in replies]


def largest_error(reply, case):
    """Of the logprobs of the reference's likeliest tokens, up to the first step that chooses another."""
    assert reply["prompt_token_ids"] == case["prompt_ids"]
    errors = []
    for step, expected in zip(reply["choices"][0]["logprobs"]["content"], case["steps"], strict=True):
        top = {each["token"]: each["logprob"] for each in step["top_logprobs"]}
        errors += [abs(top[f"token_id:{token}"] - logprob) for token, logprob in expected]
        if step["token"] != f"token_id:{expected[0][0]}":
            break
    return max(errors)


def assert_matches_transformers(
    server,
    tolerance=golden.FLOAT32_TOLERANCE,
    part=golden.ALL,
    name="idefics3",
    asked=image_models.tiny_cases,
):
    replies, cases = ask_all(server, asked()[part]), golden.load(name, part=part)
    error = max(largest_error(*pair) for pair in zip(replies, cases, strict=True))
    print(f"largest logprob error {error:.2g}")
    assert error <= tolerance
    if tolerance == golden.FLOAT32_TOLERANCE:
        assert [each[0]["token_ids"] for each in choices(replies)] == list(map(golden.greedy_tokens, cases))
    return choices(replies)


def test_two_shards_match_transformers(viewer):
    assert_matches_transformers(viewer)


def test_one_shard_three_shards_and_stages_do_too_with_the_same_bits(model):
    answers = []
    for layout in [("-tp", 1), ("-tp", 3), ("-tp", 2, "-pp", 2, "--tensor-split", "3,1")]:
        with Server(model, *FLOAT32, *layout, "--deterministic", "--threads", 1) as server:
            answers.append(assert_matches_transformers(server))
    assert answers[0] == answers[1] == answers[2]


@cuda_harness.needs_harness
@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ((*FLOAT32, "-tp", 2), golden.FLOAT32_TOLERANCE),
        # A chunk of one row runs as a graph.
        (("--dtype", "float16", "--max-num-batched-tokens", 1), golden.DEFAULT_DTYPE_TOLERANCE),
    ],
    ids=["float32 on two", "graphs"],
)
def test_the_cuda_back_end_does_too(model, options, tolerance, thorough):
    with cuda_harness.serve(model, *options) as server:
        assert server.shards()[0]["device"].startswith("cuda")
        assert_matches_transformers(server, tolerance, golden.ALL if thorough else slice(3, 5))


def work(server, turns, **fields):
    """The choices, the tokens found in the prefix cache, and the tiles that passed the tower."""
    before = server.scheduler()["image_tiles_encoded"]
    reply = ask(server, turns, **fields)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"], cached, server.scheduler()["image_tiles_encoded"] - before


def test_pages_are_shared_only_by_the_same_image_and_the_tower_sees_it_once(viewer):
    picture, other = noise(132, 132, "one"), noise(132, 132, "another")
    tokens = ask(viewer, [[noise(132, 132, "a third"), "Hi"]])["prompt_token_ids"]
    assert tokens.index(image_models.IMAGE_TOKEN) < PAGE_TOKENS
    whole = (len(tokens) - 1) // PAGE_TOKENS * PAGE_TOKENS

    first, *counts = work(viewer, [[picture, "Hi"]])
    assert counts == [0, 10]
    second, *counts = work(viewer, [[other, "Hi"]])
    assert counts == [0, 10] and second != first
    assert work(viewer, [[picture, "Hi"]]) == (first, whole, 0)
    assert work(viewer, [["After other text: ", picture, "Hi"]])[1:] == (0, 0)

    # One pixel, far from the first eight tiles: their pages are shared, and no later one is.
    picture.putpixel((120, 120), (0, 255, 0))
    ninth_tile = [place for place, token in enumerate(tokens) if token == image_models.IMAGE_TOKEN][
        8 * ROWS_PER_TILE
    ]
    third, *counts = work(viewer, [[picture, "Hi"]])
    assert counts == [ninth_tile // PAGE_TOKENS * PAGE_TOKENS, 2] and third != first


def test_the_metrics_count_tiles(viewer):
    work(viewer, [[noise(9, 9, "counted")]])
    (count,) = re.findall(
        r"^trireme_image_tiles_encoded_total\S* (\d+)$", viewer.request("GET", "/metrics")[1], re.M
    )
    assert int(count) == viewer.scheduler()["image_tiles_encoded"] >= 10


def test_choices_and_beams_share_an_image(viewer):
    turns = [[noise(100, 60, "choices"), "Hi"]]
    sampled, _, tiles = work(viewer, turns, n=3, temperature=1, seed=1)
    assert tiles == 7 and len({tuple(each["token_ids"]) for each in sampled}) == 3
    assert sampled[0] == ask(viewer, turns, temperature=1, seed=1, cache_salt="alone")["choices"][0]
    beams = {"n": 2, "use_beam_search": True}
    assert work(viewer, turns, **beams)[0] == work(viewer, turns, **beams, cache_salt="cold")[0]


def test_chunks_preemption_and_a_store_of_two_tiles_change_no_bit(model, viewer):
    cases = [([[noise(60 + 9 * index, 100, f"crowd {index % 5}"), "Hi"]], {}) for index in range(8)]
    shard, pages = viewer.shards()[0], viewer.scheduler()["kv_pages"]
    limits = ("--kv-cache-memory-bytes", shard["kv_bytes"] // pages * 20, "--max-num-batched-tokens", 7)
    with Server(model, *FLOAT32, "-tp", 2, *limits, "--image-cache-tokens", 2 * ROWS_PER_TILE) as server:
        expected = choices(ask_all(viewer, cases, max_tokens=90))
        assert choices(ask_all(server, cases, max_tokens=90)) == expected
        assert work(server, cases[0][0], cache_salt="again")[2] > 0, "the store has dropped no tile"
        assert server.scheduler()["preemptions"] > 0
        server.wait_until_idle()


def work_through_a_lost_shard(viewer, turns):
    """The choices, and the tiles that were sent, if a shard dies once the first tile has left."""
    before = viewer.get("/cluster")
    shard, tiles = before["replicas"][0]["shards"][1]["pid"], before["scheduler"]["image_tiles_encoded"]
    os.kill(shard, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(shard).status() == psutil.STATUS_STOPPED, "the shard to stop")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(ask, viewer, turns)
        wait_until(lambda: viewer.scheduler()["image_tiles_encoded"] > tiles, "the first tiles to leave")
        os.kill(shard, signal.SIGKILL)
        wait_for_restart(viewer, before)
        replayed = reply.result()["choices"]
    return replayed, viewer.scheduler()["image_tiles_encoded"] - tiles


def test_a_shard_that_dies_within_an_image_changes_no_bit(viewer):
    turns = [[noise(132, 132, "interrupted"), "Hi"]]
    replayed, tiles = work_through_a_lost_shard(viewer, turns)
    # Some of the ten tiles were sent to the dead shards, and then all ten to the new ones.
    assert 10 < tiles < 20
    assert work(viewer, turns, cache_salt="undisturbed") == (replayed, 0, 0)


def planned_weight_bytes(model, shards, *options):
    answer = json.loads(Command("plan", model, *options, "-tp", shards, "--device", "cpu", "--json").result())
    plan = next(layout for layout in answer["layouts"] if len(layout["shards"]) == layout["tp"] == shards)
    return [each["weight_bytes"] for each in plan["shards"]]


def test_plan_counts_the_tower(model, viewer):
    assert planned_weight_bytes(model, 2, *FLOAT32) == [each["weight_bytes"] for each in viewer.shards()]


def test_smolvlms_own_name_dummy_weights_and_quantization(tmp_path):
    names = {"architectures": ["SmolVLMForConditionalGeneration"], "model_type": "smolvlm"}
    folder = image_models.write_model(tmp_path, **names)
    with Server(
        folder, "--load-format", "dummy", "-q", "int8", "--mm-processor-kwargs", json.dumps(edge(44))
    ) as server:
        one, other = (ask(server, [[noise(90, 90, name)]]) for name in "ab")
        assert one["prompt_token_ids"].count(image_models.IMAGE_TOKEN) == ROWS_PER_TILE
        assert one["choices"] != other["choices"]
        assert server.weight_bytes() < planned_weight_bytes(folder, 1)[0]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("options", "tolerance"), [((), golden.DEFAULT_DTYPE_TOLERANCE), (FLOAT32, golden.FLOAT32_TOLERANCE)]
)
def test_smolvlm_gives_transformers_answers(request, real_model, thorough, options, tolerance):
    """One picture of one tile, or with --thorough all five, which takes minutes."""
    cases = list(zip(image_models.real_cases(), golden.load("smolvlm-256m"), strict=True))
    with Server(real_model(image_models.REAL_MODEL), "-tp", 2, *options) as server:
        for (turns, settings), case in cases if thorough else cases[:1]:
            reply = ask(server, turns, settings, max_tokens=24, ignore_eos=False)
            assert reply["choices"][0]["token_ids"] == golden.greedy_tokens(case)
            assert reply["choices"][0]["message"]["content"] == case["text"]
            print(f"{case['text']!r}: largest logprob error {largest_error(reply, case):.2g}")
            if not options and "vnni, bf16)" in server.log:
                request.applymarker(pytest.mark.xfail(reason="this CPU rounds inputs to bfloat16"))
            assert largest_error(reply, case) <= tolerance
