"""-dcp: a KV cache that the shards divide by position."""

import functools
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import golden
import large_families
from serving import Command, Server, wait_until
from test_families import FLOAT32, servers
from test_large_families import CHUNKS, PROMPTS, weights_of
from test_windows import all_at_once, tokens


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: large_families.write_model(tmp_path_factory.mktemp(name), name))


def team_of(server):
    return server.get("/cluster")["replicas"][0]["decode_context_parallel_size"]


# Between them: teams that cut through groups of heads, sinks and windows, norms across heads, values
# that are shorter than keys, recurrent states, two teams, and a member that has no head.
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gpt-oss", ("-tp", 3, "-dcp", 3)),
        ("minimax-m2", ("-tp", 3, "-dcp", 3, "--disable-custom-all-reduce")),
        ("mimo-v2-flash", ("-tp", 4, "-dcp", 2)),
        ("qwen3-next", ("-tp", 2, "-dcp", 2, "-pp", 2)),
        ("glm4-moe", ("-tp", 3, "-dcp", 3, "--tensor-split", "1,4,1", "--cpu-kernels", "scalar")),
        ("deepseek-v4", ("-tp", 3, "-dcp", 3, "-ep")),
        ("deepseek-v4", ("-tp", 2, "-dcp", 2, "-pp", 2, "--cpu-kernels", "scalar")),
        ("deepseek-v3.2", ("-tp", 4, "-dcp", 2, "-ep")),
        ("glm-5", ("-tp", 2, "-dcp", 1, "-ep")),
        ("deepseek-v3", ("-tp", 2, "-dcp", 1)),
    ],
    ids=str,
)
def test_against_transformers(folder, name, layout):
    with servers(folder(name), layout, options=(*FLOAT32, *CHUNKS)) as (server,):
        assert team_of(server) == layout[3]
        golden.assert_matches_in_float32(server, name)


@pytest.mark.parametrize("name", ["deepseek-v3", "kimi-k2.5", *large_families.SPARSE])
def test_every_layout_of_the_deepseek_class(folder, thorough, name):
    if not thorough:
        pytest.skip("--thorough runs it")
    for shards, stages, experts in [(s, p, e) for s in (1, 2, 3) for p in (1, 2) for e in ((), ("-ep",))]:
        layouts = [("-tp", shards, "-pp", stages, "-dcp", team, *experts) for team in {1, shards}]
        with servers(folder(name), *layouts, options=(*FLOAT32, *CHUNKS)) as running:
            for server in running:
                golden.assert_matches_in_float32(server, name)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt-oss", ()),
        ("olmo3", ("--kv-cache-dtype", "fp8")),
        ("llama4", ("--cpu-kernels", "scalar")),
        ("glm-5", ()),
        ("deepseek-v4", ("--kv-cache-dtype", "fp8")),
    ],
    ids=str,
)
def test_under_deterministic_it_changes_no_bit(folder, name, options):
    layouts = [(), ("-tp", 3, "-dcp", 3, *CHUNKS)]
    with servers(folder(name), *layouts, options=("--deterministic", *options)) as (alone, divided):
        assert divided.complete(PROMPTS) == alone.complete(PROMPTS)
        assert weights_of(divided) == weights_of(alone)


ONE_HEAD = ("-tp", 3, *FLOAT32, "--threads", 1, "--deterministic")
POOLS_OF_512 = ("--kv-cache-memory-bytes", 512 * 2 * 2 * 16 * 4)  # layers, K and V, elements, bytes


@pytest.fixture
def one_head(tmp_path):
    folder = large_families.write_model(tmp_path, "ministral3")
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_key_value_heads": 1, "max_position_embeddings": 1500}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, "--load-format", "dummy"


def test_three_pools_of_512_tokens_serve_a_prompt_of_1300(one_head):
    prompt = tokens(0, 1300)
    with Server(*one_head, *ONE_HEAD) as roomy:
        assert team_of(roomy) == 1
        expected = roomy.complete(prompt)
    with Server(*one_head, *ONE_HEAD, *POOLS_OF_512) as server:
        assert team_of(server) == 3 and "divided by position" in server.log
        assert server.scheduler()["kv_pages"] * 16 == 3 * 512
        assert server.complete(prompt) == expected
        assert server.complete(prompt) == expected and server.cached_tokens() == 1296
    with Server(*one_head, *ONE_HEAD, *POOLS_OF_512, "-dcp", 1) as whole:
        status, reply = whole.request("POST", "/v1/completions", {"prompt": prompt})[:2]
        assert status == 400 and "512" in str(reply)
    run = Command("plan", one_head[0], "--json", "--device", "cpu", "-tp", 3, *FLOAT32, *POOLS_OF_512)
    assert json.loads(run.result())["recommended"] == "-tp 3 -dcp 3"


def test_the_size_must_divide_the_shards(one_head):
    assert "must divide the 3 shards" in Command("serve", *one_head, "-tp", 3, "-dcp", 2).refusal()


def stream_text(server, body):
    return [event["choices"] for event in server.events("/v1/completions", body) if event != "[DONE]"]


def joined(events):
    choices = [choice for event in events for choice in event]
    logprobs = [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"]]
    return "".join(choice["text"] for choice in choices), logprobs


def kill_in_mid_stream(server, shard):
    """The shard runs only for moments, so the streams cannot end before it is killed."""
    before = server.get("/cluster")["replicas"][0]
    pid = before["shards"][shard]["pid"]

    def is_under_way():
        os.kill(pid, signal.SIGCONT)
        server.scheduler()
        os.kill(pid, signal.SIGSTOP)
        now = server.scheduler()
        return now["steps"] > before["scheduler"]["steps"] + 5 and now["running"] == 16

    def is_back():
        replica = server.get("/cluster")["replicas"][0]
        return replica["restarts"] > before["restarts"] and "scheduler" in replica

    wait_until(is_under_way, "the streams to get on")
    os.kill(pid, signal.SIGKILL)
    wait_until(is_back, "the restart")


@pytest.mark.long
def test_sixteen_streams_of_a_latent_model_come_through_killed_shards(folder, thorough):
    kills = 10 if thorough else 2
    common = {"max_tokens": 300 * kills, "temperature": 1, "ignore_eos": True, "logprobs": 1, "stream": True}
    bodies = [common | {"prompt": tokens(i, 5 + 3 * i), "seed": i} for i in range(16)]
    longer = ("--hf-overrides", '{"max_position_embeddings": 4096}')
    with (
        Server(folder("deepseek-v3"), "-tp", 2, "--threads", 1, *longer) as server,
        ThreadPoolExecutor(16) as pool,
    ):
        assert team_of(server) == 2
        expected = list(pool.map(lambda body: joined(stream_text(server, body)), bodies))
        streams = [pool.submit(stream_text, server, body) for body in bodies]
        wait_until(lambda: server.scheduler()["running"] == 16, "all to run")
        for kill in range(kills):
            kill_in_mid_stream(server, kill % 2)
        assert [joined(stream.result()) for stream in streams] == expected


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3.2", "deepseek-v4"])
def test_load_forks_and_preemption_change_no_bit(folder, name):
    requests = [
        {
            "prompt": tokens(0, 40) + tokens(i, 9 * i),
            "max_tokens": 50,
            "n": 1 + i % 2,
            "seed": i,
            "temperature": 1,
        }
        for i in range(1, 9)
    ]
    team = ("-tp", 2, "-dcp", 2, "--threads", 1)
    with Server(folder(name), *team, "--no-enable-prefix-caching") as roomy:
        expected = [roomy.complete(**request) for request in requests]
        unit = roomy.shards()[0]["kv_bytes"] // roomy.scheduler()["kv_pages"]
    small = ("--max-model-len", 192, "--kv-cache-memory-bytes", 20 * unit, *CHUNKS)
    with Server(folder(name), *team, *small) as server:
        assert all_at_once(server, requests) == expected
        assert server.scheduler()["preemptions"] > 0 and server.cached_tokens() > 0
