"""Checkpoints that come quantized: the answer of each format's own library, and what is refused."""

import functools
import json

import numpy as np
import pytest

import cuda_harness
import golden
import quantized_models
from quantized_models import MODELS, NVFP4, bitsandbytes, compressed, compressed_mix, gptq, modelopt
from serving import Command, Server

FLOAT32 = ("--dtype", "float32")
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def folder(name):
        return quantized_models.write_model(tmp_path_factory.mktemp(name), MODELS[name])

    return folder


def refusal(folder, *options):
    return Command("serve", folder, "--port", 0, "--device", "cpu", *options).refusal()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gptq", "-tp 3 -q gptq_marlin"),
        ("gptq-act-order", "-tp 3"),
        ("gptq-act-order", "-tp 2 --tensor-split 1,3 --cpu-kernels scalar"),
        ("gptq-experts", "-tp 2"),
        ("awq", "-tp 3 -q awq"),
        ("fp8-tensor", "-tp 2"),
        ("fp8-block", "-tp 3"),
        ("fp8-channel", "-tp 2 --deterministic"),
        ("w8a8", "-tp 3"),
        ("w4a16", "-tp 1 -pp 2"),
        ("w4a16-act-order", "-tp 3"),
        ("gptq-8-bits", "-tp 3"),
        ("fp8-static", "-tp 1"),
        ("fp8-e8m0", "-tp 2"),
        ("modelopt-nvfp4", "-tp 3 --tensor-split 1,2,3"),
        ("modelopt-mixed", "-tp 2 --deterministic"),
        ("compressed-fp4", "-tp 2 --cpu-kernels scalar"),
        ("nf4", "-tp 2"),
        ("nf4-nested", "-tp 3"),
    ],
)
def test_it_matches_its_library(checkpoint, name, options):
    with Server(checkpoint(name), *FLOAT32, *options.split()) as server:
        golden.assert_matches_in_float32(server, f"quantized-{name}")
        # That checkpoint leaves one of three fused projections unquantized.
        assert ("takes more memory" in server.log) == (name == "fp8-tensor")


@cuda_harness.needs_harness
@pytest.mark.parametrize(
    ("name", "shards"), [("w4a16-act-order", 1), ("gptq-experts", 2), ("modelopt-mixed", 1)]
)
def test_it_matches_its_library_on_cuda(checkpoint, name, shards):
    with cuda_harness.serve(checkpoint(name), "-tp", shards, "--dtype", "float16") as server:
        assert server.shards()[0]["device"] == "cuda:0"
        golden.assert_close_in_default_dtype(server, f"quantized-{name}")


@cuda_harness.needs_harness
@pytest.mark.parametrize("name", ["compressed-fp4", "nf4"])
def test_the_start_up_check_finds_no_fault_in_the_fp4_and_mx_kernels(checkpoint, name):
    with cuda_harness.serve(checkpoint(name), "--enforce-eager", start_check=1) as server:
        assert server.get("/cluster")["replicas"][0]["replaced_variants"] == []


def test_its_own_dtype_loses_nothing_more_and_it_stays_small(checkpoint):
    floats = (2 * 269 * 128) * 2 + 5 * 128 * 4
    quantized = 2 * 128 * (512 + 256 + 3 * 384)
    with Server(checkpoint("gptq")) as server:
        golden.assert_close_in_default_dtype(server, "quantized-gptq")
        assert server.shards()[0]["weight_bytes"] == floats + quantized * (1 / 2 + 5 / 128)


# MIXTURE's weights: those of Q, K and V, of the attention output, and of all experts.
QKV, OUTPUT, EXPERTS = 256 * 128, 128 * 128, 3 * 3 * 192 * 128
TABLE = 269 * 128


@pytest.mark.parametrize(
    ("name", "matrix_bytes"),
    [
        # FP8 has five bytes for each row's scale, and NVFP4 four for its factor.
        (
            "modelopt-mixed",
            QKV + 5 * 256 + OUTPUT * 33 / 32 + (EXPERTS + TABLE) * 9 / 16 + 4 * (3 * (384 + 128) + 269),
        ),
        ("compressed-fp4", QKV * 9 / 16 + 4 * 256 + OUTPUT * 33 / 32 + EXPERTS * 17 / 32 + 2 * TABLE),
        ("fp8-e8m0", (QKV + OUTPUT) * 69 / 64 + EXPERTS * 17 / 32 + 2 * TABLE),
        ("modelopt-nvfp4", None),
    ],
)
def test_it_stays_packed_on_the_fast_kernels_and_the_plan_knows_its_size(checkpoint, name, matrix_bytes):
    with Server(checkpoint(name), "--dtype", "bfloat16") as server:
        golden.assert_close_in_default_dtype(server, f"quantized-{name}")
        loaded = server.shards()[0]["weight_bytes"]
    embedding_router_and_norms = 2 * TABLE + 2 * 3 * 128 + 4 * (3 * 128 + 2 * 32)
    assert matrix_bytes is None or loaded == matrix_bytes + embedding_router_and_norms
    plan = json.loads(
        Command("plan", checkpoint(name), "--json", "--devices", "1xh100", "--dtype", "bfloat16").result()
    )
    # The plan also counts two scales for each layer's KV cache, which these checkpoints lack.
    kv_scales = 8 * MODELS[name].config["num_hidden_layers"]
    assert plan["layouts"][0]["shards"][0]["weight_bytes"] == loaded + kv_scales


def test_nf4_keeps_a_float_for_each_block(checkpoint):
    floats = (2 * 269 * 128) * 2 + 5 * 128 * 4
    with Server(checkpoint("nf4")) as server:
        assert server.shards()[0]["weight_bytes"] == floats + 2 * 128 * (512 + 256 + 3 * 384) * (
            1 / 2 + 4 / 64
        )


def test_fp4_gives_the_same_bits_on_any_shard_count(checkpoint):
    prompts = [case["prompt_ids"] for case in golden.load("quantized-compressed-fp4")]
    answers = []
    for shards in (1, 2):
        with Server(checkpoint("compressed-fp4"), "--deterministic", "-tp", shards) as server:
            answers.append(server.complete(prompts))
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    ("name", "leaves"),
    [
        ("fp8-block", {"weight": "", "weight_scale_inv": "_scale_inv"}),
        ("fp8-e8m0", {"weight": "_blocks", "scale": "_scales"}),
    ],
)
def test_stacked_experts_give_the_same_answers(tmp_path, name, leaves):
    tensors = quantized_models.random_tensors(MODELS[name])
    experts = "model.layers.0.mlp.experts"
    for stack, parts in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
        for leaf, suffix in leaves.items():
            each = [[tensors.pop(f"{experts}.{i}.{part}_proj.{leaf}") for part in parts] for i in range(3)]
            dtype = each[0][0][0]
            values = np.stack([np.concatenate([values for _, values in expert]) for expert in each])
            if suffix == "_blocks":
                dtype, values = "U8", values.view(np.uint8).reshape(*values.shape[:2], -1, 16)
            tensors[f"{experts}.{stack}_proj{suffix}"] = (dtype, values)
    with Server(quantized_models.write_model(tmp_path, MODELS[name], tensors), *FLOAT32, "-tp", 2) as server:
        golden.assert_matches_in_float32(server, f"quantized-{name}")


def test_the_second_gptq_format_in_the_older_file(tmp_path):
    """It differs only in storing each zero as it is."""
    model = MODELS["gptq-act-order"]
    tensors = {
        name: (dtype, values + np.uint32(0x11111111) if name.endswith("qzeros") else values)
        for name, (dtype, values) in quantized_models.random_tensors(model).items()
    }
    quantized_models.write_model(tmp_path, model, tensors)
    (tmp_path / "config.json").write_text(json.dumps(model.config))
    settings = {"bits": 4, "group_size": 64, "desc_act": True, "checkpoint_format": "gptq_v2"}
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    with Server(tmp_path, *FLOAT32) as server:
        golden.assert_matches_in_float32(server, "quantized-gptq-act-order")


W4 = compressed("pack-quantized", type="int", num_bits=4, strategy="group", group_size=128)
FINER_W4 = compressed("pack-quantized", type="int", num_bits=4, strategy="group", group_size=32)


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "quark"}, "quant_method quark is not supported"),
        (bitsandbytes(False) | {"bnb_4bit_quant_type": "fp4"}, "bnb_4bit_quant_type fp4"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit"),
        (modelopt("NVFP4_AWQ"), "quant_algo NVFP4_AWQ"),
        (modelopt("NVFP4", group_size=32), "group_size"),
        (
            modelopt("MIXED_PRECISION", quantized_layers={"a.b": {"quant_algo": "INT8"}}),
            "a.b: quant_algo INT8",
        ),
        (gptq(128, bits=3), "bits 3"),
        (gptq(128, checkpoint_format="marlin"), "checkpoint_format marlin"),
        (gptq(128, dynamic={"-:.*head": {}, "+:.*mlp.*": {"bits": 8}}), "+:.*mlp.*"),
        ({"quant_method": "awq", "version": "gemv"}, "version gemv"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        (compressed("nvfp4-pack-quantized", **NVFP4 | {"group_size": 8}), "NVFP4 weights with group_size 8"),
        (W4 | {"format": "marlin-24"}, "format marlin-24"),
        (W4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (W4 | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed_mix(W4, FINER_W4), "mixed precision"),
    ],
)
def test_other_methods_and_options_are_refused_by_name(tmp_path, quantization, named):
    config = quantized_models.LLAMA | {"quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert named in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "leaf", "change", "named"),
    [
        ("awq", "qzeros", None, "down_proj.qzeros is missing"),
        ("gptq", "scales", lambda values: values[1:], "down_proj.scales has the wrong shape"),
        ("gptq", "bias", lambda values: values + 1, "down_proj.bias is unexpected"),
        ("gptq-act-order", "g_idx", lambda values: values + 1, "down_proj.g_idx names group 5"),
        ("fp8-channel", "weight", lambda values: values | 0x7F, "down_proj.weight holds a NaN"),
        ("modelopt-nvfp4", "weight_scale", lambda values: values | 0x7F, "weight_scale holds a NaN"),
        ("modelopt-nvfp4", "weight_scale_2", None, "down_proj.weight_scale_2 is missing"),
        ("nf4", "weight.quant_map", lambda values: -values, "does not hold the values of NF4"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", lambda values: values[1:], "bitsandbytes__nf4"),
        ("nf4-nested", "weight", lambda values: values[1:], "down_proj.weight has the wrong size"),
    ],
)
def test_a_damaged_module_is_refused(tmp_path, name, leaf, change, named):
    tensors = quantized_models.random_tensors(MODELS[name])
    dtype, values = tensors.pop(f"{DOWN}.{leaf}")
    if change:
        tensors[f"{DOWN}.{leaf}"] = (dtype, change(values))
    assert named in refusal(quantized_models.write_model(tmp_path, MODELS[name], tensors))


def test_flags_that_do_not_fit_the_checkpoint_are_refused(checkpoint, tiny_model):
    assert "already quantized with awq" in refusal(checkpoint("awq"), "-q", "int8")
    assert "this one is not quantized" in refusal(tiny_model(), "-q", "gptq")
    assert "act-order" in refusal(checkpoint("gptq-act-order"), "--deterministic")
