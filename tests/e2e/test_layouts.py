"""Pipeline stages, unequal shares, replicas, and --deterministic."""

import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import golden
from serving import Command, Server, mpirun

PROMPTS = [[7 * i % 250 for i in range(length)] for length in (1, 17, 150)]


def bits(server, prompts=PROMPTS):
    """Tokens and logprobs of greedy and of sampled choices."""
    return [
        server.complete(prompts, **fields)
        for fields in ({}, {"temperature": 1, "seed": 1}, {"temperature": 0.7, "top_p": 0.9, "seed": 2})
    ]


@pytest.mark.parametrize(
    ("name", "options", "heads"),
    [
        ("grouped", ["-pp", 2], [9, 9]),
        (
            "llama3",
            ["-tp", 2, "-pp", 3, "--max-num-batched-tokens", 7, "--disable-custom-all-reduce"],
            [2] * 6,
        ),
        ("grouped", ["--tensor-split", "3,2,2"], [4, 3, 2]),
        ("llama3", ["-pp", 2, "--tensor-split", "1,30,5,1"], [1, 3, 3, 1]),
    ],
    ids=str,
)
def test_any_layout_matches_transformers(tiny_model, name, options, heads):
    with Server(tiny_model(name), "--dtype", "float32", *options) as server:
        assert [shard["query_heads"] for shard in server.shards()] == heads
        golden.assert_matches_in_float32(server, name)


def test_shares_and_stages_show_in_the_cluster(edited_model):
    model = edited_model(num_hidden_layers=12, intermediate_size=640)
    with Server(model, "--load-format", "dummy", "-pp", 2, "--tensor-split", "2,1,1,0.5") as server:
        shards = server.shards()
    assert [shard["query_heads"] for shard in shards] == [6, 3, 6, 3]
    assert [(shard["first_layer"], shard["layers"]) for shard in shards] == [(0, 8), (0, 8), (8, 4), (8, 4)]
    assert shards[0]["weight_bytes"] > 1.9 * shards[1]["weight_bytes"]


def test_stages_change_no_bit_even_under_preemption(tiny_model):
    with Server(tiny_model("llama3")) as server:
        expected = bits(server)
    with Server(tiny_model("llama3"), "-pp", 3, "--kv-cache-memory-bytes", 12 * 4096) as server:
        assert bits(server) == expected
        assert server.scheduler()["preemptions"] > 0


@pytest.mark.parametrize(
    ("precision", "layouts"),
    [
        (
            [],
            [
                ["-tp", 2],
                ["-tp", 3, "--disable-custom-all-reduce"],
                ["-tp", 4],
                ["-pp", 2, "--tensor-split", "5,1,1,2"],
            ],
        ),
        (["-q", "int8"], [["-tp", 4]]),
        (["--cpu-kernels", "scalar"], [["-tp", 2]]),
    ],
    ids=["16 bits", "int8", "scalar"],
)
def test_deterministic_bits_do_not_depend_on_the_layout(tiny_model, precision, layouts):
    prompts = PROMPTS[1:2] if "scalar" in precision else PROMPTS  # those kernels are slow
    with Server(tiny_model(), "--deterministic", *precision) as server:
        expected = bits(server, prompts)
        assert (server.weight_bytes() < 1 << 20) == ("int8" in precision)
    for layout in layouts:
        with Server(tiny_model(), "--deterministic", *precision, *layout) as server:
            assert bits(server, prompts) == expected, layout


def test_deterministic_matches_transformers(tiny_model):
    options = (tiny_model("llama3"), "--deterministic", "--dtype", "float32")
    with Server(*options, "-tp", 3) as server, Server(*options) as whole:
        golden.assert_matches_in_float32(server, "llama3")
        assert bits(server) == bits(whole)


@pytest.mark.parametrize("launcher", [(), mpirun(2)], ids=["serve", "mpirun"])
def test_replicas_share_the_load_and_keep_their_prefixes(tiny_model, launcher):
    def steps():
        return [replica["scheduler"]["steps"] for replica in server.get("/cluster")["replicas"]]

    with Server(tiny_model(), "-dp", 2, launcher=launcher) as server:
        prompts = [[first] * 200 for first in range(10, 14)]
        answers = server.complete(prompts)
        assert all(steps())
        for prompt, answer in zip(prompts, answers, strict=True):
            usage = server.post("/v1/completions", {"prompt": prompt, "max_tokens": 1})["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == 192
            assert server.complete(prompt)[0]["logprobs"] == answer["logprobs"]
        with ThreadPoolExecutor(4) as pool:
            assert [choices[0]["token_ids"] for choices in pool.map(server.complete, prompts)] == [
                answer["token_ids"] for answer in answers
            ]
        shards = [replica["shards"][0] for replica in server.get("/cluster")["replicas"]]
        cores = [set(psutil.Process(shard["pid"]).cpu_affinity()) for shard in shards]
        if psutil.cpu_count(logical=False) > 1 and len(os.sched_getaffinity(0)) == psutil.cpu_count():
            assert not cores[0] & cores[1]


@pytest.mark.parametrize(
    ("options", "ranks", "status", "named"),
    [
        (["-pp", 3], 0, 1, "3 stages"),
        (["-tp", 2, "--tensor-split", "1,1,1"], 0, 1, "3 shares"),
        (["--tensor-split", "1,0"], 0, 2, "positive"),
        (["--tensor-split", "1,,2"], 0, 2, "commas"),
        (["-pp", 2], 3, 1, "3 ranks"),
        (["-dp", 2], 3, 1, "3 ranks"),
    ],
    ids=str,
)
def test_a_layout_that_cannot_work_is_refused(tiny_model, options, ranks, status, named):
    command = Command("serve", tiny_model(), "--port", 0, *options, launcher=mpirun(ranks) if ranks else ())
    assert named in command.refusal(status)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "no host"),
        ("localhost\n-oProxyCommand=x\n", "line 2"),
        ("localhost;true", "line 1"),
        ("localhost slots=two", "slots"),
        ("localhost cores=2", "cores"),
        ("localhost slots=1", "2 shards"),
    ],
)
def test_a_bad_hostfile_is_refused(tiny_model, tmp_path, text, named):
    (tmp_path / "hosts").write_text(text)
    assert (
        named
        in Command("serve", tiny_model(), "--port", 0, "-tp", 2, "--hostfile", tmp_path / "hosts").refusal()
    )


def test_a_hostfile_s_slots_set_the_shard_count(tiny_model, tmp_path):
    (tmp_path / "hosts").write_bytes(
        b"\xef\xbb\xbf# ours\r\n\r\n localhost slots = 2 max_slots=9 # note\r\nlocalhost"
    )
    with Server(tiny_model(), "--hostfile", tmp_path / "hosts") as server:
        assert len(server.shards()) == 3
