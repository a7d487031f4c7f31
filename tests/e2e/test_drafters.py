"""Models that draft: their logits are right, and no reply depends on them."""

import functools
import json
import random

import pytest

import cuda_harness
import drafter_models
import family_models
import large_families
import lora_models
import tiny_models
from drafted import OFF, accepted, answer, answer_all, configured, proposed, random_requests
from drafter_models import DEPTH, EAGLES, MTPS, PROMPT
from serving import TRIREME, Command, Server
from test_plan import plan
from test_speculation import EXACT, stream_through_a_kill
from test_windows import CONFIGS as WINDOWED
from tiny_models import Recipe

RUN_DRAFTER = TRIREME.parent / "tests/unit/run_drafter"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Gives a target's folder and the settings of its drafter."""

    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        if name in EAGLES or name in MTPS:
            return drafter_models.write_pair(folder, name)
        if name == "windows":
            config = WINDOWED["mixed"] | {"head_dim": 64, "sliding_window": 9, "num_hidden_layers": 16}
            target = family_models.write_model(folder / "target", family_models.Model(config))
            drafter = family_models.Model(config | {"num_hidden_layers": 1})
            return target, {"model": str(family_models.write_model(folder / "drafter", drafter))}
        return write_mostly_idle_target(folder)

    return write


def write_mostly_idle_target(folder):
    """Only the first of its 24 layers adds anything, so that layer alone drafts without a mistake."""
    config = drafter_models.TARGET | {"num_hidden_layers": 24}
    tensors = tiny_models.random_tensors(config)
    for name, values in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")) and ".0." not in name:
            values[:] = 0
    drafter = tiny_models.write_model(folder / "drafter", Recipe(config | {"num_hidden_layers": 1}, "BF16"))
    target = tiny_models.write_model(folder / "target", Recipe(config, "BF16"), tensors)
    return target, {"method": "draft_model", "model": str(drafter)}


def assert_drafts_match(pair, name, device, ranks, stages, team):
    target, settings = pair(name)
    arguments = (target, json.dumps(settings), device, stages, team, *PROMPT)
    status, output = cuda_harness.run(RUN_DRAFTER, *arguments, ranks=ranks)
    assert status == 0, output
    lines = map(json.loads, drafter_models.GOLDEN.read_text().splitlines())
    expected = next(line["drafts"] for line in lines if line["name"] == name)
    drafted = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert len(drafted) > 20 and len({(line["slot"], line["place"]) for line in drafted}) == 2 * DEPTH
    for line in drafted:
        assert dict(line["top"]) == pytest.approx(dict(expected[str(line["known"])][line["place"]]), abs=2e-4)


@pytest.mark.parametrize(
    ("name", "ranks", "stages", "team"),
    [
        ("eagle3-original", 1, 1, 1),
        ("eagle3-original", 4, 1, 2),
        ("eagle3-speculators", 3, 1, 1),
        ("eagle3-qwen3", 3, 3, 1),
        ("deepseek-v3", 3, 1, 3),
        ("deepseek-v3.2", 2, 1, 2),
        ("deepseek-v4", 1, 1, 1),
        ("deepseek-v4", 3, 1, 1),
        ("deepseek-v4", 4, 2, 2),
        ("glm4-moe", 4, 2, 1),
        ("glm-5", 1, 1, 1),
        ("qwen3-next", 2, 1, 1),
        ("qwen3.5", 2, 2, 1),
        ("qwen3.5-moe", 1, 1, 1),
    ],
    ids=str,
)
def test_against_speculators_and_transformers(pair, name, ranks, stages, team):
    assert_drafts_match(pair, name, "cpu", ranks, stages, team)


@cuda_harness.needs_harness
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "ranks", "stages", "team"),
    [
        ("eagle3-speculators", 2, 2, 1),
        ("qwen3.5", 2, 1, 1),
        ("deepseek-v3", 2, 1, 2),
        ("glm-5", 1, 1, 1),
        ("deepseek-v4", 2, 1, 1),
    ],
    ids=str,
)
def test_the_same_in_cuda(pair, name, ranks, stages, team, thorough):
    if name == "glm-5" and not thorough:
        pytest.skip("--thorough runs it")
    assert_drafts_match(pair, name, "cuda", ranks, stages, team)


def warm_requests(seed, count, **options):
    """At a high temperature the shared noise decides, so that even a random drafter is often right."""
    for request in random_requests(seed, count, **options):
        yield request | ({"temperature": 9} if request["seed"] % 2 else {})


LAYOUTS = [("-tp", 2), ("-pp", 2), ("-tp", 2, "-dcp", 2), ("-tp", 1), ("-dp", 2), ("-tp", 2, "-pp", 2)]
SMALL_POOLS = {"eagle3-qwen3": 250_000, "qwen3-next": 900_000, "windows": 1_200_000, "idle": 260_000}
SMALL_POOLS["deepseek-v4"] = 2_000_000


@pytest.mark.parametrize("name", SMALL_POOLS)
def test_random_requests_get_the_same_bits(pair, name, thorough):
    target, settings = pair(name)
    # A random drafter is wrong on greedy requests. They come first, before the clock can rule it out.
    greedy = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    requests = [*(greedy | {"prompt": [i, 7]} for i in range(3)), *warm_requests(name, 32)]
    with Server(target, *EXACT, OFF) as plain:
        expected = answer_all(plain, requests, 8)
    first = list(SMALL_POOLS).index(name)
    for seed in range(first, first + (12 if thorough else 2)):
        dice = random.Random(seed)
        layout = LAYOUTS[seed % len(LAYOUTS)]
        depth = dice.choice([1, 3, 99])
        options = [*layout, *configured(**settings, num_speculative_tokens=depth, prompt_lookup_min=32)]
        options += ["--max-num-seqs", dice.choice([3, 6]), "--max-num-batched-tokens", dice.randint(9, 90)]
        options += ["--kv-cache-memory-bytes", SMALL_POOLS[name] if seed % 2 else "16M"]
        with Server(target, *EXACT, *options) as server:
            assert answer_all(server, requests, 1 if "-pp" in layout else dice.choice([3, 6])) == expected, (
                options
            )
            assert 10 < accepted(server) < proposed(server), options
            server.wait_until_idle()


SAMPLED = {"max_tokens": 60, "temperature": 1, "top_k": 40, "ignore_eos": True, "return_token_ids": True}


def test_a_drafter_that_computes_what_its_target_does_is_never_wrong(pair):
    """So its cache is right through shared prefixes, forks, chunks and preemption, and so is its noise."""
    target, settings = pair("idle")
    requests = [SAMPLED | {"prompt": PROMPT + [i] * (2 * i), "n": 1 + i % 2, "seed": i} for i in range(12)]
    options = ("--kv-cache-memory-bytes", 600_000, "--max-num-batched-tokens", 24, "-tp", 2)
    options += ("--threads", 1, "--max-model-len", 128)
    with Server(target, *options, *configured(**settings, prompt_lookup_min=32)) as server:
        assert "drafts come from a draft model" in server.log
        answer_all(server, requests, 3)
        answer_all(server, [*requests[:4], requests[0] | {"n": 8}], 1)  # the pool holds four of those
        assert server.scheduler()["preemptions"] > 0
        assert accepted(server) == proposed(server) > 50


def test_a_request_comes_through_a_killed_shard_with_its_drafter(pair):
    target, settings = pair("idle")
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 400, "ignore_eos": True}
    request |= {"temperature": 1, "seed": 1, "logprobs": True}
    with Server(target, "--threads", 1, "-tp", 2, *configured(**settings, quantization="int8")) as server:
        expected = server.post("/v1/chat/completions", request)["choices"][0]["logprobs"]["content"]
        before = accepted(server)
        assert stream_through_a_kill(server, request) == expected
        assert server.get("/cluster")["replayed_sequences"] == 1 and accepted(server) > before + 150


@cuda_harness.needs_harness
@pytest.mark.long
def test_cuda_graphs_and_adapters_get_the_same_bits(tmp_path):
    lora_models.write_adapter(tmp_path / "adapter", "plain")
    target = lora_models.write_base(tmp_path / "base", lora_models.ADAPTERS["plain"].base)
    config = json.loads((target / "config.json").read_text()) | {"num_hidden_layers": 1}
    drafter = tiny_models.write_model(tmp_path / "drafter", Recipe(config, "BF16"))
    # These come first, before the clock can show that no drafter pays in the harness.
    requests = [
        SAMPLED | {"prompt": [i], "temperature": 100, "top_k": 0, "max_tokens": 24, "seed": i} for i in (1, 2)
    ]
    requests += warm_requests("cuda", 6, longest=24, models=["tuned"])
    options = (target, "--lora-modules", f"tuned={tmp_path / 'adapter'}", "--deterministic")
    options += ("--max-model-len", 96, "--max-num-batched-tokens", 8)
    with cuda_harness.serve(*options, OFF) as plain:
        expected = answer_all(plain, requests, 4)
    with cuda_harness.serve(*options, *configured(model=str(drafter), prompt_lookup_min=32)) as server:
        assert answer_all(server, requests, 2) == expected
        assert accepted(server) > 5, proposed(server)


def changed_eagle(folder, **changes):
    drafter_models.write_eagle(folder, "eagle3-original")
    (folder / "config.json").write_text(json.dumps(EAGLES["eagle3-original"] | changes))
    return configured(model=str(folder))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 400}, "vocab_size is 400 and the served model's is 331"),
        ({"target_hidden_size": 64}, "made for a model whose hidden_size is 64"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 8]}}, "which are 0 to 7"),
        ({"draft_vocab_size": 151}, "the drafter: tensor d2t has shape [150]"),
        ({"norm_before_fc": True}, "the drafter: tensor input_norm.weight is missing"),
    ],
    ids=str,
)
def test_a_drafter_that_does_not_fit_is_refused(pair, tmp_path, changes, message):
    options = ("--port", 0, "--device", "cpu", *changed_eagle(tmp_path, **changes))
    assert message in Command("serve", pair("eagle3-original")[0], *options).refusal()


def test_a_drafter_that_we_lack_leaves_the_lookup(pair, tmp_path):
    target = pair("eagle3-original")[0]
    recurrent = large_families.write_model(tmp_path / "recurrent", "qwen3-next")
    for flags, reason in [
        (configured(method="mtp"), "not supported for model_type llama"),
        (changed_eagle(tmp_path, speculators_model_type="dflash"), "its method is not supported"),
        (configured(model=str(recurrent)), "with recurrent layers"),
    ]:
        with Server(target, *flags) as server:
            assert reason in server.log and "drafts come from the lookup alone" in server.log
            answer(server, SAMPLED | {"prompt": PROMPT, "allowed_token_ids": [7]})
            assert accepted(server) > 20


def test_plan_counts_the_drafter_as_the_shards_do(pair):
    target, settings = pair("eagle3-qwen3")
    options = (
        "-pp",
        2,
        "-tp",
        1,
        "--device",
        "cpu",
        "--kv-cache-memory-bytes",
        "4M",
        *configured(**settings),
    )
    with Server(target, *options) as server:
        for planned, running in zip(
            plan(target, *options)["layouts"][0]["shards"], server.shards(), strict=True
        ):
            assert planned["weight_bytes"] == running["weight_bytes"]
            assert planned["kv_bytes"] == running["kv_bytes"]
