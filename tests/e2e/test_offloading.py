"""KV in host memory and on disk: a hit gives the bits of computing, and anything doubtful is a miss."""

import functools
import os
import random
import shutil
import signal
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuda_harness
import drafter_models
import image_models
import large_families
import lora_models
from drafted import configured
from serving import Command, Server, wait_until
from test_images import work
from test_windows import all_at_once
from traffic import wait_for_restart


def tokens(seed, count):
    """A longer list of one seed starts with the shorter."""
    draw = random.Random(seed)
    return [draw.randrange(3, 250) for _ in range(count)]


PROMPT = tokens(1, 200)
HIT = 192
SMALL = ("--threads", 1, "--max-num-seqs", 8, "--max-num-batched-tokens", 48)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: large_families.write_model(tmp_path_factory.mktemp(name), name))


def restored(server):
    return server.metric("vllm:external_prefix_cache_hits_total")


def files(kept):
    return [path for path in (kept / "trireme-kv").iterdir() if path.name != "usage"]


def run(model, kept, /, *options, prompt=PROMPT, serve=Server, **fields):
    """A new server's answer, and how many tokens it restored. It writes its last files as it stops."""
    with serve(model, "--kv-offloading-dir", kept, *SMALL, *options) as server:
        answer, hit = server.complete(prompt, **fields), restored(server)
        assert server.cached_tokens() == hit
        server.wait_until_idle()
        server.stop()
        return answer, hit


# Between them: windows, views of a pool, states, a stage without pages, teams, entries and FP8.
RULES = [
    ("gpt-oss", ("-tp", 2, "-dcp", 2)),
    ("mimo-v2-flash", ("--kv-cache-dtype", "fp8")),
    ("qwen3-next", ("-tp", 2, "-pp", 2)),
    ("deepseek-v3", ("-tp", 3)),
    ("deepseek-v4", ("-tp", 2, "-dcp", 2)),
]


@pytest.mark.parametrize(("name", "options"), [*RULES, ("gpt-oss", ("--cpu-kernels", "scalar"))], ids=str)
def test_a_prefix_outlives_its_server(folder, tmp_path, name, options):
    computed, hit = run(folder(name), tmp_path, *options)
    assert hit == 0
    assert run(folder(name), tmp_path, *options) == (computed, HIT)


@cuda_harness.needs_harness
@pytest.mark.long
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-next", "deepseek-v4"])
def test_so_it_does_on_gpus(folder, tmp_path, name):
    settings = {"serve": cuda_harness.serve, "prompt": PROMPT[:75], "max_tokens": 2}
    options = ("--deterministic", "--max-model-len", 128, "--kv-offloading-size", 0.01)
    computed, _ = run(folder(name), tmp_path, *options, **settings)
    assert run(folder(name), tmp_path, *options, **settings) == (computed, 64)


def test_a_longer_prompt_and_its_choices_take_the_prompt_and_the_reply(tiny_model, tmp_path):
    (first,), _ = run(tiny_model(), tmp_path, max_tokens=41)
    longer = {"prompt": PROMPT + first["token_ids"] + tokens(2, 70), "n": 3, "temperature": 1, "seed": 1}
    with Server(tiny_model(), *SMALL) as server:
        expected = server.complete(**longer)
    with Server(tiny_model(), "--kv-offloading-dir", tmp_path, *SMALL) as server:
        assert server.complete(**longer) == expected
        assert restored(server) == 240
        assert server.metric("vllm:external_prefix_cache_queries_total") == 304


def test_what_changes_kv_misses(tiny_model, tmp_path):
    model, kept = shutil.copytree(tiny_model(), tmp_path / "model"), tmp_path / "kept"
    run(model, kept, cache_salt="a")
    assert run(model, kept, "--max-num-seqs", 3, "--max-model-len", 300, cache_salt="a")[1] == HIT
    assert run(model, kept, cache_salt="b")[1] == 0
    assert run(model, kept)[1] == 0
    for options in (
        ("--hf-overrides", '{"rope_theta": 777}'),
        ("--dtype", "float32"),
        ("-tp", 2),
        ("-q", "int8"),
    ):
        assert run(model, kept, *options)[1] == 0, options

    weights = next(model.glob("*.safetensors"))
    before, content = weights.stat(), bytearray(weights.read_bytes())
    content[len(content) // 2] ^= 1
    weights.write_bytes(content)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run(model, kept)[1] == 0


def test_an_adapter_is_known_by_its_content(tmp_path):
    base = lora_models.write_base(tmp_path / "base", "grouped")
    one, other = [name for name, adapter in lora_models.ADAPTERS.items() if adapter.base == "grouped"][:2]

    def hit_of(name, loaded_before=()):
        shutil.rmtree(tmp_path / "adapter", ignore_errors=True)
        lora_models.write_adapter(tmp_path / "adapter", name)
        modules = ("--lora-modules", *loaded_before, f"a={tmp_path / 'adapter'}")
        return run(base, tmp_path / "kept", *modules, model="a")[1]

    lora_models.write_adapter(tmp_path / "first", other)
    assert [hit_of(one), hit_of(other), hit_of(one, [f"b={tmp_path / 'first'}"])] == [0, 0, HIT]


def test_an_image_is_known_by_its_content(tmp_path):
    model = image_models.write_model(tmp_path / "model")

    def look_at(name):
        with Server(model, "--kv-offloading-dir", tmp_path / "kept", "--threads", 1) as server:
            seen = work(server, [[image_models.noise(132, 132, name), "Hi"]])
            server.stop()
            return seen

    computed, _, tiles = look_at("one")
    assert look_at("another")[1:] == (0, tiles)
    again, cached, fewer_tiles = look_at("one")
    assert again == computed and cached > 0 and fewer_tiles < tiles


def test_a_drafter_changes_no_restored_bit(tmp_path):
    model, settings = drafter_models.write_pair(tmp_path, "qwen3-next")
    options = (*configured(**settings), "-tp", 2)
    computed, _ = run(model, tmp_path / "kept", *options)
    assert run(model, tmp_path / "kept", *options) == (computed, HIT)


def test_files_are_private_and_a_damaged_one_is_a_miss(tiny_model, tmp_path):
    computed, _ = run(tiny_model(), tmp_path, max_tokens=1)
    assert stat.S_IMODE((tmp_path / "trireme-kv").stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in files(tmp_path)} == {0o600}

    def changed(content, place):
        return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]

    damages = [
        lambda content, _: changed(content, 1000),
        lambda content, _: changed(content, 8),  # the version
        lambda content, _: content[:-1],
        lambda _, neighbour: neighbour,
    ]
    for entry, damage in enumerate(damages, start=5):
        chain = sorted(files(tmp_path), key=lambda path: -path.stat().st_mtime_ns)
        chain[entry].write_bytes(damage(chain[entry].read_bytes(), chain[0].read_bytes()))
        (tmp_path / "trireme-kv/usage").write_bytes(b"?" * entry)
        assert run(tiny_model(), tmp_path, max_tokens=1) == (computed, 16 * entry)
    assert run(tiny_model(), tmp_path, max_tokens=1) == (computed, HIT)


def test_the_folder_keeps_its_size_and_the_start_of_the_latest_prefixes(tiny_model, tmp_path):
    (tmp_path / "trireme-kv").mkdir()
    stranger = tmp_path / "trireme-kv/notes"
    stranger.write_text("not ours")
    run(tiny_model(), tmp_path, "-tp", 2, max_tokens=1)
    size = int(sum(path.stat().st_blocks for path in files(tmp_path) if path != stranger) * 512 * 1.6)
    options = ("-tp", 2, "--kv-offloading-dir-size", size)
    run(tiny_model(), tmp_path, *options, prompt=tokens(2, 200), max_tokens=1)
    assert sum(path.stat().st_blocks for path in files(tmp_path) if path != stranger) * 512 <= size
    assert run(tiny_model(), tmp_path, *options, prompt=tokens(2, 200), max_tokens=1)[1] == HIT
    assert 0 < run(tiny_model(), tmp_path, *options, max_tokens=1)[1] < HIT
    assert stranger.read_text() == "not ours"


def test_a_full_disk_costs_only_hits(tiny_model, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    launcher = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o size=64k none {tmp_path} && exec "$@"',
        "sh",
    ]
    with Server(tiny_model(), *SMALL) as server:
        expected = server.complete(PROMPT)
    options = ("--kv-offloading-dir", tmp_path, "--kv-offloading-dir-size", "1G", *SMALL)
    with Server(tiny_model(), *options, launcher=launcher) as server:
        assert server.complete(PROMPT) == expected
        wait_until(lambda: "No space left on device" in server.log, "the warning")
        before = server.get("/cluster")
        os.kill(server.shards()[0]["pid"], signal.SIGKILL)
        wait_for_restart(server, before)
        assert server.complete(PROMPT) == expected
        assert 0 < restored(server) < HIT


@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_load_preemption_and_a_small_store_change_no_bit(folder, tmp_path, name, options):
    draw = random.Random(3)
    requests = [
        {"prompt": tokens(draw.randrange(4), draw.randrange(90, 190)) + tokens(9 + i, draw.randrange(9))}
        | {"max_tokens": 30, "temperature": 1, "seed": i, "n": 1 + i % 2}
        for i in range(12)
    ]
    options = (*options, *SMALL, "--max-model-len", 256)
    with Server(folder(name), *options, "--no-enable-prefix-caching") as roomy:
        expected = all_at_once(roomy, requests)
        shards, counts = roomy.shards(), roomy.scheduler()
    page = max(shard["kv_bytes"] for shard in shards) // counts["kv_pages"]
    state = max(shard.get("state_bytes", 0) for shard in shards) // max(counts.get("state_slots", 0), 1)
    size = 24 * page + 5 * state
    tiers = ("--kv-offloading-dir", tmp_path, "--kv-offloading-size", 4 * size * len(shards) / 2**30)
    with Server(folder(name), *options, "--kv-cache-memory-bytes", size, *tiers) as server:
        for _ in range(3):
            assert all_at_once(server, requests) == expected
        assert restored(server) > 0
        server.wait_until_idle()


@pytest.mark.parametrize(
    "on_gpu", [False, pytest.param(True, marks=[cuda_harness.needs_harness, pytest.mark.long])]
)
def test_host_memory_holds_three_times_the_pool(tiny_model, on_gpu):
    serve = cuda_harness.serve if on_gpu else Server
    options = (tiny_model(), "--deterministic", "--max-model-len", 128, *SMALL)
    with serve(*options) as server:
        page = server.shards()[0]["kv_bytes"] // server.scheduler()["kv_pages"]
    prompts = [tokens(i, 81) for i in range(6)]
    tiers = ("--kv-cache-memory-bytes", 10 * page, "--kv-offloading-size", 36 * page / 2**30)
    with serve(*options, *tiers) as server, ThreadPoolExecutor(2) as clients:
        first, second = (
            list(clients.map(lambda p: server.complete(p, max_tokens=1), prompts)) for _ in range(2)
        )
        assert first == second
        assert server.cached_tokens() == restored(server) == 6 * 80


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--kv-offloading-size", 1, "--no-enable-prefix-caching"), "extends the prefix cache"),
        (("--kv-offloading-dir-size", "1G"), "needs --kv-offloading-dir"),
        (("--kv-offloading-size", 900000), "lower it"),
        (("--kv-offloading-size", 1e-9), "one page needs"),
        (("--kv-offloading-dir", __file__), "Not a directory"),
    ],
)
def test_refusals(tiny_model, options, message):
    assert message in Command("serve", tiny_model(), "--port", 0, "--device", "cpu", *options).refusal()
