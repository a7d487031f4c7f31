"""Who may call the admin routes, and what pausing, sleeping and aborting do to requests."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuda_harness
import tiny_models
from serving import Command, Server, wait_until
from test_offloading import HIT, PROMPT, restored
from trainer import ADMIN, ENDLESS, Rollout, error_of, state

GETS = ("/is_paused", "/is_sleeping", "/server_info", "/get_world_size", "/weight_info")
POSTS = (
    "/pause", "/resume", "/sleep", "/wake_up", "/reset_prefix_cache", "/abort_requests",
    "/update_weights_from_disk", "/update_weight_version", "/init_weight_transfer_engine",
)  # fmt: skip
ROUTES = [*(("GET", path, None) for path in GETS), *(("POST", path, {}) for path in POSTS)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = tiny_models.llama_config(48, 3, 136, 267, num_key_value_heads=1, max_position_embeddings=50_000)
    return tiny_models.write_model(tmp_path_factory.mktemp("roomy"), tiny_models.Recipe(config, "BF16"))


@pytest.fixture(scope="module")
def shared(model):
    with Server(model, ADMIN, "--threads", 1, "--max-num-seqs", 4, "--step-timeout", 5) as running:
        yield running


@pytest.fixture
def admin(shared):
    yield shared
    assert state(shared) == "serving"
    shared.wait_until_idle()


def statuses(server, key):
    server.key = key
    return {server.request(*route)[0] for route in ROUTES}


def test_without_the_flag_they_do_not_exist(server):
    assert statuses(server, None) == {404}


def test_an_admin_key_shuts_the_ordinary_one_out(model):
    with Server(model, ADMIN, "--api-key", "user", "--admin-api-key", "boss", key="user") as server:
        assert server.complete([1])
        assert statuses(server, "user") == {403}
        assert statuses(server, None) == statuses(server, "bos") == {401}
        assert statuses(server, "boss") == {200, 400, 501}
        assert not any("boss" in process.cmdline() for process in server.processes())
        assert "boss" not in server.log + server.request("GET", "/server_info")[1]


def test_an_admin_key_alone_leaves_inference_open(model):
    with Server(model, env={"VLLM_SERVER_DEV_MODE": 1, "TRIREME_ADMIN_API_KEY": "boss"}) as server:
        assert server.complete([1]) and statuses(server, None) == {401}
        assert statuses(server, "boss") == {200, 400, 501}


def test_without_an_admin_key_the_ordinary_one_counts(model):
    with Server(model, ADMIN, "--api-key", "user") as server:
        assert statuses(server, None) == {401} and statuses(server, "user") == {200, 400, 501}


def test_beyond_loopback_they_need_some_key(model):
    assert "--admin-api-key" in Command("serve", model, ADMIN, "--host", "0.0.0.0", "--port", 0).refusal()


def test_an_empty_admin_key_is_refused(model, tmp_path):
    (tmp_path / "config.yaml").write_text('admin-api-key: ""\n')
    for options in (("--admin-api-key", ""), ("--config", tmp_path / "config.yaml")):
        assert "empty" in Command("serve", model, ADMIN, "--port", 0, *options).refusal(2)


def test_a_web_page_cannot_call_them(admin):
    connection = admin.send("GET", "/health")
    connection.getresponse().read()
    connection.request("POST", "/pause", b"", {"Origin": "https://example.com", "Content-Type": "text/plain"})
    assert connection.getresponse().status == 403
    connection.close()


def test_what_the_server_says_of_itself(model):
    options = ("-tp", 2, "-dp", 2, "--allow-runtime-lora", "--max-lora-rank", 8, "--max-loras", 6)
    with Server(model, ADMIN, *options, "--logprobs-mode", "processed_logits", "--threads", 1) as server:
        wait_until(lambda: server.get("/get_world_size") == {"world_size": 4}, "both replicas")
        assert server.get("/get_world_size?include_dp=false") == {"world_size": 2}
        config = server.get("/server_info?config_format=json")["vllm_config"]
        assert json.loads(server.get("/server_info")["vllm_config"]) == config
        assert config["lora_config"] == {"max_lora_rank": 8, "max_loras": 6}
        assert config["parallel_config"]["data_parallel_size"] == 2
        assert config["model_config"]["dtype"] == "torch.bfloat16"
        assert config["model_config"]["logprobs_mode"] == "processed_logits"


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/pause?mode=soon", {}, "it must be one of abort, wait, keep"),
        ("/pause", {"mode": "keep"}, "mode belongs in the query"),
        ("/pause?mode=keep&mode=abort", {}, "mode is given twice"),
        ("/pause?clear_cache=perhaps", {}, 'clear_cache is "perhaps"'),
        ("/sleep?level=3", {}, "it must be one of 0, 1, 2"),
        ("/wake_up?tags=all", {}, "weights, kv_cache"),
        ("/abort_requests", {"request_id": "a"}, "request_id is not supported"),
        ("/abort_requests", {"request_ids": [1]}, "a list of strings"),
        ("/update_weight_version", {}, "new_version is missing"),
    ],
)
def test_a_bad_call_changes_nothing(admin, path, body, message):
    status, text = error_of(admin, "POST", path, body)
    assert status == 400 and message in text


def test_transfer_over_nccl_is_refused_by_name(admin):
    status, message = error_of(admin, "POST", "/init_weight_transfer_engine", {"init_info": {}})
    assert status == 501 and "NCCL" in message and "/update_weights_from_disk" in message


def assert_is_start_of_the_whole(server, choice, **fields):
    """An aborted choice has the tokens, logprobs and text of one that was allowed no more."""
    count = len(choice["token_ids"])
    body = ENDLESS | {"max_tokens": count, "return_token_ids": True} | fields
    whole = server.post("/v1/completions", body)["choices"][0]
    assert choice["finish_reason"] == "abort" and count > 0
    assert [choice[key] for key in ("token_ids", "text")] == [whole[key] for key in ("token_ids", "text")]
    assert choice["logprobs"]["token_logprobs"] == whole["logprobs"]["token_logprobs"]


@pytest.mark.parametrize("path", ["/pause", "/sleep"])
def test_a_pause_aborts_by_default_and_refuses_new_requests(admin, path):
    rollout = Rollout(admin).wait_for_tokens()
    admin.post(path, {})
    (choice,) = rollout.choices()
    assert admin.get("/is_paused")["is_paused"] and admin.get("/is_sleeping")["is_sleeping"] == (
        path == "/sleep"
    )
    assert admin.request("GET", "/health")[0] == 200
    status, message = error_of(admin, "POST", "/v1/completions", {"prompt": "Hi"})
    cure = "/resume" if path == "/pause" else "/wake_up"
    assert status == 503 and cure in message
    if path == "/sleep":
        assert error_of(admin, "POST", "/resume", {})[0] == 409
    admin.post(cure, {})
    assert_is_start_of_the_whole(admin, choice)


@pytest.mark.parametrize(
    ("stop", "go"),
    [
        ("/pause?mode=keep", "/resume"),
        ("/pause?mode=KEEP&clear_cache=False", "/resume"),
        ("/sleep?mode=keep", "/wake_up"),
    ],
)
def test_kept_requests_stand_still_and_go_on_with_the_same_bits(admin, stop, go):
    sampled = {"temperature": 1, "seed": 5, "frequency_penalty": 0.2}
    first = Rollout(admin, **sampled).wait_for_tokens()
    admin.post(stop, {})
    made = admin.metric("vllm:generation_tokens_total")
    second = Rollout(admin, max_tokens=5)
    wait_until(lambda: admin.scheduler()["waiting"] == 2, "both to wait")
    assert admin.metric("vllm:generation_tokens_total") == made
    admin.post(go, {})
    assert second.choices()[0]["finish_reason"] == "length"
    first.wait_for_tokens()
    admin.post("/abort_requests", {})
    assert_is_start_of_the_whole(admin, first.choices()[0], **sampled)


def test_a_pause_may_wait_for_the_requests_to_end(admin):
    rollout = Rollout(admin).wait_for_tokens()
    with ThreadPoolExecutor(1) as trainer:
        paused = trainer.submit(admin.post, "/pause?mode=wait", {})
        wait_until(lambda: admin.get("/is_paused")["is_paused"], "the pause to begin")
        assert error_of(admin, "POST", "/v1/completions", {"prompt": "Hi"})[0] == 503
        assert error_of(admin, "POST", "/resume", {})[0] == 409
        rollout.wait_for_tokens()
        assert not paused.done()
        admin.post("/abort_requests", {})
        assert paused.result() == {"status": "paused"}
    assert rollout.choices()[0]["finish_reason"] == "abort"
    assert admin.post("/resume", {}) == {"status": "resumed"}


def test_a_long_pause_is_no_timeout(model):
    with Server(model, ADMIN, "--step-timeout", 1) as server:
        rollout = Rollout(server).wait_for_tokens()
        server.post("/pause?mode=keep", {})
        with pytest.raises(AssertionError, match="waited"):
            wait_until(lambda: server.get("/cluster")["replicas"][0]["restarts"], "a restart", 2)
        server.post("/abort_requests", {})
        assert rollout.choices()[0]["token_ids"]


def test_requests_are_aborted_by_their_ids(admin):
    kept, ended = Rollout(admin, request_id="kept"), Rollout(admin, request_id="ended", n=2, temperature=1)
    wait_until(lambda: admin.scheduler()["running"] == 3, "all to run")
    assert admin.post("/abort_requests", {"request_ids": ["cmpl-ended", "unknown"]}) == {
        "status": "aborted",
        "aborted": 1,
    }
    assert [choice["finish_reason"] for choice in ended.choices()] == ["abort"] * 2
    kept.wait_for_tokens()
    assert admin.post("/abort_requests", {"request_ids": ["kept"]})["aborted"] == 1
    assert_is_start_of_the_whole(admin, kept.choices()[0])


MESSAGES = {"messages": [{"role": "user", "content": "Hi"}]}
LONG = {"max_tokens": 40_000, "ignore_eos": True}
DIALECTS = [
    ("/v1/completions", {"prompt": "Hi", **LONG}, '"finish_reason":"abort"'),
    ("/v1/completions", {"prompt": "Hi", **LONG, "use_beam_search": True, "n": 2}, '"finish_reason":"abort"'),
    ("/v1/completions", {"prompt": "Hi", **LONG, "best_of": 3}, '"finish_reason":"abort"'),
    ("/v1/completions", {"prompt": "Hi", **LONG, "echo": True, "logprobs": 1}, '"finish_reason":"abort"'),
    ("/v1/chat/completions", MESSAGES | LONG | {"logprobs": True}, '"finish_reason":"abort"'),
    ("/v1/messages", MESSAGES | LONG, '"stop_reason":"pause_turn"'),
    (
        "/v1/responses",
        {"input": "Hi", "max_output_tokens": 40_000, "ignore_eos": True},
        '"status":"incomplete"',
    ),
    ("/inference/v1/generate", {"token_ids": [1], "sampling_params": LONG | {"logprobs": 1}}, '"abort"'),
]


@pytest.mark.parametrize("has_begun", [False, True], ids=["waiting", "running"])
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_each_dialect_says_that_it_was_aborted(admin, stream, has_begun):
    for path, body, ending in DIALECTS:
        if stream and ("use_beam_search" in body or "best_of" in body):
            continue
        if not has_begun:
            admin.post("/pause?mode=keep", {})
        connection = admin.send("POST", path, body | {"stream": stream})
        wait_until(lambda: admin.scheduler()["running" if has_begun else "waiting"], f"{path} {body}")
        assert admin.post("/abort_requests", {})["aborted"] == 1
        reply = connection.getresponse()
        text = reply.read().decode()
        connection.close()
        assert reply.status == 200 and ending in text, (path, text[-2000:])
        for event in (
            [line[6:] for line in text.splitlines() if line.startswith("data: {")] if stream else [text]
        ):
            json.loads(event)
        admin.post("/resume", {})
        admin.wait_until_idle()


def test_the_prefix_cache_is_reset_even_under_load(model, tmp_path):
    with Server(model, ADMIN, "--kv-offloading-dir", tmp_path, "--threads", 1) as server:

        def hit():
            before = server.cached_tokens()
            assert server.complete(PROMPT) == expected
            return server.cached_tokens() - before

        expected = server.complete(PROMPT)
        wait_until(lambda: len(list(tmp_path.glob("*/*"))) > 2, "the files")
        rollout = Rollout(server, prompt=PROMPT).wait_for_tokens()
        assert hit() == HIT and restored(server) == 0
        assert server.post("/reset_prefix_cache?reset_external=true", {}) == {"success": True}
        assert (hit(), hit()) == (0, HIT)
        server.post("/reset_prefix_cache?reset_running_requests=true", {})
        rollout.wait_for_tokens()
        server.post("/abort_requests", {})
        assert_is_start_of_the_whole(server, rollout.choices()[0], prompt=PROMPT)


def test_a_server_that_is_stopped_in_its_sleep_ends_well(model):
    with Server(model, ADMIN, "-tp", 2) as server:
        rollout = Rollout(server).wait_for_tokens()
        server.post("/sleep?mode=keep", {})
        server.stop()
        assert rollout.choices()[0]["finish_reason"] == "abort"


@cuda_harness.needs_harness
@pytest.mark.long
def test_sleep_gives_the_device_s_memory_back(model, tmp_path):
    def used():
        return [int(path.read_text()) for path in sorted(tmp_path.glob("used.*"))]

    options = (ADMIN, "-tp", 2, "--max-model-len", 64, "--max-num-batched-tokens", 16, "--deterministic")
    with cuda_harness.serve(model, *options, usage=tmp_path / "used") as server:
        expected, awake = server.complete(PROMPT[:20], max_tokens=4), used()
        for level in (1, 2):
            assert server.post(f"/sleep?level={level}", {}) == {"status": "sleeping", "level": level}
            print(f"bytes on each device: {awake} awake, {used()} asleep")
            assert len(awake) == 2 and max(used()) < 0.1 * min(awake)
            assert server.post("/wake_up", {}) == {"status": "awake", "tags": None}
            assert server.complete(PROMPT[:20], max_tokens=4) == expected and used() == awake
