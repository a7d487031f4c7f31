"""The small Qwen3-VL and Qwen3.5 of large_families.py with a processor, and their conversations."""

import json

import large_families
import quantized_families
import quantized_models
from image_models import noise
from tiny_tokenizer import END_OF_TURN

NAMES = ("qwen3-vl", "qwen3-vl-moe", "qwen3.5", "qwen3.5-moe")
SPECIALS = {
    "<|image_pad|>": "image_token_id",
    "<|video_pad|>": "video_token_id",
    "<|vision_start|>": "vision_start_token_id",
    "<|vision_end|>": "vision_end_token_id",
}
TOKENS = {name: END_OF_TURN + 1 + index for index, name in enumerate(SPECIALS)}
IMAGE_TOKEN = TOKENS["<|image_pad|>"]
TAG = "<|vision_start|><|image_pad|><|vision_end|>"
# A token stands for 8 x 8 pixels.
PROCESSOR = {
    "size": {"longest_edge": 64 * 60, "shortest_edge": 64 * 4},
    "patch_size": 4,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.4, 0.6],
    "image_std": [0.5, 0.3, 0.4],
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
}
SAVED_PROCESSOR = PROCESSOR | {"do_convert_rgb": True, "do_resize": True, "resample": 3, "min_pixels": None}
CHAT_TEMPLATE = """\
{%- for message in messages %}
    {{- '<|turn|>' + message.role + ': ' }}
    {%- for part in message.content %}
        {{- 'TAG' if part.type == 'image' else part.text }}
    {%- endfor %}
    {{- '<|end|>' }}
{%- endfor %}
{{- '<|turn|>assistant:' if add_generation_prompt }}""".replace("TAG", TAG)


def tensors_of(name, layout="published"):
    """With rows for the further tokens."""
    tensors = (large_families.saved_tensors if layout == "saved" else large_families.published_tensors)(name)
    for tensor, values in tensors.items():
        if tensor.endswith(("embed_tokens.weight", "lm_head.weight")):
            sizes = (len(values) + len(TOKENS), values.shape[1])
            tensors[tensor] = large_families.random_tensor(name, tensor, sizes)
    return tensors


def write_model(folder, name, layout="published", tensors=None):
    large_families.write_model(folder, name, layout, tensors or tensors_of(name, layout))
    return add_processor(folder, layout)


def write_quantized(folder, like):
    """Qwen3-VL, with its attention in the format of a model of quantized_families.py."""
    tensors = {}
    for tensor, values in tensors_of("qwen3-vl").items():
        if "self_attn" in tensor and "_proj" in tensor:
            tensors |= quantized_families.quantized_tensors(like, tensor, values.shape)
        else:
            tensors[tensor] = ("BF16", values)
    model = quantized_models.Model(large_families.CONFIGS["qwen3-vl"], quantized_families.FAMILIES[like][1])
    return add_processor(quantized_models.write_model(folder, model, tensors), "published")


def add_processor(folder, layout):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["vocab_size"] += len(TOKENS)
    config |= {key: TOKENS[token] for token, key in SPECIALS.items()}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    added += [added[0] | {"id": token, "content": text} for text, token in TOKENS.items()]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    if layout == "saved":
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": SAVED_PROCESSOR}))
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def area(least, most):
    return {"size": {"shortest_edge": least, "longest_edge": most}}


def cases():
    """Pairs of turns and processor settings."""
    return [
        ([[noise(200, 150), "What is this?"]], {}),
        ([["Look: ", noise(20, 61), " and say."]], {}),
        ([[noise(40, 24), noise(300, 7, "strip")], ["Two."], ["And ", noise(3, 5), "?"]], {}),
        ([[noise(6, 6), "One token."]], area(1, 64)),
        # 560 patches: several bands, and two spans of attention.
        ([[noise(83, 110), "Large."]], area(64, 64 * 200) | {"image_mean": 0.1}),
        ([["No picture."]], {}),
    ]


# For the processor alone. Some sides lie halfway between two sizes.
SIZES = [(1, 1), (2, 400), (900, 5), (12, 20), (28, 36), (44, 52), (64, 56), (61, 67), (396, 133), (640, 480)]
SETTINGS = [{}, area(1, 64), area(5000, 9000), {"min_pixels": 640, "max_pixels": 200000}]
