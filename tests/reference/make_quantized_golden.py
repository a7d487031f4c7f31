r"""Writes golden/quantized-NAME.jsonl: each checkpoint of quantized_models.py is dequantized by its format's
own library, and transformers generates from the result in float32.

    pip install --no-deps auto-gptq==0.7.1 autoawq==0.2.9 compressed-tensors==0.14.0.1 \
        loguru psutil accelerate
    python tests/reference/make_quantized_golden.py [NAME...]

Needs torch and transformers too. Later versions of compressed-tensors no longer read act-order.
"""

import importlib.util
import sys
import tempfile
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import family_models
import make_golden
import quantized_models


def import_file(package, path):
    """One file of a package whose own imports need an older transformers."""
    folder = Path(importlib.util.find_spec(package).origin).parent
    spec = importlib.util.spec_from_file_location(Path(path).stem, folder / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def by_auto_gptq(method, parts, outputs, inputs):
    """The layer that AutoGPTQ chooses, applied to the identity."""
    name = "qlinear_cuda" if method["desc_act"] else "qlinear_cuda_old"
    layer = import_file("auto_gptq", f"nn_modules/qlinear/{name}.py").QuantLinear(
        4, method["group_size"], inputs, outputs, bias=False, weight_dtype=torch.float32
    )
    layer.load_state_dict({key: value for key, value in parts.items() if key != "bias"})
    return layer(torch.eye(inputs)).T


def dequantize(method, parts, outputs, inputs):
    if method["quant_method"] == "gptq":
        return by_auto_gptq(method, parts, outputs, inputs)
    if method["quant_method"] == "awq":
        packing = import_file("awq", "utils/packing_utils.py")
        return packing.dequantize_gemm(
            parts["qweight"], parts["qzeros"], parts["scales"], 4, method["group_size"]
        ).T
    if method["quant_method"] == "fp8":
        scales = parts.get("weight_scale_inv", parts.get("weight_scale"))
        return Fp8Dequantize(None).convert({"weight": parts["weight"], "weight_scale_inv": scales})["weight"]
    config = QuantizationConfig.model_validate({k: v for k, v in method.items() if k != "sparsity_config"})
    compressor = BaseCompressor.load_from_registry(config.format, config=config)
    return compressor.decompress_weight(parts, config.config_groups["group_0"].weights)


def plain_tensors(model, folder):
    """Scales are widened first, so that no library rounds its result to 16 bits."""
    stored = {
        name: tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    tensors = {}
    for name, sizes in family_models.tensor_shapes(model.config).items():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight" and model.quantizes(module):
            parts = {
                key.rpartition(".")[2]: stored[key] for key in stored if key.rpartition(".")[0] == module
            }
            stored[name] = dequantize(model.quantization, parts, *sizes)
        assert stored[name].shape == sizes and stored[name].dtype == torch.float32
        tensors[name] = stored[name].contiguous().numpy()
    return tensors


@torch.no_grad()
def main():
    torch.set_num_threads(1)
    for name in sys.argv[1:] or quantized_models.MODELS:
        model = quantized_models.MODELS[name]
        plain = family_models.Model(model.config, "F32")
        with tempfile.TemporaryDirectory() as scratch:
            tensors = plain_tensors(model, quantized_models.write_model(Path(scratch, "quantized"), model))
            folder = family_models.write_model(Path(scratch, "plain"), plain, tensors)
            make_golden.write_golden(
                f"quantized-{name}", folder, plain.prompts()[:3], family_models.NEW_TOKENS
            )


if __name__ == "__main__":
    main()
