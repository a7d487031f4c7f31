"""Speculative decoding changes no byte, and takes fewer steps. test_drafters.py has the models that draft."""

import functools
import json
import os
import random
import signal
from pathlib import Path

import pytest

import cuda_harness
import family_models
import large_families
import lora_models
import tiny_models
from drafted import (
    OFF,
    SCHEMA,
    accepted,
    answer,
    answer_all,
    configured,
    proposed,
    random_requests,
    with_predictions,
)
from serving import Command, Server
from test_windows import CONFIGS as WINDOWED

EXACT = ("--deterministic", "--threads", 1, "--max-model-len", 128)
LAYOUTS = [("-tp", 1), ("-tp", 2), ("-pp", 2), ("-dp", 2), ("-tp", 2, "-pp", 2)]
# A pool of so many bytes holds two or three sequences.
SMALL_POOLS = {"llama": 500_000, "windows": 400_000, "qwen3-next": 900_000, "nemotron-h": 600_000}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Gives the folder and its flags."""

    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "windows":
            config = WINDOWED["mixed"] | {"head_dim": 64, "sliding_window": 9}
            return [family_models.write_model(folder, family_models.Model(config))]
        if name != "llama":
            return [large_families.write_model(folder, name)]
        lora_models.write_adapter(folder / "adapter", "plain")
        base = lora_models.write_base(folder / "base", lora_models.ADAPTERS["plain"].base)
        return [base, "--lora-modules", f"tuned={folder / 'adapter'}"]

    return write


@pytest.mark.parametrize("name", SMALL_POOLS)
def test_random_requests_and_drafts_change_no_bit(model, name, thorough):
    requests = list(random_requests(name, 48, models=["tuned"] if name == "llama" else ()))
    with Server(*model(name), *EXACT, OFF) as plain:
        expected = answer_all(plain, requests, 8)
        assert proposed(plain) == 0
    first = list(SMALL_POOLS).index(name)
    for seed in range(first, first + (40 if thorough else 5)):
        dice = random.Random(seed)
        layout = LAYOUTS[seed % len(LAYOUTS)]
        options = [*layout, *configured(num_speculative_tokens=dice.choice([1, 2, 5, 99]))]
        options += [
            "--max-num-seqs",
            dice.choice([2, 5, 64]),
            "--max-num-batched-tokens",
            dice.randint(9, 90),
        ]
        options += ["--kv-cache-memory-bytes", SMALL_POOLS[name] if seed % 2 else "16M"]
        with Server(*model(name), *EXACT, *options) as server:
            drafted = list(with_predictions(seed, requests, expected))
            assert answer_all(server, drafted, dice.choice([1, 3, 8])) == expected, options
            assert 30 < accepted(server) < proposed(server), options
            server.wait_until_idle()


@cuda_harness.needs_harness
@pytest.mark.long
@pytest.mark.parametrize(("name", "layout"), [("llama", ()), ("qwen3-next", ("-tp", 2))], ids=str)
def test_nor_in_cuda_graphs_under_deterministic(model, name, layout, thorough):
    requests = list(random_requests(name, 60 if thorough else 14, longest=24))
    options = (
        *model(name)[:1],
        "--deterministic",
        "--max-model-len",
        96,
        "--max-num-batched-tokens",
        8,
        *layout,
    )
    with cuda_harness.serve(*options, OFF) as plain:
        expected = answer_all(plain, requests, 4)
    with cuda_harness.serve(*options) as server:
        assert answer_all(server, list(with_predictions(0, requests, expected)), 2) == expected
        assert 10 < accepted(server) < proposed(server)


def steps_of(server, request):
    before = server.scheduler()["steps"]
    reply = answer(server, request)
    server.wait_until_idle()
    return server.scheduler()["steps"] - before, reply


UNGUESSABLE = {"prompt": "Hi", "max_tokens": 200, "temperature": 100, "seed": 1, "ignore_eos": True}
UNGUESSABLE |= {"return_token_ids": True}


def test_a_prediction_saves_steps_and_no_other_request_learns_from_it(server):
    steps, reply = steps_of(server, UNGUESSABLE)
    assert steps > 190
    prediction = {"type": "content", "content": reply[0][0]["token_ids"]}
    steps, again = steps_of(server, UNGUESSABLE | {"prediction": prediction})
    assert again == reply and steps < 100
    assert steps_of(server, UNGUESSABLE)[0] > 190


def test_a_chats_prediction_is_text_or_parts(reciter):
    for content in ("Hi!😀 theSTOP", [{"type": "text", "text": text} for text in ("Hi!😀", " theSTOP")]):
        before = accepted(reciter)
        reply = reciter.client.chat.completions.create(
            model=reciter.name,
            messages=[{"role": "user", "content": "?"}],
            temperature=0,
            prediction={"type": "content", "content": content},
        )
        assert reply.choices[0].message.content == tiny_models.ANSWER
        assert accepted(reciter) > before


@pytest.mark.parametrize(
    ("prediction", "message"),
    [
        ("Hi", "type is"),
        ({"type": "content"}, "must be a string"),
        ({"type": "content", "content": [{"type": "image_url"}]}, "needs a string `text`"),
        ({"type": "content", "content": [1, 9999]}, "prediction.content[1] is 9999"),
    ],
)
def test_a_bad_prediction_is_refused(server, prediction, message):
    status, text = server.request("POST", "/v1/completions", {"prompt": "Hi", "prediction": prediction})
    assert status == 400 and message in text


def test_text_that_a_grammar_forces_is_drafted(server):
    text = "Sphinx of black quartz, judge my vow: WALTZ, BAD NYMPH, FOR QUICK JIGS VEX 0123456789"
    steps, (choices, usage) = steps_of(server, UNGUESSABLE | {"structured_outputs": {"choice": [text]}})
    assert choices[0]["text"] == text and steps < usage["completion_tokens"] / 2


def test_tool_calls_and_reasoning_are_the_same(tiny_model):
    tools = [{"type": "function", "function": {"name": "launch_the_trireme", "parameters": SCHEMA}}]
    body = {"messages": [{"role": "user", "content": "<think>Go"}], "tools": tools, "tool_choice": "required"}
    body |= {"max_tokens": 150, "logprobs": True, "return_token_ids": True, "thinking_token_budget": 5}

    def calls(server, seed):
        (choice,) = server.post("/v1/chat/completions", body | {"seed": seed})["choices"]
        for call in choice["message"].get("tool_calls") or []:
            del call["id"]
        return choice

    flags = ("--tool-call-parser", "hermes", "--reasoning-parser", "qwen3", "--threads", 1)
    with Server(tiny_model(), *flags, OFF) as plain, Server(tiny_model(), *flags) as server:
        replies = [calls(plain, seed) for seed in range(8)]
        assert [calls(server, seed) for seed in range(8)] == replies
        assert any(reply["message"].get("tool_calls") for reply in replies) and accepted(server) > 100


def test_the_metrics_add_up_and_the_ceiling_holds(tiny_model):
    with Server(tiny_model(), *configured(method="ngram", num_speculative_tokens=3)) as server:
        steps, _ = steps_of(server, UNGUESSABLE | {"allowed_token_ids": [7]})
        drafts = server.metric("vllm:spec_decode_num_drafts_total")
        assert steps >= 50 and drafts < accepted(server) == proposed(server) <= 3 * drafts
        assert steps + accepted(server) == 200
        text = server.request("GET", "/metrics")[1]
        assert 'position="2"' in text and 'position="3"' not in text
        assert server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total") == accepted(server)


def test_bench_says_when_speculation_helped(server, tmp_path):
    flags = [
        "--base-url",
        server.url,
        "--num-prompts",
        1,
        "--input-len",
        8,
        "--output-len",
        99,
        "--ignore-eos",
    ]
    flags += ["--extra-body", '{"allowed_token_ids": [7]}', "--result-filename", tmp_path / "result"]
    before = accepted(server)
    run = Command("bench", *flags)
    assert "Acceptance rate (%):                     100.00" in run.result()
    assert "--no-speculative-decoding" in run.log
    result = json.loads((tmp_path / "result").read_text())
    assert result["spec_decode_accepted_tokens"] == accepted(server) - before > 40
    assert result["spec_decode_acceptance_length"] > 1.9


def test_a_method_or_a_setting_that_we_lack_is_logged(tiny_model):
    settings = {"method": "dflash", "model": "no/such", "prompt_lookup_max": 4, "new\nline": 1}
    with Server(tiny_model(), *configured(**settings)) as server:
        assert 'the method "dflash" is not supported' in server.log
        assert (
            '"prompt_lookup_max" has no effect' in server.log and r'"new\nline" has no effect' in server.log
        )
        assert steps_of(server, UNGUESSABLE | {"allowed_token_ids": [7]})[0] < 100


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "must be a JSON object"),
        ('{"num_speculative_tokens": -1}', "num_speculative_tokens"),
        ('{"rejection_sample_method": "synthetic"}', "would change replies"),
        ('{"method": "eagle3"}', "needs a model"),
    ],
)
def test_a_bad_config_is_refused(tiny_model, text, message):
    assert message in Command("serve", tiny_model(), "--port", 0, "--speculative-config", text).refusal()


def stream_through_a_kill(server, request):
    """Its tokens and logprobs. The last shard is killed after the 20th event."""
    pid = server.shards()[-1]["pid"]
    reply = server.send("POST", "/v1/chat/completions", request | {"stream": True}).getresponse()
    tokens = []
    for line in reply:
        if line.startswith(b"data: {") and (logprobs := json.loads(line[6:])["choices"][0].get("logprobs")):
            tokens += logprobs["content"]
        if len(tokens) >= 20 and pid:
            os.kill(pid, signal.SIGKILL)
            pid = None
    return tokens


@pytest.mark.hub
@pytest.mark.long
def test_real_weights_give_the_same_bits_through_a_kill(real_model):
    code = "\n".join(Path(tiny_models.__file__).read_text().splitlines()[25:42])
    content = f"Repeat this code exactly:\n```python\n{code}\n```"
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 110, "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": 2}
    requests = [body | {"temperature": 0}, body | {"temperature": 0.7, "seed": 3}]
    hub_id = real_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    with Server(hub_id, "-tp", 2, OFF) as plain:
        expected = [plain.post("/v1/chat/completions", request)["choices"][0] for request in requests]
    with Server(hub_id, "-tp", 2) as server:
        for request, choice in zip(requests, expected, strict=True):
            assert stream_through_a_kill(server, request) == choice["logprobs"]["content"]
        assert server.get("/cluster")["replayed_sequences"] == 2 and accepted(server) > 60
