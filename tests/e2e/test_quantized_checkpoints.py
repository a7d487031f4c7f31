"""Checkpoints that come quantized: the answer of each format's own library, and what is refused."""

import functools
import json

import numpy as np
import pytest

import cuda_harness
import golden
import quantized_models
from quantized_models import MODELS, compressed, gptq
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
    ],
)
def test_it_matches_its_library(checkpoint, name, options):
    with Server(checkpoint(name), *FLOAT32, *options.split()) as server:
        golden.assert_matches_in_float32(server, f"quantized-{name}")
        # That checkpoint leaves one of three fused projections unquantized.
        assert ("takes more memory" in server.log) == (name == "fp8-tensor")


@cuda_harness.needs_harness
@pytest.mark.parametrize(("name", "shards"), [("w4a16-act-order", 1), ("gptq-experts", 2)])
def test_it_matches_its_library_on_cuda(checkpoint, name, shards):
    with cuda_harness.serve(checkpoint(name), "-tp", shards, "--dtype", "float16") as server:
        assert server.shards()[0]["device"] == "cuda:0"
        golden.assert_close_in_default_dtype(server, f"quantized-{name}")


def test_its_own_dtype_loses_nothing_more_and_it_stays_small(checkpoint):
    floats = (2 * 269 * 128) * 2 + 5 * 128 * 4
    quantized = 2 * 128 * (512 + 256 + 3 * 384)
    with Server(checkpoint("gptq")) as server:
        golden.assert_close_in_default_dtype(server, "quantized-gptq")
        assert server.shards()[0]["weight_bytes"] == floats + quantized * (1 / 2 + 5 / 128)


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
W8 = compressed("int-quantized", type="int", num_bits=8, strategy="channel")["config_groups"]["group_0"]


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method bitsandbytes is not supported"),
        (gptq(128, bits=3), "bits 3"),
        (gptq(128, checkpoint_format="marlin"), "checkpoint_format marlin"),
        (gptq(128, dynamic={"-:.*head": {}, "+:.*mlp.*": {"bits": 8}}), "+:.*mlp.*"),
        ({"quant_method": "awq", "version": "gemv"}, "version gemv"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        (compressed("nvfp4-pack-quantized", type="float", num_bits=4), "float weights with num_bits 4"),
        (W4 | {"format": "marlin-24"}, "format marlin-24"),
        (W4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (W4 | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (
            W4 | {"config_groups": W4["config_groups"] | {"b": W8 | {"format": "int-quantized"}}},
            "mixed precision",
        ),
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
