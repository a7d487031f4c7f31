"""New weights without a restart: afterwards every answer has the bits of a server that started with them."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import cuda_harness
import drafter_models
import image_models
import lora_models
import pooling_models
import tiny_models
from checkpoints import write_weights
from drafted import accepted, configured, proposed
from serving import SANITIZED, Coordinator, Server, wait_until
from test_drafters import write_mostly_idle_target
from test_images import work
from test_offloading import PROMPT, restored, tokens
from tiny_models import RECIPES, Recipe
from traffic import wait_for_restart
from trainer import ADMIN, Rollout, error_of, refused_update, state, trained, update

SMALL = ("--threads", 1, "--max-num-seqs", 8, "--max-num-batched-tokens", 96)


def answers(server, prompt=PROMPT, **fields):
    """They leave their prefix in the cache, and come from more than one replica."""
    prompts = [prompt, prompt[:40], [*prompt[:33], 5]]
    return server.complete(prompts, **{"max_tokens": 6, "temperature": 1, "seed": 1} | fields)


def fresh(model, *options, ask=answers, serve=Server):
    with serve(model, *SMALL, *options) as server:
        return ask(server)


@pytest.fixture(scope="module")
def old(tiny_model):
    return tiny_model()


@pytest.fixture(scope="module")
def new(old, tmp_path_factory):
    return trained(old, tmp_path_factory.mktemp("trained") / "new")


@pytest.fixture(scope="module")
def on_two_shards(old, new):
    """The answers of each version."""
    return fresh(old, "-tp", 2), fresh(new, "-tp", 2)


def assert_updates(old, new, *options, ask=answers, serve=Server):
    expected = fresh(new, *options, ask=ask, serve=serve)
    with serve(old, ADMIN, *SMALL, *options) as server:
        before = ask(server)
        assert before != expected
        update(server, new)
        assert ask(server) == expected
        server.post("/sleep", {})
        server.post("/wake_up", {})
        assert ask(server) == expected
        update(server, old)
        assert ask(server) == before
        assert all(replica["restarts"] == 0 for replica in server.get("/cluster")["replicas"])


@pytest.mark.parametrize(
    "options", [("-tp", 2, "-pp", 2), ("-dp", 2), ("-tp", 3, "-q", "int4"), ("-tp", 2, "-dcp", 2)], ids=str
)
def test_every_layout_takes_new_weights(old, new, options):
    assert_updates(old, new, *options)


@pytest.mark.parametrize(
    "name",
    ["qwen3-next", "gpt-oss", "deepseek-v4", "glm-5", "gemma4-moe", "gpt2", "gptq-act-order", "fp8-channel"],
)
def test_every_kind_of_layer_and_of_checkpoint_does(name, tmp_path):
    model = lora_models.write_base(tmp_path / "old", name)
    assert_updates(model, trained(model, tmp_path / "new"), "-tp", 2, ask=lambda s: answers(s, PROMPT[:90]))


@cuda_harness.needs_harness
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "options"), [("grouped", ("-tp", 2)), ("qwen3-next", ("-q", "fp8"))], ids=str
)
def test_so_do_gpus_with_their_graphs(name, options, tmp_path):
    model = lora_models.write_base(tmp_path / "old", name)
    options += ("--deterministic", "--max-model-len", 64, "--max-num-seqs", 2, "--max-num-batched-tokens", 16)

    def ask(server):
        return server.complete(PROMPT[:20], max_tokens=3)

    assert_updates(model, trained(model, tmp_path / "new"), *options, ask=ask, serve=cuda_harness.serve)


def test_a_tower_and_its_stored_tiles_are_renewed(tmp_path):
    model = image_models.write_model(tmp_path / "old")
    turns = [[image_models.noise(132, 132), "Hi"]]
    assert_updates(model, trained(model, tmp_path / "new"), ask=lambda server: work(server, turns)[0])


def test_an_encoder_takes_new_weights(tmp_path):
    model = pooling_models.write_model(tmp_path / "old", pooling_models.MODELS["roberta"])

    def ask(server):
        return server.post("/pooling", {"input": "Row, row"})["data"]

    assert_updates(model, trained(model, tmp_path / "new"), ask=ask)


def test_adapters_apply_to_the_new_weights(tmp_path):
    """DoRA's factors depend on the base's weights."""
    adapter = lora_models.write_adapter(tmp_path / "adapter", "trained-head")
    base = lora_models.write_base(tmp_path / "base", "newer")
    options = ("-tp", 2, "--lora-modules", f"tuned={adapter}")
    assert_updates(base, trained(base, tmp_path / "new"), *options, ask=lambda s: answers(s, model="tuned"))


def test_a_drafter_is_read_again(tmp_path):
    """No answer shows a stale drafter. But this one is never wrong, if it is trained like its target."""
    target, settings = write_mostly_idle_target(tmp_path / "old")
    new = trained(tmp_path / "old", tmp_path / "new")
    with Server(target, ADMIN, *SMALL, "-tp", 2, *configured(**settings, prompt_lookup_min=32)) as server:
        shutil.rmtree(settings["model"])
        shutil.copytree(new / "drafter", settings["model"])
        update(server, new / "target")
        server.complete(PROMPT[:9], max_tokens=60, temperature=1, seed=1, n=2)
        assert accepted(server) == proposed(server) > 20


@pytest.mark.parametrize("name", ["qwen3-next", "deepseek-v4"])
def test_a_model_s_own_drafter_comes_from_the_new_folder(name, tmp_path):
    model, settings = drafter_models.write_pair(tmp_path / "old", name)
    new, options = trained(model, tmp_path / "new"), ("-tp", 2, *configured(**settings))
    assert_updates(model, new, *options)
    weights = new / "model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(b'"mtp.', b'"ptm.'))
    with Server(model, ADMIN, *SMALL, *options) as server:
        assert "mtp." in refused_update(server, new)


def test_a_head_may_stop_being_tied_and_the_type_may_change(old, tmp_path):
    """A trainer saves in float32, and may write the head out although it is tied."""
    config = RECIPES["grouped"].config
    tensors = tiny_models.random_tensors(config)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    resaved = {key: value for key, value in config.items() if key not in ("rope_theta", "torch_dtype")}
    resaved |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e5}, "dtype": "float32"}
    resaved |= {"transformers_version": "5.27.1", "use_cache": False, "pad_token_id": 0, "mlp_bias": False}
    new = tiny_models.write_model(tmp_path / "saved", Recipe(resaved, "F32", files=2), tensors)
    assert_updates(old, new, "-tp", 2)


def test_a_folder_may_be_written_again_at_the_same_path(old, new, on_two_shards, tmp_path):
    folder = shutil.copytree(old, tmp_path / "latest")
    with Server(folder, ADMIN, *SMALL, "-tp", 2) as server:
        assert answers(server) == on_two_shards[0]
        shutil.copytree(new, folder, dirs_exist_ok=True)
        update(server, folder)
        assert answers(server) == on_two_shards[1]


def test_no_tier_keeps_a_prefix_of_the_old_weights(old, new, tmp_path):
    expected = fresh(new)
    pool = ("--kv-cache-memory-bytes", "450K", "--max-model-len", 256)
    tiers = ("--kv-offloading-size", 0.01, "--kv-offloading-dir", tmp_path)
    with Server(old, ADMIN, *SMALL, *pool, *tiers) as server:
        before = answers(server)
        server.complete(tokens(2, 240))
        assert answers(server) == before and restored(server) > 0
        server.complete(tokens(3, 240))
        hits = restored(server)
        update(server, new, flush_cache=False)
        assert answers(server) == expected and restored(server) == hits
        server.complete(tokens(2, 240))
        assert answers(server) == expected and restored(server) > hits


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    config = RECIPES["grouped"].config | {"max_position_embeddings": 50_000}
    folder = tmp_path_factory.mktemp("roomy")
    model = tiny_models.write_model(folder / "old", Recipe(config, "BF16"))
    return model, trained(model, folder / "new")


@pytest.mark.parametrize("pause", [None, "/pause?mode=keep&clear_cache=false"])
def test_a_running_request_is_computed_again_and_says_where_the_version_changed(roomy, pause):
    old, new = roomy
    with Server(old, ADMIN, *SMALL) as server, Server(new, *SMALL) as reference:
        rollout = Rollout(server).wait_for_tokens()
        if pause:
            server.post(pause, {})
        reply = update(server, new, weight_version="step 7")
        assert (reply["num_paused_requests"], reply["weight_version"]) == (1, "step 7")
        assert state(server) == ("paused" if pause else "serving")
        server.post("/resume", {})
        rollout.wait_for_tokens()
        server.post("/abort_requests", {})
        (choice,) = rollout.choices()

        ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        first, second = choice["weight_versions"]
        change = first["end"]
        assert first == {"version": "default", "start": 0, "end": change} and 0 < change < len(ids)
        assert second == {"version": "step 7", "start": change, "end": len(ids)}
        (rest,) = reference.complete([7, 8, 9, *ids[:change]], max_tokens=len(ids) - change)
        assert (rest["token_ids"], rest["logprobs"]["token_logprobs"]) == (ids[change:], logprobs[change:])


def test_a_beam_search_that_is_under_way_starts_over(roomy):
    old, new = roomy
    length = 600 if SANITIZED else 2500  # it must still run when the update arrives

    def search(server):
        return server.complete([7, 8, 9], use_beam_search=True, n=2, max_tokens=length, logprobs=2)

    with Server(old, ADMIN, *SMALL) as server, ThreadPoolExecutor() as pool:
        beams = pool.submit(search, server)
        wait_until(lambda: server.scheduler()["running"] > 1, "the beams to part")
        assert update(server, new)["num_paused_requests"] == 1
        assert beams.result() == fresh(new, ask=search)


def test_an_update_may_abort_and_stay_paused(roomy):
    with Server(roomy[0], ADMIN, *SMALL) as server:
        rollout = Rollout(server).wait_for_tokens()
        assert update(server, roomy[1], abort_all_requests=True, keep_pause=True)["weight_version"] == "1"
        (choice,) = rollout.choices()
        assert choice["finish_reason"] == "abort" and choice["weight_versions"][-1]["version"] == "default"
        assert server.get("/is_paused") == {"is_paused": True}
        assert server.get("/weight_info") == {"weight_version": "1"}
        assert server.post("/update_weight_version", {"new_version": 'a "b"\n'})["success"]
        server.post("/resume", {})
        (choice,) = server.complete([1], max_tokens=2, return_weight_versions=True)
        assert choice["weight_versions"] == [{"version": 'a "b"\n', "start": 0, "end": 2}]


def test_a_shard_dies_during_an_update_and_after_it(old, new, on_two_shards):
    with Server(old, ADMIN, *SMALL, "-tp", 2) as server, ThreadPoolExecutor(1) as trainer:
        answers(server)
        before = server.get("/cluster")
        shard = server.shards()[1]["pid"]
        os.kill(shard, signal.SIGSTOP)
        updated = trainer.submit(update, server, new)
        wait_until(lambda: state(server) == "updating", "the update to begin")
        assert "still taking new weights" in refused_update(server, old, 409)
        os.kill(shard, signal.SIGKILL)
        updated.result()
        assert answers(server) == on_two_shards[1]
        wait_for_restart(server, before)

        before = server.get("/cluster")
        os.kill(server.shards()[0]["pid"], signal.SIGKILL)
        wait_for_restart(server, before)
        assert answers(server) == on_two_shards[1]


@pytest.mark.long
def test_kills_at_any_moment_of_an_update_mix_no_versions(old, new, thorough):
    options = ("-tp", 2, "-dp", 2)
    versions = {folder: fresh(folder, *options) for folder in (old, new)}
    with Server(old, ADMIN, *SMALL, *options) as server, ThreadPoolExecutor(2) as clients:
        for turn in range(40 if thorough else 5):
            folder = (new, old)[turn % 2]
            before = server.get("/cluster")
            updated = clients.submit(update, server, folder)
            for _ in range(turn % 7 * 2):
                server.get("/is_paused")
            os.kill(before["replicas"][turn % 2]["shards"][turn // 2 % 2]["pid"], signal.SIGKILL)
            updated.result()
            assert answers(server) == versions[folder]
            wait_for_restart(server, before, turn % 2)
            assert list(clients.map(answers, [server] * 2)) == [versions[folder]] * 2


def test_a_group_that_joins_later_loads_the_current_weights(old, new, on_two_shards):
    with Coordinator(old, ADMIN, *SMALL) as server:
        with server.group(2) as first:
            server.wait_for_replicas(1)
            update(server, new)
            first.process.terminate()
            first.wait()
        with server.group(2, model=old) as second:
            assert answers(server) == on_two_shards[1]
            server.stop()
            assert second.wait() == 0


def spoil(folder, fault):
    tensors = tiny_models.random_tensors(RECIPES["grouped"].config)
    weights, name = folder / "model.safetensors", "model.layers.1.mlp.up_proj.weight"
    if fault == "missing":
        write_weights(folder, {key: values for key, values in tensors.items() if key != name}, "BF16")
    if fault == "misshapen":
        write_weights(folder, tensors | {name: tensors[name][:-1]}, "BF16")
    if fault == "truncated":
        weights.write_bytes(weights.read_bytes()[:-100])
    if fault == "no weights":
        weights.unlink()
    if fault == "no config":
        (folder / "config.json").unlink()
    if fault == "another model":
        (folder / "config.json").write_text(json.dumps(RECIPES["grouped"].config | {"rope_theta": 5.0}))
    return folder


def test_a_bad_folder_is_refused_by_name_and_the_old_answers_go_on(old, new, tmp_path):
    faults = {
        "missing": "model.layers.1.mlp.up_proj.weight is missing",
        "misshapen": "model.layers.1.mlp.up_proj.weight has shape [199, 144]",
        "truncated": "truncated/model.safetensors",
        "no weights": "safetensors",
        "no config": "config.json",
        "another model": "it differs in rope_theta",
    }
    with Server(old, ADMIN, *SMALL, "-tp", 2, "-pp", 2, env={"HF_HUB_OFFLINE": 1}) as server:
        before = answers(server)
        for fault, message in faults.items():
            assert message in refused_update(server, spoil(shutil.copytree(new, tmp_path / fault), fault))
            hits = server.cached_tokens()
            assert answers(server) == before and server.cached_tokens() >= hits + 192
        assert str(tmp_path / "nowhere") in refused_update(server, tmp_path / "nowhere")
        assert "is an adapter" in refused_update(
            server, lora_models.write_adapter(tmp_path / "lora", "plain")
        )
        assert "model_path must be" in refused_update(server, "")
        assert "load_format pt is not supported" in refused_update(server, new, load_format="pt")
        assert "weight_version must be" in refused_update(server, new, weight_version=[])
        assert server.get("/weight_info") == {"weight_version": "default"}


def update_while_the_file_shrinks(server, folder, status):
    """The first replica checks the file at once. The second is stopped, so the load waits for the damage."""
    weights = folder / "model.safetensors"
    ready, stopped = (replica["shards"][0]["pid"] for replica in server.get("/cluster")["replicas"])
    os.kill(stopped, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as trainer:
        refusal = trainer.submit(refused_update, server, folder, status)
        wait_until(
            lambda: str(weights) in [file.path for file in psutil.Process(ready).open_files()], "a check"
        )
        # The second replica will open the whole file, and the first has a stump.
        shutil.copy(weights, folder / "whole")
        with weights.open("r+b") as stump:
            (folder / "whole").replace(weights)
            stump.truncate(100_000)
        os.kill(stopped, signal.SIGCONT)
        return refusal.result()


def test_a_load_that_fails_halfway_goes_back_to_the_old_files_even_if_deleted(old, new, tmp_path):
    served = shutil.copytree(old, tmp_path / "served")
    with Server(served, ADMIN, *SMALL, "-dp", 2) as server:
        before = answers(server)
        shutil.rmtree(served)
        assert "model.safetensors" in update_while_the_file_shrinks(
            server, shutil.copytree(new, tmp_path / "next"), 400
        )
        assert "going back to the old ones" in server.log
        assert answers(server) == answers(server) == before


def test_without_the_old_files_nothing_is_served_until_the_next_update(old, new, tmp_path):
    expected = fresh(new)
    served = shutil.copytree(old, tmp_path / "served")
    with Server(served, ADMIN, *SMALL, "-dp", 2) as server:
        shutil.copyfile(
            trained(old, tmp_path / "third", 1) / "model.safetensors", served / "model.safetensors"
        )
        message = update_while_the_file_shrinks(server, shutil.copytree(new, tmp_path / "next"), 500)
        assert "nothing is served" in message and "overwritten" in message
        assert state(server) == "without_weights"
        assert error_of(server, "GET", "/health") == (503, message)
        assert error_of(server, "POST", "/v1/completions", {"prompt": "Hi"}) == (503, message)
        update(server, new)
        assert answers(server) == expected and state(server) == "serving"


def test_verl_s_order_sleeps_updates_and_wakes_by_parts(old, new, on_two_shards):
    with Server(old, ADMIN, *SMALL, "-tp", 2) as server:
        answers(server)
        server.post("/sleep?level=2", {})
        assert server.post("/wake_up?tags=weights", {}) == {"status": "sleeping", "tags": ["weights"]}
        update(server, new)
        before = server.get("/cluster")["replicas"][0]
        os.kill(before["shards"][0]["pid"], signal.SIGKILL)
        assert server.post("/wake_up?tags=kv_cache", {}) == {"status": "awake", "tags": ["kv_cache"]}
        assert answers(server) == on_two_shards[1]


@pytest.mark.resources
def test_a_hundred_updates_leave_memory_and_files_flat(old, new):
    def use(server):
        processes = [
            psutil.Process(pid) for pid in (server.process.pid, *(s["pid"] for s in server.shards()))
        ]
        return sum(each.memory_info().rss for each in processes), sum(
            each.num_fds() for each in processes[1:]
        )

    with Server(old, ADMIN, *SMALL, "-tp", 2, "--kv-cache-memory-bytes", "1M") as server:
        for turn in range(110):
            update(server, (new, old)[turn % 2])
            if turn % 10 == 5:
                server.post("/sleep", {})
                server.post("/wake_up", {})
            answers(server)
            if turn == 9:
                memory, files = use(server)
        assert use(server)[0] < memory + 2**21 and use(server)[1] == files
