"""Naming, choosing, loading and evicting adapters. What they compute is in test_lora.py.

An adapter is known by its seed. The right reply is the one that it gave alone and with a cold cache.
"""

import contextlib
import functools
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import lora_models
import tiny_models
from mock_hub import REPOSITORY, MockHub, hub_environment
from serving import Command, Coordinator, Server, mpirun, wait_until
from traffic import wait_for_restart

PROMPT = "A trireme has three banks of oars, and one ram."  # over two KV pages
ENDLESS = {"prompt": "Hello", "max_tokens": 40_000, "ignore_eos": True}
SEEDS = range(1, 5)
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def write_lora(folder, seed, **changes):
    tensors = {key: np.roll(values, seed) for key, values in lora_models.random_tensors("plain").items()}
    return lora_models.write_adapter(folder, "plain", tensors=tensors, **changes)


def write_misshapen(folder):
    tensors = {key: values[:-1] if "down_proj.lora_B" in key else values
               for key, values in lora_models.random_tensors("plain").items()}  # fmt: skip
    return lora_models.write_adapter(folder, "plain", tensors=tensors)


def name_of(seed):
    return f"seed-{seed}" if seed else "tiny"


def answer(server, model, **fields):
    return [
        (choice["token_ids"], choice["logprobs"]) for choice in server.complete(PROMPT, model=model, **fields)
    ]


def refusal(server, path, body, status):
    found, text = server.request("POST", path, body)
    assert found == status, text
    return text


def model_ids(server):
    return [model.id for model in server.client.models.list()]


def slots(server, replica=0):
    return server.get("/cluster")["replicas"][replica]["adapters"]


def load(server, name, path, **fields):
    return server.request(
        "POST", "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path), **fields}
    )


def unload(server, name):
    return server.request("POST", "/v1/unload_lora_adapter", {"lora_name": name})


@contextlib.contextmanager
def holding(server, model):
    """Keeps a request running."""
    others = server.scheduler()["running"]
    with contextlib.closing(server.send("POST", "/v1/completions", ENDLESS | {"model": model})):
        wait_until(lambda: server.scheduler()["running"] > others, "the endless request to run")
        yield


def wait_for_queue(server, count):
    wait_until(lambda: server.scheduler()["waiting"] == count, f"{count} requests to wait")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    recipe = tiny_models.RECIPES["grouped"]
    roomy = tiny_models.Recipe(recipe.config | {"max_position_embeddings": 50_000}, recipe.dtype)
    return tiny_models.write_model(tmp_path_factory.mktemp("base"), roomy)


@pytest.fixture(scope="module")
def root(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("adapters") / "root"
    for seed in SEEDS:
        write_lora(folder / f"seed-{seed}", seed, base_model_name_or_path=str(base))
    return folder


@pytest.fixture(scope="module")
def hub():
    with contextlib.closing(MockHub()) as mock:
        yield mock


@pytest.fixture(scope="module")
def server(base, root, hub, tmp_path_factory):
    modules = [
        f"one={root}/seed-1",
        json.dumps({"name": "two", "path": f"{root}/seed-2", "base_model_name": "x"}),
    ]
    options = ["--enable-lora", "--lora-modules", *modules, "--lora-dir", root, "--allow-runtime-lora"]
    options += [
        "--max-loras",
        2,
        "--max-lora-rank",
        16,
        "--served-model-name",
        "tiny",
        "-tp",
        2,
        "--threads",
        1,
    ]
    with Server(base, *options, env=hub_environment(hub, tmp_path_factory.mktemp("home"))) as running:
        yield running


@pytest.fixture(scope="module")
def cold(server):
    """Gives the reply of a seed, or of the base for 0, that shares neither a step nor a page."""

    @functools.cache
    def reply(seed, /, **fields):
        server.wait_until_idle()
        return answer(server, name_of(seed), cache_salt=os.urandom(8).hex(), **fields)

    assert len({json.dumps(reply(seed)) for seed in (0, *SEEDS)}) == 1 + len(SEEDS)
    return reply


def test_the_command_line_names_adapters_and_they_are_listed(server, cold, root):
    assert [answer(server, name) for name in ("one", "two", "tiny")] == [cold(1), cold(2), cold(0)]
    cards = {card["id"]: card for card in server.get("/v1/models")["data"]}
    assert list(cards)[:3] == ["tiny", "one", "two"] and "seed-3" in cards
    assert (cards["one"]["root"], cards["one"]["parent"]) == (f"{root}/seed-1", "tiny")


def test_every_dialect_chooses_an_adapter(server, cold, root):
    greedy = {"max_tokens": 16, "temperature": 0, "ignore_eos": True}
    text = {name: server.complete(PROMPT, model=name)[0]["text"] for name in ("one", "tiny")}
    assert text["one"] != text["tiny"]
    reply = server.client.completions.create(model="one", prompt=PROMPT, max_tokens=1)
    assert reply.model == "one"

    def tgi(**fields):
        return server.post("/generate", {"inputs": PROMPT, "parameters": greedy | fields})["generated_text"]

    assert [tgi(adapter_id=name) for name in ("one", "", None)] == [text["one"], text["tiny"], text["tiny"]]
    assert "nobody" in refusal(
        server, "/generate", {"inputs": "a", "parameters": {"adapter_id": "nobody"}}, 422
    )

    reply = server.post("/v2/models/seed-1/versions/1/generate", {"text_input": PROMPT, "parameters": greedy})
    assert (reply["model_name"], reply["text_output"]) == ("seed-1", text["one"])
    assert server.get("/v2/models/seed-4/ready") == {"name": "seed-4", "ready": True}
    assert server.get("/v2/models/one")["name"] == "one"
    assert server.request("GET", "/v2/models/nobody/ready")[0] == 404

    def said(reply):
        return reply["model"], reply["choices"][0]["logprobs"]

    chat, settings = {"messages": [{"role": "user", "content": "Hi"}]}, greedy | {"logprobs": True}
    one, two = (
        said(server.post("/v1/chat/completions", chat | settings | {"model": name}))
        for name in ("one", "two")
    )
    body = {"model": "one", "infer_requests": [chat, chat | {"model": "two"}], "request_config": settings}
    assert one[1] != two[1] and list(map(said, server.post("/infer/", body))) == [one, two]
    body = {
        "adapter_request": {"name": "swift", "path": f"{root}/seed-2"},
        "infer_requests": [chat | settings],
    }
    assert said(server.post("/infer/", body)[0]) == ("swift", two[1])


def test_openpipe_generates_with_lora_model(server):
    body = {"base_model": "tiny", "lora_model": "seed-3", "prompt": PROMPT, "max_tokens": 6, "n": 2}
    (expected,) = server.complete(PROMPT, model="seed-3", max_tokens=6)
    reply = server.post("/generate", body)
    assert reply.pop("id") != server.post("/generate", body)["id"]
    assert reply == {
        "choices": [{"text": expected["text"], "finish_reason": "length"}] * 2,
        "usage": {"prompt_tokens": len(expected["prompt_token_ids"]), "completion_tokens": 12},
    }
    *events, last, done = server.events("/generate", body | {"stream": True, "n": 1})
    assert "".join(event["choices"][0]["text"] for event in events) == expected["text"]
    assert (last["usage"]["completion_tokens"], done) == (6, "[DONE]")
    assert "lora_model" in refusal(server, "/generate", body | {"lora_model": "nobody"}, 404)
    assert "base_model" in refusal(server, "/generate", body | {"base_model": "other"}, 404)
    assert "prompt" in refusal(server, "/generate", body | {"prompt": None}, 422)


def cached_tokens(server, model):
    usage = server.post("/v1/completions", {"model": model, "prompt": PROMPT, "max_tokens": 1})["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_one_prompt_to_each_adapter_and_the_base_equals_its_cold_result(server, cold):
    for _ in range(2):
        assert [answer(server, name) for name in ("seed-3", "seed-4", "tiny")] == [cold(3), cold(4), cold(0)]
    answer(server, "one"), answer(server, "two")
    assert "seed-3" not in slots(server)["resident"] and cached_tokens(server, "seed-3") > 0


def test_an_adapter_replaced_under_its_name_never_meets_the_old_pages(server, cold, root, tmp_path):
    assert load(server, "same", root / "seed-1") == (200, "Success: LoRA adapter 'same' added successfully.")
    assert answer(server, "same") == cold(1)
    assert load(server, "same", root / "seed-2")[0] == 400
    assert load(server, "same", root / "seed-2", load_inplace=True)[0] == 200
    assert answer(server, "same") == cold(2)
    assert unload(server, "same") == (200, "Success: LoRA adapter 'same' removed successfully.")
    assert unload(server, "same")[0] == 404 and "same" not in model_ids(server)
    refusal(server, "/v1/completions", {"model": "same", "prompt": "a"}, 404)

    assert load(server, "same", write_lora(tmp_path, 3))[0] == 200
    assert answer(server, "same") == cold(3)
    write_lora(tmp_path, 4)
    assert cached_tokens(server, "same") == 0 and answer(server, "same") == cold(4)
    (tmp_path / WEIGHTS).write_bytes(b"half written")
    assert answer(server, "same") == cold(4)
    shutil.rmtree(tmp_path)
    assert answer(server, "same") == cold(4)

    for seed in (1, 2):
        request = {"name": "moving", "path": f"{root}/seed-{seed}"}
        assert answer(server, "moving", adapter_request=request) == answer(server, "moving") == cold(seed)
    body = {"prompt": "a", "adapter_request": {"name": "one", "path": f"{root}/seed-2"}}
    assert "another path" in refusal(server, "/v1/completions", body, 400)


def test_a_subfolder_is_found_whenever_it_is_written_and_followed(server, cold, root):
    body = {"model": "team/late", "prompt": "a"}
    assert "team/late" in refusal(server, "/v1/completions", body, 404)
    for seed in (1, 2):
        write_lora(root / "team/late", seed)
        assert answer(server, "team/late") == cold(seed)
    shutil.rmtree(root / "team")
    refusal(server, "/v1/completions", body, 404)
    assert "team/late" not in model_ids(server)


def test_a_name_cannot_leave_the_folder(server, cold, root):
    outside = write_lora(root.parent / "root-beside", 1)
    (root / "linked").symlink_to(outside)
    (root / "up").symlink_to("..")
    for name in (CONFIG, WEIGHTS):
        (shutil.copytree(outside, root / f"with-{name}") / name).unlink()
        (root / f"with-{name}" / name).symlink_to(outside / name)
    names = [
        "../root-beside",
        "seed-1/../../root-beside",
        str(outside),
        "linked",
        "up/root-beside",
        ".",
        "..",
    ]
    names += [f"with-{CONFIG}", f"with-{WEIGHTS}", "seed-1/", "./seed-1", "seed-1\0", "a" * 5000]
    for name in names:
        assert "does not exist" in refusal(server, "/v1/completions", {"model": name, "prompt": "a"}, 404)
        refusal(server, "/generate", {"lora_model": name, "prompt": "a"}, 404)
    assert server.request("GET", "/v2/models/..%2Froot-beside/ready")[0] == 404
    (root / "alias").symlink_to("seed-2")
    assert answer(server, "alias") == cold(2)


def test_a_broken_adapter_fails_only_its_own_requests(server, cold, root):
    write_lora(root / "option", 1, alora_invocation_tokens=[1])
    write_misshapen(root / "shape")
    os.truncate(write_lora(root / "cut", 1) / WEIGHTS, 5000)
    (write_lora(root / "older", 1) / WEIGHTS).rename(root / "older/adapter_model.bin")
    (write_lora(root / "pipe", 1) / WEIGHTS).unlink()
    os.mkfifo(root / "pipe" / WEIGHTS)
    wide = {key: np.tile(values, (2, 1)) for key, values in lora_models.random_tensors("plain").items()}
    lora_models.write_adapter(root / "rank", "plain", tensors=wide, r=32)
    causes = {
        "option": "alora_invocation_tokens", "shape": "down_proj.lora_B", "cut": WEIGHTS, "older": "pickle",
        "pipe": "regular", "rank": "--max-lora-rank",
    }  # fmt: skip
    with ThreadPoolExecutor(4) as pool:
        for name, cause in causes.items():
            sound = [pool.submit(answer, server, model) for model in ("one", "tiny")]
            text = refusal(server, "/v1/completions", {"model": name, "prompt": "a", "n": 3}, 400)
            assert f"`{name}`" in text and cause in text
            status, text = load(server, "one", root / name, load_inplace=True)
            assert status == 400 and cause in text
            assert [future.result() for future in sound] == [cold(1), cold(0)]
    assert answer(server, "one") == cold(1) and server.get("/cluster")["replicas"][0]["restarts"] == 0


def test_the_routes_refuse_what_vllm_refuses(server, root):
    assert "lora_path" in refusal(server, "/v1/load_lora_adapter", {"lora_name": "a"}, 400)
    assert "lora_name" in refusal(server, "/v1/unload_lora_adapter", {}, 400)
    assert load(server, "tiny", root / "seed-1")[0] == unload(server, "tiny")[0] == 400
    assert [load(server, "a", path)[0] for path in (root / "nothing", root, "owner/nothing")] == [404] * 3


def test_a_hub_id_is_an_adapter_too(server, cold, hub, root):
    hub.publish(
        {name: (root / "seed-3" / name).read_bytes() for name in (CONFIG, WEIGHTS)} | {"a.bin": b"spare"}
    )
    assert load(server, "fetched", REPOSITORY)[0] == 200
    assert answer(server, "fetched") == cold(3) and len(hub.downloads()) == 1


def test_the_least_recently_used_adapter_is_evicted(server):
    for name in ("one", "two", "one"):
        answer(server, name)
    before = slots(server)["loads"]
    answer(server, "seed-3"), answer(server, "one")
    assert sorted(slots(server)["resident"]) == ["one", "seed-3"] and slots(server)["loads"] == before + 1


def test_a_request_waits_for_a_slot_while_others_pass(server, cold, tmp_path):
    for name, seed in (("kept", 3), ("lost", 4)):
        assert load(server, name, write_lora(tmp_path / name, seed))[0] == 200
    answer(server, "one"), answer(server, "two")
    with ThreadPoolExecutor(2) as pool, holding(server, "one"):
        with holding(server, "two"):
            kept = pool.submit(answer, server, "kept")
            wait_for_queue(server, 1)
            lost = pool.submit(server.request, "POST", "/v1/completions", {"model": "lost", "prompt": "a"})
            wait_for_queue(server, 2)
            assert [answer(server, "tiny"), answer(server, "two")] == [cold(0), cold(2)]
            assert unload(server, "kept")[0] == 200 and not kept.done()
            write_lora(tmp_path / "lost", 1)
        assert kept.result() == cold(3)
        status, text = lost.result()
        assert status == 500 and "`lost`" in text and "changed" in text
        assert answer(server, "lost") == cold(1)


def test_a_stream_keeps_its_adapter_when_the_name_is_given_to_another(server, root):
    assert load(server, "stream", root / "seed-1")[0] == 200
    start = server.scheduler()["steps"]
    body = ENDLESS | {"model": "stream", "stream": True, "temperature": 0, "logprobs": 0}
    with contextlib.closing(server.send("POST", "/v1/completions", body)) as connection:
        events = (json.loads(line[6:]) for line in connection.getresponse() if line.strip())
        assert (
            load(server, "stream", root / "seed-2", load_inplace=True)[0]
            == unload(server, "stream")[0]
            == 200
        )
        answer(server, "two")
        steps = server.scheduler()["steps"] - start
        logprobs = [next(events)["choices"][0]["logprobs"]["token_logprobs"][0] for _ in range(steps)]
    (alone,) = server.complete("Hello", model="one", max_tokens=len(logprobs))
    assert logprobs == alone["logprobs"]["token_logprobs"]


KINDS = [{}, {"n": 3, "temperature": 1, "seed": 5}, {"num_beams": 3, "n": 2}]


def mixed_load(cold):
    """Requests of every kind for more adapters than there are slots, each with its right reply."""
    return [(name_of(seed), kind, cold(seed, **kind)) for kind in KINDS for seed in (0, *SEEDS)]


def assert_answers(server, cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        replies = pool.map(lambda case: answer(server, case[0], **case[1]), cases)
        assert list(replies) == [case[2] for case in cases]


def test_choices_and_beams_of_more_adapters_than_slots_equal_their_cold_results(server, cold):
    assert_answers(server, mixed_load(cold) * 2)


def test_adapters_come_back_after_a_restart_with_the_same_bits(server, cold):
    cases = [
        (name, {"max_tokens": 300}, cold(seed, max_tokens=300)) for name, seed in (("one", 1), ("seed-3", 3))
    ]
    cases += mixed_load(cold)
    with ThreadPoolExecutor(1) as pool:
        clients = pool.submit(assert_answers, server, cases)
        before = wait_until(
            lambda: (now := server.get("/cluster"))["scheduler"]["running"] and now, "a request"
        )
        os.kill(before["replicas"][0]["shards"][1]["pid"], signal.SIGKILL)
        wait_for_restart(server, before)
        clients.result()
    assert server.get("/cluster")["replayed_sequences"] > before["replayed_sequences"]


@pytest.mark.long
def test_an_adapter_that_hangs_or_kills_its_shards_is_given_up(base, root, tmp_path, thorough):
    """A shard's open of a named pipe never returns. The longer form kills nothing, and waits."""
    modules = [f"stuck={write_lora(tmp_path, 1)}", f"sound={root}/seed-2"]
    options = ["--lora-modules", *modules, "--threads", 1, "--group-timeout", 5 if thorough else 300]
    with Server(base, *options) as server, ThreadPoolExecutor(1) as pool:
        (tmp_path / WEIGHTS).unlink()
        os.mkfifo(tmp_path / WEIGHTS)
        reply = pool.submit(refusal, server, "/v1/completions", {"model": "stuck", "prompt": "a"}, 500)
        for _ in range(3):
            wait_until(lambda: slots(server)["loads"], "the load to begin")
            before = server.get("/cluster")
            assert answer(server, server.name)
            if not thorough:
                os.kill(server.shards()[0]["pid"], signal.SIGKILL)
            wait_for_restart(server, before)
        assert "`stuck`" in reply.result() and ("--group-timeout" in reply.result()) == thorough
        assert answer(server, "sound")


def test_pipeline_stages_and_preemption_change_nothing(base, root):
    options = ["--lora-dir", root, "--max-loras", 2, "-pp", 2, "--threads", 1, "--served-model-name", "tiny"]
    with Server(base, *options, "--kv-cache-memory-bytes", 10 * 16 * 768) as server:
        assert_answers(server, mixed_load(lambda seed, /, **kind: answer(server, name_of(seed), **kind)))
        assert server.scheduler()["preemptions"] > 0


def test_replicas_have_slots_of_their_own_and_requests_go_where_their_adapter_is(base, root, cold):
    options = ["--lora-dir", root, "--max-loras", 1, "-dp", 2, "-tp", 2, "--threads", 1]
    with Server(base, *options, "--served-model-name", "tiny") as server:
        for _ in range(3):
            assert [answer(server, f"seed-{seed}") for seed in (1, 2)] == [cold(1), cold(2)]
        assert [slots(server, replica)["loads"] for replica in (0, 1)] == [1, 1]
        assert_answers(server, mixed_load(cold))

        assert "--allow-runtime-lora" in load(server, "a", root / "seed-1")[1]
        assert unload(server, "seed-1")[0] == 400
        body = {"prompt": "a", "adapter_request": {"name": "a", "path": f"{root}/seed-1"}}
        assert "--allow-runtime-lora" in refusal(server, "/v1/completions", body, 400)


@pytest.mark.parametrize("form", ["serve", "mpirun", "coordinator"])
def test_an_adapter_is_served_with_the_base_that_it_names(base, root, cold, form):
    adapter = root / "seed-2"
    options = ["-tp", 2, "--threads", 1]
    with contextlib.ExitStack() as stack:
        if form == "coordinator":
            server = Coordinator(adapter, *options)
            stack.enter_context(server.group(2, adapter))
            stack.enter_context(server).wait_for_replicas(1)
        else:
            server = stack.enter_context(
                Server(adapter, *options, launcher=mpirun(2) if form == "mpirun" else ())
            )
        assert model_ids(server) == [str(adapter), str(base)]
        assert [answer(server, name) for name in (str(adapter), None, str(base))] == [
            cold(2),
            cold(2),
            cold(0),
        ]


@pytest.mark.parametrize("on_hub", ["adapter", "base"])
def test_the_adapter_or_its_base_may_be_a_hub_id(base, cold, tmp_path, on_hub):
    folder = write_lora(
        tmp_path / "adapter", 1, base_model_name_or_path=REPOSITORY if on_hub == "base" else str(base)
    )
    with contextlib.closing(MockHub()) as hub:
        hub.publish(
            {path.name: path.read_bytes() for path in (base if on_hub == "base" else folder).iterdir()}
        )
        model, env = folder if on_hub == "base" else REPOSITORY, hub_environment(hub, tmp_path)
        assert os.path.exists(Command("pull", model, env=env).result() + "/model.safetensors")
    options = ["-tp", 2, "--threads", 1, "--served-model-name", "tuned", "alias"]
    with Server(model, *options, env=env | {"HF_HUB_OFFLINE": 1}) as server:
        assert answer(server, "tuned") == answer(server, "alias") == cold(1)
        assert len(model_ids(server)) == 3


def test_a_batch_chooses_by_model(base, root, cold, tmp_path):
    body = {
        "prompt": PROMPT,
        "max_tokens": 16,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    (tmp_path / "in").write_text(
        "".join(json.dumps(body | {"model": f"seed-{seed}"}) + "\n" for seed in SEEDS)
    )
    options = ["--lora-dir", root, "--max-loras", 1, "-tp", 2, "--threads", 1, "--device", "cpu"]
    Command("run-batch", base, "-i", tmp_path / "in", "-o", tmp_path / "out", *options).result()
    replies = [json.loads(line)["response"]["body"] for line in (tmp_path / "out").read_text().splitlines()]
    assert [reply["choices"][0]["token_ids"] for reply in replies] == [cold(seed)[0][0] for seed in SEEDS]


def test_a_start_with_a_wrong_adapter_names_the_cause(base, root, tmp_path):
    one = f"{root}/seed-1"
    refused = write_lora(tmp_path / "refused", 1, lora_bias=True)
    orphan = write_lora(tmp_path / "orphan", 1, base_model_name_or_path="/no/such/base")
    for arguments, cause in [
        ([base, "--lora-modules", one], "NAME=PATH"),
        ([base, "--lora-modules", '{"name": "a"}'], "a name and a path"),
        ([base, "--lora-modules", f"a={one}", f"a={one}"], "`a` already"),
        ([base, "--lora-modules", f"{base}={one}"], "own name"),
        ([base, "--lora-modules", f"a={base}"], CONFIG),
        ([base, "--lora-modules", f"a={refused}"], "lora_bias"),
        ([base, "--lora-modules", f"a={one}", "--max-lora-rank", 8], "--max-lora-rank"),
        ([base, "--lora-dir", tmp_path / "nothing"], "--lora-dir"),
        ([orphan], "base_model_name_or_path"),
    ]:
        assert cause in Command("serve", *arguments, "--port", 0).refusal()


@pytest.mark.resources
def test_500_adapters_cycle_through_8_slots_with_flat_memory(base, tmp_path):
    first = write_lora(tmp_path / "0", 0)
    config, size = json.loads((first / CONFIG).read_text()), (first / WEIGHTS).stat().st_size
    for number in range(1, 500):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / CONFIG).write_text(json.dumps(config | {"lora_alpha": 16 + number / 16}))
        os.link(first / WEIGHTS, tmp_path / str(number) / WEIGHTS)

    options = [
        "--lora-dir",
        tmp_path,
        "--max-loras",
        8,
        "--kv-cache-memory-bytes",
        2**20,
        "-tp",
        2,
        "--threads",
        1,
    ]
    with Server(base, *options) as server, ThreadPoolExecutor(16) as pool:
        processes = [
            psutil.Process(pid) for pid in (server.process.pid, *(each["pid"] for each in server.shards()))
        ]

        def cycle(numbers):
            replies = pool.map(lambda number: server.complete("Hi", model=str(number), max_tokens=2), numbers)
            return list(map(json.dumps, replies)), [
                (each.memory_info().rss, each.num_fds()) for each in processes
            ]

        early, before = cycle(range(100))
        replies, after = cycle([*range(100, 500), *range(100)])
        assert len(set(replies)) == 500 and replies[400:] == early
        assert slots(server)["loads"] == 600 and len(slots(server)["resident"]) == 8
        for (memory, files), (later_memory, later_files) in zip(before, after, strict=True):
            print(f"{memory / 2**20:.1f} MiB, then {later_memory / 2**20:.1f}; an adapter is {size} B")
            assert later_memory - memory < 10 * size and later_files <= files + 16
