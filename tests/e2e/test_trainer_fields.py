"""What trainers read: logprobs in each mode, long and chosen lists of them, and token ids in and out."""

import math

import numpy as np
import pytest

import cuda_harness
import golden
from drafted import OFF, accepted
from serving import Server
from test_decoding import CASES, FLOAT32, PROMPTS
from trainer import error_of

GENERATE = "/inference/v1/generate"
VOCABULARY = 267
MODES = ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")


def expected_in(mode, case):
    source, form = mode.split("_")
    logits = {token: value for token, value in enumerate(case[source]) if value is not None}
    shift = math.log(sum(map(math.exp, logits.values()))) if form == "logprobs" else 0
    return {token: value - shift for token, value in logits.items()}


def assert_modes_match(server, mode):
    for case in CASES["modes"]:
        expected = expected_in(mode, case)
        prompt = PROMPTS[case["prompt_length"]]
        (choice,) = server.complete(prompt, logprobs=VOCABULARY, seed=1, **case["fields"])
        assert golden.top_logprobs(choice) == [pytest.approx(expected, abs=golden.FLOAT32_TOLERANCE)]
        (chosen,) = choice["logprobs"]["token_logprobs"]
        assert chosen == golden.top_logprobs(choice)[0][choice["token_ids"][0]]

        # A short list, or none, takes another way through the sampler.
        for count in (0, 3):
            (short,) = server.complete(prompt, logprobs=count, seed=1, **case["fields"])
            assert short["logprobs"]["token_logprobs"] == pytest.approx([chosen], abs=1e-5)
        listed = [3, 200, 64, 266]
        (some,) = server.complete(prompt, logprobs=0, logprob_token_ids=listed, seed=1, **case["fields"])
        (top,) = golden.top_logprobs(some)
        wanted = {token: expected.get(token, -9999) for token in [*listed, *choice["token_ids"]]}
        assert top == pytest.approx(wanted, abs=golden.FLOAT32_TOLERANCE)


@pytest.mark.parametrize(("mode", "shards"), list(zip(MODES, (2, 1, 3, 2), strict=True)))
def test_each_mode_matches_transformers(tiny_model, mode, shards):
    with Server(
        tiny_model(), *FLOAT32, "-tp", shards, "--logprobs-mode", mode, "--max-logprobs", -1
    ) as server:
        assert_modes_match(server, mode)
        (choice,) = server.complete(PROMPTS[17], max_tokens=1, temperature=0.3, top_k=2, echo=True)
        (case,) = (each for each in CASES["scores"] if each["prompt_length"] == 17)
        is_raw = choice["logprobs"]["token_logprobs"][1:17] == pytest.approx(case["logprobs"], abs=1e-3)
        assert is_raw == mode.endswith("logprobs")


@cuda_harness.needs_harness
@pytest.mark.long
def test_so_they_do_on_gpus(tiny_model):
    options = (*FLOAT32, "-tp", 2, "--logprobs-mode", "processed_logprobs", "--max-logprobs", 300)
    options += ("--max-model-len", 32, "--max-num-seqs", 1, "--max-num-batched-tokens", 17)
    with cuda_harness.serve(tiny_model(), *options) as server:
        assert_modes_match(server, "processed_logprobs")


def test_no_mode_changes_a_token_and_no_draft_a_logprob(tiny_model):
    fields = {"temperature": 0.8, "top_p": 0.9, "seed": 2, "max_tokens": 40, "frequency_penalty": 0.3}
    with Server(tiny_model(), OFF) as raw:
        (plain,) = raw.complete(PROMPTS[17], **fields)
    with Server(tiny_model(), "--logprobs-mode", "processed_logprobs", "--max-logprobs", 100) as server:
        (alone,) = server.complete(PROMPTS[17], **fields | {"logprobs": 100})
        prediction = {"type": "content", "content": plain["token_ids"]}
        assert server.complete(PROMPTS[17], **fields | {"logprobs": 100}, prediction=prediction) == [alone]
        assert alone["token_ids"] == plain["token_ids"] and accepted(server) > 10
        sums = [np.exp(list(top.values())).sum() for top in golden.top_logprobs(alone)]
        assert sums == pytest.approx([1] * 40, abs=1e-5)


def test_max_logprobs_is_the_limit(tiny_model, server):
    def refusal(running, path, **fields):
        status, message = error_of(running, "POST", path, {"max_tokens": 1} | fields)
        assert status == 400
        return message

    chat = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
    assert "--max-logprobs" in refusal(server, "/v1/completions", prompt="Hi", logprobs=21)
    with Server(tiny_model(), "--max-logprobs", 100, "-tp", 2) as roomy:
        reply = roomy.post("/v1/chat/completions", chat | {"top_logprobs": 100, "max_tokens": 2})
        assert [len(token["top_logprobs"]) for token in reply["choices"][0]["logprobs"]["content"]] == [
            100
        ] * 2
        (choice,) = roomy.complete([1, 2, 3], max_tokens=1, prompt_logprobs=100)
        assert all(len(scores) in (100, 101) for scores in choice["prompt_logprobs"][1:])
        assert "100" in refusal(roomy, "/v1/chat/completions", **chat, top_logprobs=101)
        assert "100" in refusal(roomy, "/v1/completions", prompt="Hi", prompt_logprobs=101)


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": 0, "logprob_token_ids": [VOCABULARY]},
        {"logprobs": 0, "logprob_token_ids": "1"},
        {"logprobs": 0, "logprob_token_ids": list(range(257))},
        {"logprob_token_ids": [1]},
    ],
    ids=["unknown", "text", "too many", "without logprobs"],
)
def test_bad_lists_of_tokens_are_refused(server, fields):
    status, message = error_of(server, "POST", "/v1/completions", {"prompt": "Hi"} | fields)
    assert status == 400 and "logprob_token_ids" in message


def test_token_ids_go_in_and_come_out(server):
    sampling = {"max_tokens": 7, "temperature": 1, "seed": 4, "logprobs": 2, "n": 2, "ignore_eos": True}
    expected = server.complete(PROMPTS[17], **sampling)
    body = {"token_ids": PROMPTS[17], "sampling_params": sampling, "request_id": "own"}
    reply = server.post(GENERATE, body)
    assert reply["request_id"] == "generate-tokens-own" and reply["usage"]["completion_tokens"] == 14
    *events, done = server.events(GENERATE, body | {"stream": True})
    assert done == "[DONE]"
    for choice, wanted in zip(reply["choices"], expected, strict=True):
        assert (choice["token_ids"], choice["finish_reason"]) == (wanted["token_ids"], "length")
        assert choice["weight_versions"] == [{"version": "default", "start": 0, "end": 7}]
        content = choice["logprobs"]["content"]
        assert [token["logprob"] for token in content] == wanted["logprobs"]["token_logprobs"]
        tops = [{each["token_id"]: each["logprob"] for each in token["top_logprobs"]} for token in content]
        assert tops == golden.top_logprobs(wanted)
        own = [part for event in events for part in event["choices"] if part["index"] == choice["index"]]
        assert [token for part in own for token in part["logprobs"]["content"]] == content


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"sampling_params": {}}, "token_ids must be a list"),
        ({"token_ids": [VOCABULARY], "sampling_params": {}}, str(VOCABULARY)),
        ({"token_ids": [1], "sampling_params": []}, "sampling_params"),
        ({"token_ids": [1], "sampling_params": {"top_p": 2}}, "top_p"),
        ({"token_ids": [1], "sampling_params": {}, "features": {"mm_hashes": {}}}, "features"),
    ],
    ids=str,
)
def test_a_bad_request_for_tokens_is_refused(server, body, message):
    status, text = error_of(server, "POST", GENERATE, body)
    assert status == 400 and message in text
