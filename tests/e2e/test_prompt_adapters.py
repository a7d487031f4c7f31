"""Prompt tuning against PEFT, and what virtual tokens mean for counts, limits and the prefix cache."""

import contextlib
import functools
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import cuda_harness
import golden
import lora_models
import prompt_models
from serving import Command, Server
from tiny_models import CONTEXT

PROMPT = prompt_models.PROMPTS[-1]
VIRTUAL = prompt_models.ADAPTERS["long"].virtual_tokens


def write_adapter(folder, name, **changes):
    return prompt_models.write_adapter(folder, name, **golden.load(f"prompt-{name}")[0]["config"] | changes)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("prompts")
    for name, adapter in prompt_models.ADAPTERS.items():
        base = prompt_models.write_base(root / adapter.base, adapter.base)
        write_adapter(root / name, name, base_model_name_or_path=f"../{base.name}")
    lora_models.write_adapter(root / "lora", "plain")
    return root


@pytest.fixture(scope="module")
def start(folders):
    """Gives the server with these options."""
    modules = ["--prompt-adapters", *(f"{name}={folders / name}" for name in ("short", "long"))]
    with contextlib.ExitStack() as stack:

        @functools.cache
        def server(*options):
            usual = ["--dtype", "float32", "--threads", 1, "--served-model-name", "tiny"]
            return stack.enter_context(Server(folders / "grouped", *modules, *usual, *options))

        yield server


@pytest.fixture
def server(start, folders):
    return start("-tp", 2, "--lora-dir", folders)


def assert_matches_peft(server, name, model):
    adapter = SimpleNamespace(complete=functools.partial(server.complete, model=model))
    golden.assert_matches_in_float32(adapter, f"prompt-{name}")
    for case in golden.load(f"prompt-{name}"):
        (choice,) = server.complete(case["prompt_ids"], model=model, echo=True, max_tokens=0)
        first, *logprobs = choice["logprobs"]["token_logprobs"]
        assert first is None and choice["logprobs"]["tokens"] == [
            f"token_id:{id}" for id in case["prompt_ids"]
        ]
        assert logprobs == pytest.approx(case["prompt_logprobs"], abs=golden.FLOAT32_TOLERANCE)


@pytest.mark.parametrize(
    "layout", [("-tp", 1, "--max-num-batched-tokens", 7), None, ("-tp", 3), ("-pp", 2)], ids=str
)
def test_matches_peft(start, server, layout):
    for name in ("short", "long"):
        assert_matches_peft(start(*layout) if layout else server, name, name)


@pytest.mark.parametrize("name", ["scaled", "learned-positions"])
def test_served_by_itself_it_matches_peft_on_other_families(folders, name):
    with Server(folders / name, "--dtype", "float32", "--threads", 1, "-tp", 2) as server:
        assert_matches_peft(server, name, server.name)


@cuda_harness.needs_harness
def test_the_cuda_kernels_match_peft_in_the_harness(folders):
    with cuda_harness.serve(folders / "short", "--dtype", "float32") as server:
        assert server.shards()[0]["device"] != "cpu"
        assert_matches_peft(server, "short", server.name)


def test_virtual_tokens_take_context_and_are_not_counted_or_echoed(server):
    cards = {card["id"]: card["max_model_len"] for card in server.get("/v1/models")["data"]}
    assert (cards["tiny"], cards["long"]) == (CONTEXT, CONTEXT - VIRTUAL)
    body = {"model": "long", "prompt": [7] * (CONTEXT - VIRTUAL - 2), "ignore_eos": True}
    for cached in (0, CONTEXT - 16 - VIRTUAL):
        usage = server.post("/v1/completions", body | {"cache_salt": "counts"})["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(body["prompt"]), 2)
        assert usage["prompt_tokens_details"]["cached_tokens"] == cached
    status, text = server.request("POST", "/v1/completions", body | {"max_tokens": 3})
    assert status == 400 and f"{VIRTUAL} virtual tokens" in text
    cut = body | {"prompt": [7] * CONTEXT, "truncate_prompt_tokens": -1, "max_tokens": 5}
    assert server.post("/v1/completions", cut)["usage"]["prompt_tokens"] == CONTEXT - VIRTUAL - 5
    plain, echoed = (server.complete("Hello", model="long", echo=echo)[0]["text"] for echo in (False, True))
    assert echoed == "Hello" + plain


def test_a_penalty_falls_only_on_real_tokens(server):
    """With only tokens that the prompt lacks to choose from, the penalty changes nothing."""
    for rivals in ([0, 1], [2, 3]):
        fields = {
            "model": "long",
            "allowed_token_ids": rivals,
            "max_tokens": 1,
            "n": 16,
            "temperature": 5,
            "seed": 1,
        }
        assert server.complete([9], **fields) == server.complete([9], repetition_penalty=1000, **fields)


def test_in_a_mixed_batch_and_from_the_cache_each_equals_its_cold_result(server):
    kinds = [{}, {"num_beams": 3, "n": 2}, {"n": 2, "temperature": 1, "seed": 2}]
    cases = [{"model": model, **kind} for model in ("short", "long", "lora", "tiny") for kind in kinds]
    cold = [server.complete(PROMPT, cache_salt=str(case), **case) for case in cases]
    assert len(set(map(json.dumps, cold))) == len(cases)
    before = server.cached_tokens()
    with ThreadPoolExecutor(len(cases)) as pool:
        assert list(pool.map(lambda case: server.complete(PROMPT, **case), cases * 2)) == cold * 2
    assert server.cached_tokens() > before


def test_new_rows_under_an_old_name_never_meet_the_old_pages(server, folders):
    for rows in (np.full((VIRTUAL, 144), 0.25, np.float32), None):
        write_adapter(folders / "moving", "long", rows=rows)
        reply = server.complete(PROMPT, model="moving")
        assert (reply == server.complete(PROMPT, model="long")) == (rows is None)


def test_a_wrong_one_is_refused_with_the_cause(folders, tmp_path):
    for changes, cause in [
        ({"rows": np.zeros((5, 100), np.float32)}, "[5, 100]"),
        ({"num_virtual_tokens": 6}, "[6, 144]"),
        ({"rows": np.full((5, 144), np.nan, np.float32)}, "not finite"),
        ({"rows": np.zeros((CONTEXT, 144), np.float32), "num_virtual_tokens": CONTEXT}, "no room"),
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
    ]:
        module = f"a={write_adapter(tmp_path, 'short', **changes)}"
        assert (
            cause in Command("serve", folders / "grouped", "--prompt-adapters", module, "--port", 0).refusal()
        )


def test_min_tokens_counts_from_the_end_of_the_virtual_tokens_and_the_prompt(server):
    fields = {"min_tokens": 3, "stop_token_ids": [7], "logit_bias": {7: 100}}
    (choice,) = server.complete(PROMPT, model="long", **fields)
    assert choice["token_ids"].index(7) == 3
