"""LoRA adapters on the shards: against PEFT, in mixed batches, and when their files are wrong."""

import functools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cuda_harness
import golden
import lora_models
from lora_models import (
    ADAPTERS,
    NEW_TOKENS,
    PREFIX,
    PROMPTS,
    TEXTS,
    adapters_of,
    random_tensors,
    write_adapter,
)
from serving import Command, Server
from test_quantization import assert_has_the_error_of

FLOAT32 = ("--dtype", "float32")
SMALL = ("--max-num-seqs", 24, "--kv-cache-memory-bytes", "32M", "--threads", 1)
DOWN = f"{PREFIX}model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def base_folder(tmp_path_factory):
    return functools.cache(lambda base: lora_models.write_base(tmp_path_factory.mktemp(base), base))


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """The folder that holds every adapter."""
    folder = tmp_path_factory.mktemp("adapters")
    for name in ADAPTERS:
        write_adapter(folder / name, name)
    return folder


@pytest.fixture(scope="module")
def start(base_folder, adapters):
    def server(base, options, serve=Server, sizes=SMALL):
        return serve(
            base_folder(base), "--lora-dir", adapters, "--max-lora-rank", 16, *sizes, *options.split()
        )

    return server


@pytest.fixture(scope="module")
def grouped(start):
    """Three shards, and fewer slots than adapters."""
    with start("grouped", "--dtype float32 -tp 3 --max-loras 4") as server:
        yield server


class Adapted:
    """A server whose completions go to one adapter."""

    def __init__(self, server, name):
        self.complete = functools.partial(server.complete, model=name)


def assert_match_peft(server, names, check=golden.assert_matches_in_float32):
    """All at once, so that they share steps."""
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(lambda name: check(Adapted(server, name), f"lora-{name}"), names))


def complete_together(server, names, tokens=NEW_TOKENS):
    with ThreadPoolExecutor(len(names)) as pool:
        return list(pool.map(lambda name: server.complete(PROMPTS, model=name, max_tokens=tokens), names))


def test_three_shards_match_peft(grouped):
    assert_match_peft(grouped, adapters_of("grouped"))


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("grouped", "-tp 2"),
        ("newer", "-tp 3 --cpu-kernels scalar"),
        ("phi3-short", "-tp 3"),
        ("gpt2", "-tp 2 --tensor-split 1,3"),
        ("gemma3-vision", "-tp 2 -pp 2"),
        ("mixtral", "-tp 2"),
        ("qwen3-next", "-tp 2"),
        ("gemma4", "-tp 2"),
        ("deepseek-v3", "-tp 2"),
        ("glm-5", "-tp 2"),
        ("fp8-channel", "-tp 3"),
    ],
)
def test_families_and_layouts_match_peft(start, adapters, base, options):
    with start(base, f"--dtype float32 {options}") as server:
        assert_match_peft(server, adapters_of(base))
        if base == "mixtral":
            expert = with_tensor(f"{PREFIX}model.layers.0.mlp.gate.lora_A.weight", np.ones((5, 72)))
            write_adapter(adapters / "router", "mixtral", tensors=expert(random_tensors("mixtral")))
            assert "adapts experts or their router" in refusal(server, "router")
        if base == "deepseek-v3":
            expansion = with_tensor(
                f"{PREFIX}model.layers.0.self_attn.kv_b_proj.lora_A.weight", np.ones((5, 512))
            )
            write_adapter(adapters / "expansion", base, tensors=expansion(random_tensors(base)))
            assert "kv_b_proj" in refusal(server, "expansion")


def test_deterministic_adapters_have_the_same_bits_on_any_layout(start):
    names = adapters_of("grouped")
    with start("grouped", "--dtype float32 --deterministic") as alone:
        assert_match_peft(alone, names)
        expected = complete_together(alone, names)
    with start("grouped", "--dtype float32 --deterministic -tp 2 -pp 2 --tensor-split 3,1") as split:
        assert complete_together(split, names) == expected


def test_adapters_go_over_weights_that_are_quantized_at_load(start):
    """This base's heads are padded to whole groups, and the adapters' columns are not."""
    names = adapters_of("newer")
    options = "--quantization int8 --deterministic"
    with start("newer", options) as alone, start("newer", f"{options} -tp 3") as split:
        for name in names:
            assert_has_the_error_of("int8", Adapted(split, name), f"lora-{name}")
        assert complete_together(split, names) == complete_together(alone, names)


def test_in_a_mixed_batch_each_has_the_bits_that_it_has_alone(start, base_folder):
    options = "--no-enable-prefix-caching --max-loras 6 --served-model-name base"
    names = ["base", *adapters_of("grouped")]
    with start("grouped", f"{options} --max-num-batched-tokens 41 --threads 3") as server:
        assert_match_peft(server, names[1:], golden.assert_close_in_default_dtype)
        together = complete_together(server, names, 24)
        for name, choices in zip(names, together, strict=True):
            alone = [server.complete(prompt, model=name, max_tokens=24)[0]["logprobs"] for prompt in PROMPTS]
            assert alone == [choice["logprobs"] for choice in choices], name
    with Server(base_folder("grouped"), *SMALL) as plain:
        assert plain.complete(PROMPTS, max_tokens=24) == together[0]


@cuda_harness.needs_harness
@pytest.mark.parametrize(("base", "options"), [("grouped", "-tp 2"), ("gpt2", "-tp 1 -pp 2")])
def test_in_the_cuda_harness(start, base, options):
    """Two slots, so that recorded graphs meet new adapters."""
    names = [name for name in adapters_of(base) if name not in ("plain", "vocabulary", "trained-tie")]
    with start(base, f"--dtype float32 --max-loras 2 {options}", cuda_harness.serve, ()) as server:
        assert_match_peft(server, names)
        assert len(server.get("/cluster")["replicas"][0]["adapters"]["resident"]) == min(2, len(names))
        assert "a graph launch" in cuda_harness.events(server.log)


@cuda_harness.needs_harness
def test_in_the_cuda_harness_over_quantized_weights_in_16_bits(start):
    names = adapters_of("fp8-channel")
    with start("fp8-channel", "--dtype float16", cuda_harness.serve, ()) as server:
        assert_match_peft(server, names, golden.assert_close_in_default_dtype)


def raw_outputs(server, name):
    """The prompt for documents is empty, and takes the place of an embedding model's default."""
    body = {"model": name, "input": TEXTS, "use_activation": False, "prompt_name": "document"}
    reply = server.post("/pooling", body)
    return [np.ravel(item["data"]).tolist() for item in reply["data"]]


def assert_outputs_match_peft(outputs, name):
    lines = lora_models.SAVED.with_name(f"lora-{name}.jsonl").read_text().splitlines()
    for output, line in zip(outputs, lines, strict=True):
        np.testing.assert_allclose(output, json.loads(line), rtol=0, atol=golden.FLOAT32_TOLERANCE)


@pytest.mark.parametrize(
    ("name", "options", "serve"),
    [
        ("score", "-tp 2", Server),
        ("bert", "-tp 3", Server),
        ("embedding", "-pp 2", Server),
        pytest.param("tags", "-tp 2", cuda_harness.serve, marks=cuda_harness.needs_harness),
    ],
)
def test_forward_only_tasks_match_peft_beside_their_base(start, name, options, serve):
    with start(ADAPTERS[name].base, f"--dtype float32 {options}", serve, ()) as server:
        base = raw_outputs(server, server.name)
        with ThreadPoolExecutor(4) as pool:
            outputs = list(pool.map(functools.partial(raw_outputs, server), [name, server.name] * 2))
    assert_outputs_match_peft(outputs[0], name)
    assert outputs == [outputs[0], base] * 2


@pytest.mark.parametrize("name", ["reward", "roberta"])
def test_an_adapter_brings_a_classifier_that_its_base_lacks(base_folder, tmp_path, name):
    base = str(base_folder(ADAPTERS[name].base))
    write_adapter(tmp_path, name, base_model_name_or_path=base)
    with Server(tmp_path, *FLOAT32, *SMALL, "-tp", 2) as server:
        assert_outputs_match_peft(raw_outputs(server, server.name), name)
        assert "no classifier" in refusal(server, base, "/pooling", input="x")


def refusal(server, name, route="/v1/completions", **fields):
    status, text = server.request(
        "POST", route, {"model": name} | (fields or {"prompt": [1], "max_tokens": 1})
    )
    assert 400 <= status < 500, text
    return json.loads(text)["error"]["message"]


def without(suffixes):
    return lambda tensors: {key: value for key, value in tensors.items() if not key.endswith(suffixes)}


def with_tensor(name, values):
    return lambda tensors: tensors | {name: np.asarray(values, np.float32)}


def with_last_value(name, value):
    def change(tensors):
        tensors[name][-1, -1] = value
        return tensors

    return change


BROKEN = {
    "no-b": ("patterns", without(f"{DOWN}.lora_B.weight"), {}, "lora_B of .*1.mlp.down_proj is miss"),
    "no-module": (
        "patterns", without((f"{DOWN}.lora_A.weight", f"{DOWN}.lora_B.weight")), {},
        "lora_A of .* is missing",
    ),
    "no-magnitude": ("patterns", dict, {"use_dora": True}, "lora_magnitude_vector of .* is missing"),
    "stray-magnitude": ("dora", dict, {"use_dora": False}, "lora_magnitude_vector is unexpected"),
    "empty": ("patterns", lambda _: {}, {}, "has no tensors"),
    "other-base": ("saved-both", dict, {}, "is for 269 tokens and the base model has 267"),
    "classifier": ("reward", dict, {}, "score.weight is of a classifier that this server does not run"),
    "other-rank": ("patterns", dict, {"r": 6}, r"has shape \[5, 144\], but .* imply \[6, 144\]"),
    "other-width": ("plain", with_tensor(f"{DOWN}.lora_A.weight", np.ones((16, 199))), {}, r"\[16, 199\]"),
    "norm": ("plain", with_tensor(f"{PREFIX}model.norm.weight", np.ones(144)), {}, "norm.weight is unexp"),
    "nan": ("plain", with_last_value(f"{DOWN}.lora_A.weight", np.nan), {}, "shard 2 .* nan, which is"),
    "inf": ("plain", with_last_value(f"{DOWN}.lora_B.weight", np.inf), {}, "B.weight .* inf, which is"),
    "large-rank": ("plain", with_tensor(f"{DOWN}.lora_A.weight", np.ones((17, 200))), {}, "--max-lora-rank"),
    "bad-pattern": ("plain", dict, {"rank_pattern": {"(": 4}}, "not a regular expression"),
    "bias": ("plain", dict, {"bias": "all"}, 'bias "all" is not supported'),
    "lora-bias": ("plain", dict, {"lora_bias": True}, "lora_bias is not supported"),
    "pissa": ("plain", dict, {"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.* alters the base"),
    "tokens": ("plain", dict, {"trainable_token_indices": [3]}, "trainable_token_indices is not supported"),
    "future": ("plain", dict, {"use_tomorrow": {"on": 1}}, "use_tomorrow is not supported"),
    "ia3": ("plain", dict, {"peft_type": "IA3"}, "peft_type IA3 is not supported"),
}  # fmt: skip


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_adapter_fails_only_its_own_requests(grouped, adapters, name):
    source, change, options, reason = BROKEN[name]
    write_adapter(adapters / name, source, tensors=change(random_tensors(source)), **options)
    assert re.search(reason, message := refusal(grouped, name)), message
    assert_match_peft(grouped, ["patterns"])


def test_options_that_are_off_may_be_unknown(grouped, adapters):
    write_adapter(adapters / "newer-peft", "patterns", use_tomorrow=False, tomorrow_config={}, later=None)
    golden.assert_matches_in_float32(Adapted(grouped, "newer-peft"), "lora-patterns")


def test_a_saved_head_needs_room_but_the_copy_of_the_bases_does_not(start):
    """So many slots are too many to be given it unasked."""
    with start("grouped", "--dtype float32 --max-loras 900 --max-lora-rank 5") as server:
        assert "--lora-saved-modules" in refusal(server, "saved-head")
        assert_match_peft(server, ["vocabulary"])


def test_plan_counts_the_slots(grouped, base_folder):
    def weight_bytes(*options):
        command = Command(
            "plan", base_folder("grouped"), "--device", "cpu", "--json", "-tp", 3, *FLOAT32, *options
        )
        (layout,) = [each for each in json.loads(command.result())["layouts"] if each["tp"] == 3]
        return [shard["weight_bytes"] for shard in layout["shards"]]

    planned = weight_bytes("--max-loras", 4, "--max-lora-rank", 16)
    assert [shard["weight_bytes"] for shard in grouped.shards()] == planned > weight_bytes()
