"""`trireme plan`: its memory against running servers, its figures against published ones, and its advice."""

import json
import os
import re
import warnings
from pathlib import Path

import pytest

import cuda_harness
import large_families
from serving import ROOT, Command, Server
from tiny_models import llama_config

MIB, GIB = 1 << 20, 1 << 30
LLAMA_70B, LLAMA_405B = (ROOT / "docs/configs" / name for name in ("llama-3.1-70b", "llama-3.1-405b"))


def plan(model, *options, **settings):
    return json.loads(Command("plan", model, "--json", *options, **settings).result())


def by_flags(answer):
    return {layout["flags"]: layout for layout in answer["layouts"]}


def resident_bytes(pid):
    return 1024 * int(re.search(r"VmRSS:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.mark.parametrize(
    "options",
    [
        ("-tp", 2, "--max-model-len", 256),
        (
            "-tp",
            2,
            "-pp",
            2,
            "--tensor-split",
            "3,1",
            "--quantization",
            "int4",
            "--kv-cache-memory-bytes",
            "3M",
        ),
    ],
)
def test_weights_and_kv_are_those_of_a_running_server(tiny_model, options):
    (layout,) = [
        each for each in plan(tiny_model("llama3"), "--device", "cpu", *options)["layouts"] if each["tp"] == 2
    ]
    with Server(tiny_model("llama3"), *options) as server:
        for planned, running in zip(layout["shards"], server.shards(), strict=True):
            for key in ("query_heads", "kv_heads", "weight_bytes"):
                assert planned[key] == running[key]
            assert planned["kv_bytes"] == pytest.approx(running["kv_bytes"], rel=0.05)


@pytest.mark.resources
def test_a_shards_resident_memory_is_within_five_percent(tmp_path):
    config = llama_config(2048, 16, 5632, 8000, num_key_value_heads=4, num_hidden_layers=8)
    (tmp_path / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
    options = ("-tp", 2, "--kv-cache-memory-bytes", "1M", "--max-num-seqs", 4, "--max-num-batched-tokens", 16)
    options += ("--max-model-len", 64)
    layout = by_flags(plan(tmp_path, "--device", "cpu", *options))["-tp 2"]
    with Server(tmp_path, "--load-format", "dummy", *options) as server:
        server.complete(list(range(16)), max_tokens=1, logprobs=None)
        for planned, running in zip(layout["shards"], server.shards(), strict=True):
            resident = resident_bytes(running["pid"])
            print(f"planned {planned['memory_bytes'] / MIB:.0f} MiB, resident {resident / MIB:.0f} MiB")
            assert planned["memory_bytes"] == pytest.approx(resident, rel=0.05)


@cuda_harness.needs_harness
@pytest.mark.parametrize(
    ("family", "layers", "team", "memory"),
    [(None, 1, 1, 40), ("deepseek-v3", 1, 1, 40), ("deepseek-v3", 1, 2, 80), ("deepseek-v4", 2, 2, 56)],
)
def test_the_kv_cache_on_gpus_is_that_of_the_harness(edited_model, family, layers, team, memory):
    # Scratch memory is large here, so an error in it shows. The harness takes nothing for libraries.
    model = edited_model("newer", vocab_size=16384, num_hidden_layers=layers)
    if family:
        config = large_families.CONFIGS[family] | {"num_hidden_layers": layers}
        (model / "config.json").write_text(json.dumps(config))
    options = ("-tp", 2, "-dcp", team, "--max-num-seqs", 2, "--max-num-batched-tokens", 1024)
    variables = cuda_harness.environment(devices=2, memory=memory * MIB)
    answer = plan(model, *options, env=variables)
    assert [device["memory_bytes"] for device in answer["devices"]] == [memory * MIB] * 2
    with Server(model, "--device", "cuda", "--load-format", "dummy", *options, env=variables) as server:
        for planned, running in zip(answer["layouts"][0]["shards"], server.shards(), strict=True):
            assert planned["weight_bytes"] == running["weight_bytes"]
            assert planned["kv_bytes"] == pytest.approx(running["kv_bytes"], rel=0.05)


@pytest.mark.parametrize(
    ("model", "parameters"), [(LLAMA_70B, 70_553_706_496), (LLAMA_405B, 405_853_388_800)]
)
def test_weights_add_up_to_the_published_parameter_count(model, parameters):
    (layout,) = plan(model, "--devices", "16xh100", "-tp", 8, "-pp", 2)["layouts"]
    # Norms are float32, and every shard has them.
    assert sum(shard["weight_bytes"] for shard in layout["shards"]) == pytest.approx(2 * parameters, rel=1e-3)


def test_kv_and_traffic_are_those_worked_out_by_hand():
    layouts = by_flags(plan(LLAMA_70B, "--devices", "8xh100"))
    shard = layouts["-tp 8"]["shards"][0]
    assert shard["kv_bytes"] == layouts["-tp 8"]["kv_tokens"] * 80 * 2 * 128 * 2  # layers, K and V, a head
    assert shard["sent_bytes_per_token"] == (2 * 80 + 1) * 8192 * 4 * 2 * 7 / 8  # sums over a ring
    assert shard["memory_bytes"] == pytest.approx(0.9 * 79 * GIB, rel=1e-3)
    assert [each["sent_bytes_per_token"] for each in layouts["-tp 1 -pp 8"]["shards"]] == [
        2 * 8192 * 4
    ] * 7 + [0]
    assert not layouts["-tp 1 -dp 8"]["fits"]
    # No token can come sooner than a shard reads its weights.
    assert 1 < layouts["-tp 8"]["seconds_per_token"] / (shard["weight_bytes"] / 3350e9) < 3


def test_the_advice_follows_the_devices():
    def advice(model, *options):
        return plan(model, *options)["recommended"]

    assert advice(LLAMA_405B, "--devices", "16xh100") == "-tp 8 -pp 2"
    assert plan(LLAMA_70B, "--devices", "8xh100")["quickest"] == "-tp 8"
    assert plan(LLAMA_70B, "--devices", "8xh100", "--link-bandwidth", 0.01)["quickest"].startswith(
        "-tp 1 -pp"
    )

    unequal = plan(LLAMA_70B, "--devices", "3xh100", "--device-memory", "100G,50G,50G")
    assert unequal["recommended"].endswith("--tensor-split 2,1,1")
    assert all(layout["fits"] == ("split" in layout["flags"]) for layout in unequal["layouts"])


def test_the_exit_status_says_that_nothing_fits():
    table, data = (Command("plan", LLAMA_405B, "--devices", "8xh100", *form) for form in ([], ["--json"]))
    assert "no layout fits" in table.refusal() and "does not fit" in table.output
    assert "no layout fits" in data.refusal() and json.loads(data.output)["recommended"] is None


@pytest.fixture(scope="module")
def configs():
    if not os.environ.get("TRIREME_TEST_DATA"):
        reason = (
            "the published configs are NOT planned: set TRIREME_TEST_DATA to a folder with model-configs/"
        )
        warnings.warn(reason, stacklevel=1)
        pytest.skip(reason)
    return Path(os.environ["TRIREME_TEST_DATA"], "model-configs")


def test_32_h200s_hold_the_published_models_and_the_others_are_refused_by_name(configs):
    placed = 0
    for config in sorted(configs.glob("*/config.json")):
        # One layout is enough to show a place, and takes far less time than all.
        stages = 2 if "Kimi-K2-" in config.parent.name else 1
        run = Command("plan", config.parent, "--json", "--devices", "32xh200", "-tp", 8, "-pp", stages)
        if run.wait() == 0:
            assert [layout["dp"] for layout in json.loads(run.output)["layouts"]] == [4 // stages]
            placed += 1
        else:
            assert re.search("DeepSeek-V4.1|Kimi-K3|MiniMax-M3", config.parent.name), run.log
            (architecture,) = json.loads(config.read_text())["architectures"]
            assert re.search(f"architecture {architecture} .* is not supported", run.refusal())
    assert placed >= 42


def only_layout(configs, name, *options):
    (layout,) = plan(configs / name, *options)["layouts"]
    return layout


def test_a_latent_cache_is_small_and_divided_among_the_shards(configs):
    for devices, shards in (("8xb200", 8), ("4xb300", 4), ("8xgb200", 8), ("16xrtxpro6000", 16)):
        layout = only_layout(configs, "deepseek-ai--DeepSeek-R1", "--devices", devices, "-tp", shards)
        least = min(shard["kv_bytes"] for shard in layout["shards"])
        assert layout["fits"] and layout["flags"] == f"-tp {shards} -dcp {shards}"
        assert least * shards == pytest.approx(layout["kv_tokens"] * 61 * (512 + 64) * 2, rel=1e-4)


def test_dividing_by_position_multiplies_the_tokens_and_adds_traffic(configs):
    r1 = ("deepseek-ai--DeepSeek-R1", "--devices", "8xh200", "-tp", 8)
    divided, whole = only_layout(configs, *r1), only_layout(configs, *r1, "-dcp", 1)
    assert whole["flags"] == "-tp 8 -dcp 1" and divided["kv_tokens"] >= 7 * whole["kv_tokens"]
    # In each layer, seven eighths of the 128 heads' absorbed queries and of their results.
    added = divided["shards"][0]["sent_bytes_per_token"] - whole["shards"][0]["sent_bytes_per_token"]
    assert added == 61 * 112 * (576 + 512) * 4

    qwen = ("Qwen--Qwen3-235B-A22B-FP8", "--devices", "8xh100", "-tp", 8)
    assert only_layout(configs, *qwen)["dcp"] == 1
    assert only_layout(configs, *qwen, "-dcp", 2)["kv_tokens"] >= 1_500_000
    longer = ("--hf-overrides", '{"max_position_embeddings": 1200000}')
    assert only_layout(configs, *qwen, *longer)["flags"] == "-tp 8 -dcp 2"


def test_sparse_attention_costs_little_more_in_a_long_context(configs):
    def slowdown(name):
        options = ("--devices", "8xh200", "-tp", 8, "-dcp", 1, "--sequence-length")
        short, long = (only_layout(configs, name, *options, length) for length in (4096, 131072))
        return long["seconds_per_token"] - short["seconds_per_token"]

    # Only the indexer's keys are all read: 128 elements of each token, in place of 576.
    ratio = slowdown("deepseek-ai--DeepSeek-V3.2") / slowdown("deepseek-ai--DeepSeek-R1")
    assert ratio == pytest.approx(128 / 576, rel=0.02)


def test_recurrent_states_count_in_memory_sequences_and_speed(configs):
    def layout(*options):
        (only,) = plan(configs / "Qwen--Qwen3.5-27B", "--devices", "h100", *options)["layouts"]
        return only, only["shards"][0]

    # 48 layers of 48 heads of 128 x 128, and three inputs of a convolution over 10,240 channels.
    state = 48 * (48 * 128 * 128 + 3 * 10240) * 4
    short, shard = layout("--sequence-length", 16)
    assert shard["state_bytes"] == short["state_slots"] * state
    assert shard["state_bytes"] == pytest.approx(shard["kv_bytes"], abs=2 * state)
    assert shard["memory_bytes"] == pytest.approx(0.9 * 79 * GIB, rel=1e-3)
    assert short["sequences"] == short["state_slots"] * 3 // 4 < 256
    # Each sequence after the first adds to a step the time to read and write its state.
    step = short["sequences"] / short["decode_tokens_per_second"]
    added = (step - short["seconds_per_token"]) / (short["sequences"] - 1)
    assert added == pytest.approx(2 * state / (0.85 * 3350e9), rel=0.02)

    long, _ = layout("--max-model-len", 200_000)
    assert long["fits"] and long["kv_tokens"] >= 200_000 and 0 < long["state_slots"] < short["state_slots"]
    assert layout("--max-num-seqs", 1, "--device-memory", "200G")[0]["state_slots"] == 3 + 64


NUMBER = re.compile(r"\d+(?:\.\d+)?")


def numbers(text):
    return [float(number) for number in NUMBER.findall(text)]


def test_the_manual_shows_what_the_command_prints():
    examples = re.findall(
        r"^    \$ trireme (plan .*)\n((?:    .*\n|\n)+)", (ROOT / "docs/planning.md").read_text(), re.M
    )
    assert len(examples) >= 2
    for command, shown in examples:
        printed = Command(*command.split(), cwd=ROOT).result()
        assert NUMBER.sub("#", printed).split() == NUMBER.sub("#", shown).split()
        assert numbers(printed) == pytest.approx(numbers(shown), rel=0.05, abs=0.11)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--devices", "8xh101"), '--devices names "h101"; the kinds are h100'),
        (("--devices", "0xh100"), "each count must be 1 or more"),
        (("--devices", "h100,"), '--devices names ""'),
        (("--devices", "h100,cpu"), "all GPUs or all CPUs"),
        (("--devices", "2xh100", "--device-memory", "1G,2G,3G"), "3 sizes, and there are 2 devices"),
        (("--devices", "2xh100", "--device-memory", "1G,much"), '--device-memory is "much"'),
        (("--devices", "2xh100", "-tp", 4), "more than the 2 devices"),
        (("--devices", "128xh100", "-tp", 128), "each needs a query head"),
        (("--sequence-length", 200_000), "the context is 131072"),
        (("-tp", 512, "-pp", 512, "-dp", 512, "--device", "cpu"), "more than 512 shards"),
    ],
)
def test_what_cannot_be_planned_is_refused(options, message):
    assert message in Command("plan", LLAMA_70B, *options).refusal()
