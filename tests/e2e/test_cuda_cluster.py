"""Stages, replicas, recovery and --deterministic on the CUDA back end, in the host harness."""

import json
import os
import signal

import pytest

import cuda_harness
import tiny_models
from cuda_harness import environment, events, serve
from serving import Command, Server, wait_until
from test_cuda import GRAPH, assert_matches_cpu

pytestmark = cuda_harness.needs_harness

# Of 1, 17 and 47 tokens. Three rows are padded to a bucket of four.
PROMPTS = [tiny_models.token_prompts()[index] for index in (0, 8, 12)]
FEW_ROWS = ("--max-num-seqs", 4, "--max-num-batched-tokens", 24)


@pytest.fixture(scope="module")
def cpu(tiny_model):
    with Server(tiny_model("llama3"), "--dtype", "float32") as server:
        yield server


def devices(server):
    return [shard["device"] for replica in server.get("/cluster")["replicas"] for shard in replica["shards"]]


@pytest.mark.parametrize(
    "layout", [("-tp", 2, "-pp", 2, "--tensor-split", "3,1,1,1"), ("-tp", 1, "-pp", 3, "--enforce-eager")]
)
def test_stages_match_the_cpu(tiny_model, cpu, layout):
    with serve(tiny_model("llama3"), "--dtype", "float32", *FEW_ROWS, *layout) as server:
        assert devices(server) == [f"cuda:{rank}" for rank in range(layout[1] * layout[3])]
        assert_matches_cpu(server, cpu, "float32", PROMPTS)
        assert {"a send", "a receive"} <= events(server.log)
        assert (GRAPH in events(server.log)) == ("--enforce-eager" not in layout)


def test_stages_that_share_a_gpu_hand_on_through_the_host(tiny_model, cpu):
    with serve(tiny_model("llama3"), "--dtype", "float32", *FEW_ROWS, "-pp", 2, devices=1) as server:
        assert devices(server) == ["cuda:0", "cuda:0"]
        assert_matches_cpu(server, cpu, "float32", PROMPTS[:2])
        assert "a send" not in events(server.log)


def test_two_replicas_of_two_shards_take_four_gpus(tiny_model, cpu):
    layout = ("-dp", 2, "-tp", 2, *FEW_ROWS)
    with serve(tiny_model("llama3"), "--dtype", "float32", *layout) as server:
        wait_until(lambda: len(devices(server)) == 4, "both replicas")
        assert sorted(devices(server)) == ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]
        assert_matches_cpu(server, cpu, "float32", PROMPTS[:2])
    refused = Command("serve", tiny_model("llama3"), "--port", 0, *layout, env=environment(devices=3))
    assert "-dp 2 needs 4 GPUs" in refused.refusal()


def test_a_killed_rank_loses_and_repeats_no_token(tiny_model):
    fields = {"max_tokens": 16, "temperature": 1, "seed": 5, "ignore_eos": True, "return_token_ids": True}
    with serve(tiny_model("newer"), "-tp", 2, "-pp", 2, "--deterministic", *FEW_ROWS) as server:
        expected = [choice["token_ids"] for choice in server.complete(PROMPTS[:2], **fields)]
        victim = server.shards()[3]["pid"]
        streamed = [[], []]
        body = {"model": server.name, "prompt": PROMPTS[:2], "stream": True} | fields
        for line in server.send("POST", "/v1/completions", body).getresponse():
            for choice in json.loads(line[6:])["choices"] if line.startswith(b"data: {") else []:
                streamed[choice["index"]] += choice["token_ids"]
            if victim and len(streamed[1]) >= 2:
                os.kill(victim, signal.SIGKILL)
                victim = None
        assert streamed == expected
        assert server.get("/cluster")["replicas"][0]["restarts"] == 1


def answers_alone_and_under_load(server):
    """Each prompt's tokens and logprobs: alone, in a crowd, and with its first tokens in the prompt."""
    fields = {"max_tokens": 3, "temperature": 1, "top_p": 0.9, "seed": 3}

    def bits(choice):
        return list(zip(choice["token_ids"], choice["logprobs"]["top_logprobs"], strict=True))

    alone = [bits(server.complete(prompt, **fields)[0]) for prompt in PROMPTS[:2]]
    crowd = [bits(choice) for choice in server.complete(PROMPTS[::-1], **fields)][:0:-1]
    longer = [
        prompt + [token for token, _ in steps[:2]] for prompt, steps in zip(PROMPTS, alone, strict=False)
    ]
    lasts = server.complete(longer, **fields | {"max_tokens": 1})
    return alone, crowd, [steps[:2] + bits(last) for steps, last in zip(alone, lasts, strict=True)]


def test_deterministic_bits_do_not_depend_on_the_load(tiny_model):
    model, options = tiny_model("grouped"), ("-tp", 3, "--dtype", "float16", *FEW_ROWS)
    with (
        serve(model, *options, "--deterministic") as server,
        Server(model, "--dtype", "float32") as reference,
    ):
        alone, crowd, prefilled = answers_alone_and_under_load(server)
        assert alone == crowd == prefilled
        assert {GRAPH, "grouped sends"} <= events(server.log)
        assert not {"an all-reduce", "a cuBLASLt product"} & events(server.log)
        assert_matches_cpu(server, reference, "float16", PROMPTS[:1])
    with serve(model, *options) as server:  # the harness does show a difference where there is one
        alone, crowd, prefilled = answers_alone_and_under_load(server)
        assert alone != crowd and alone != prefilled
