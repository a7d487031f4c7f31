r"""Writes golden/quantized-NAME.jsonl: each checkpoint of quantized_models.py and quantized_families.py is
dequantized by its format's own library, and transformers generates from the result in float32.

    pip install --no-deps auto-gptq==0.7.1 autoawq==0.2.9 compressed-tensors==0.21.0 \
        bitsandbytes==0.51.0 nvidia-modelopt==0.49.0 loguru psutil accelerate omegaconf \
        antlr4-python3-runtime==4.9.3 pulp scipy nvidia-ml-py requests urllib3 certifi charset_normalizer
    python tests/reference/make_quantized_golden.py [NAME...]

Needs torch and transformers too. fp8-channel, w8a8, both w4a16 and kimi-k2.5-int4 need
compressed-tensors 0.14.0.1 instead, since later versions no longer read act-order.
"""

import importlib.util
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from bitsandbytes.functional import QuantState, dequantize_4bit
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import family_models
import make_golden
import quantized_families
import quantized_models
import tiny_models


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
        method["bits"], method["group_size"], inputs, outputs, bias=False, weight_dtype=torch.float32
    )
    layer.load_state_dict({key: value for key, value in parts.items() if key != "bias"})
    return layer(torch.eye(inputs)).T


def import_modelopt(module):
    """Its import needs torch.jit.script, which torch no longer has, for a function unused here."""
    vars(torch.jit).setdefault("script", lambda function: function)
    return importlib.import_module(f"modelopt.torch.{module}")


def by_modelopt(algorithm, parts, outputs, inputs):
    classes = import_modelopt("quantization.qtensor")
    kind = getattr(classes, f"{algorithm.removeprefix('W4A16_')}QTensor")
    tensor = kind(torch.Size((outputs, inputs)), torch.float32, parts["weight"])
    more = {"double_scale": parts["weight_scale_2"], "block_sizes": {-1: 16}} if "NVFP4" in algorithm else {}
    return tensor.dequantize(scale=parts["weight_scale"], **more)


def stack_by_modelopt(algorithm, name, stored, experts, inputs, outputs):
    parts = {key.removeprefix(f"{name}_"): stored[key] for key in stored if key.startswith(f"{name}_weight")}
    parts = {
        leaf: part.transpose(1, 2).reshape(experts * outputs, -1) if part.dim() == 3 else part
        for leaf, part in (parts | {"weight": stored[name]}).items()
    }
    matrix = by_modelopt(algorithm, parts, experts * outputs, inputs)
    return matrix.reshape(experts, outputs, inputs).transpose(1, 2)


def check_stacks_against_export(algorithm, loaded, stored, floats, folder):
    """Has ModelOpt quantize and export the model. Its stacks must have the names and shapes of ours, and
    `stack_by_modelopt` must read the model's own weights from them."""
    quantization = import_modelopt("quantization")
    recipe = getattr(quantization, f"{algorithm}_DEFAULT_CFG")
    quantization.quantize(loaded, recipe, lambda model: model(torch.arange(64)[None]))
    quantization.disable_quantizer(loaded, lambda name: ".experts." not in name)
    import_modelopt("export").export_hf_checkpoint(loaded, export_dir=folder)
    exported = load_widened(folder)
    for name, weights in floats.items():
        theirs, ours = (
            {key: (part.dtype, part.shape) for key, part in tensors.items() if key.startswith(name)}
            for tensors in (exported, stored)
        )
        assert theirs == ours, (theirs, ours)
        difference = stack_by_modelopt(algorithm, name, exported, *weights.shape) - weights
        assert difference.norm() < 0.1 * weights.norm()


def by_bitsandbytes(parts):
    state = {name.removeprefix("weight."): tensor for name, tensor in parts.items() if name != "weight"}
    return dequantize_4bit(parts["weight"], QuantState.from_dict(state, "cpu"))


def by_compressed_floats(group, parts):
    """The library rounds its result to bfloat16, which is exact only without NVFP4's global scale."""
    divisor = parts.get("weight_global_scale", 1)
    if "weight_global_scale" in parts:
        parts = parts | {"weight_global_scale": torch.ones(1)}
    compressor = BaseCompressor.get_value_from_registry(group["format"])
    scheme = QuantizationScheme(targets=group["targets"], weights=group["weights"])
    return compressor.decompress(parts, scheme)["weight"].float() / divisor


def dequantize(method, module, parts, outputs, inputs):
    if method["quant_method"] == "modelopt":
        return by_modelopt(quantized_models.modelopt_algorithm(method, module), parts, outputs, inputs)
    if method["quant_method"] == "bitsandbytes":
        return by_bitsandbytes(parts)
    if method.get("format") == "mixed-precision":
        return by_compressed_floats(quantized_models.compressed_group(method, module), parts)
    if method["quant_method"] == "gptq":
        return by_auto_gptq(method, parts, outputs, inputs)
    if method["quant_method"] == "awq":
        packing = import_file("awq", "utils/packing_utils.py")
        return packing.dequantize_gemm(
            parts["qweight"], parts["qzeros"], parts["scales"], 4, method["group_size"]
        ).T
    if method["quant_method"] == "fp8":
        scales = parts.get("weight_scale_inv", parts.get("weight_scale", parts.get("scale"))).float()
        return Fp8Dequantize(None).convert({"weight": parts["weight"], "weight_scale_inv": scales})["weight"]
    config = QuantizationConfig.model_validate({k: v for k, v in method.items() if k != "sparsity_config"})
    compressor = BaseCompressor.load_from_registry(config.format, config=config)
    return compressor.decompress_weight(parts, config.config_groups["group_0"].weights)


def load_widened(folder):
    """Scales are widened first, so that no library rounds its result to 16 bits."""
    return {
        name: tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }


def parts_of(module, stored):
    return {key[len(module) + 1 :]: stored[key] for key in stored if key.startswith(f"{module}.")}


def plain_tensors(model, folder):
    stored = load_widened(folder)
    tensors = {}
    for name, sizes in family_models.tensor_shapes(model.config).items():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight" and model.quantizes(module):
            stored[name] = dequantize(model.quantization, module, parts_of(module, stored), *sizes)
        assert stored[name].shape == sizes and stored[name].dtype == torch.float32
        tensors[name] = stored[name].contiguous().numpy()
    return tensors


def dequantize_in_family(method, name, stored, sizes):
    if method["quant_method"] == "mxfp4":
        return convert_moe_packed_tensors(
            stored[f"{name}_blocks"], stored[f"{name}_scales"], dtype=torch.float32
        )
    if len(sizes) == 3:
        return stack_by_modelopt(method["quant_algo"], name, stored, *sizes)
    module = name.removesuffix(".weight")
    parts = parts_of(module, stored)
    if "weight_block_size" in method and parts["weight"].dtype != torch.int8:
        padding = [
            -size % method["weight_block_size"][0] for size in sizes
        ]  # transformers takes whole blocks
        parts["weight"] = torch.nn.functional.pad(parts["weight"].float(), (0, padding[1], 0, padding[0]))
    return dequantize(method, module, parts, *sizes)[: sizes[0], : sizes[1]]


def write_family_golden(name, scratch):
    model = quantized_families.model_of(name)
    stored = load_widened(quantized_families.write_model(scratch / "quantized", name))
    tensors = {}
    for tensor, sizes in quantized_families.shapes(name).items():
        if quantized_families.is_quantized(name, tensor):
            values = dequantize_in_family(model.quantization, tensor, stored, sizes)
        else:
            values = stored[tensor]
        assert values.shape == sizes
        tensors[tensor] = values.contiguous().numpy()
    folder = tiny_models.write_model(scratch / "plain", tiny_models.Recipe(model.config, "F32"), tensors)
    loaded = getattr(
        transformers, model.config["architectures"][0].replace("KimiK25", "Kimi_K25")
    ).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    prompts = family_models.Model({}).prompts()[:3]
    make_golden.write_cases(f"quantized-{name}", loaded, prompts, family_models.NEW_TOKENS)
    stacks = {key: torch.from_numpy(values) for key, values in tensors.items() if key.endswith("_proj")}
    if stacks and model.quantization["quant_method"] == "modelopt":
        check_stacks_against_export(
            model.quantization["quant_algo"], loaded, stored, stacks, scratch / "exported"
        )


def write_model_golden(name, scratch):
    model = quantized_models.MODELS[name]
    plain = family_models.Model(model.config, "F32")
    tensors = plain_tensors(model, quantized_models.write_model(scratch / "quantized", model))
    folder = family_models.write_model(scratch / "plain", plain, tensors)
    make_golden.write_golden(f"quantized-{name}", folder, plain.prompts()[:3], family_models.NEW_TOKENS)


@torch.no_grad()
def main():
    torch.set_num_threads(1)
    for name in sys.argv[1:] or [*quantized_models.MODELS, *quantized_families.FAMILIES]:
        write = write_model_golden if name in quantized_models.MODELS else write_family_golden
        with tempfile.TemporaryDirectory() as scratch:
            write(name, Path(scratch))


if __name__ == "__main__":
    main()
