"""A small Idefics3 folder, the pictures that it and the real SmolVLM are shown, and their conversations."""

import base64
import io
import json
import math

import numpy as np
from PIL import Image, ImageDraw

import tiny_models
from checkpoints import uniform
from tiny_tokenizer import END_OF_TURN

REAL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

# Six patches and two pixels to spare, as the larger SmolVLM's tiles have; nine rows after the shuffle.
TILE, PATCH, ROWS_PER_TILE = 44, 7, 9
TOWER = {
    "hidden_size": 120,
    "num_attention_heads": 5,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "image_size": TILE,
    "patch_size": PATCH,
    "layer_norm_eps": 1e-3,
}
SPECIALS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"] + [
    f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)
]
IMAGE_TOKEN = END_OF_TURN + 1
TEXT = tiny_models.llama_config(
    96, 6, 200, IMAGE_TOKEN + len(SPECIALS), num_key_value_heads=2, pad_token_id=0
)
CONFIG = {
    "architectures": ["Idefics3ForConditionalGeneration"],
    "model_type": "idefics3",
    "image_token_id": IMAGE_TOKEN,
    "scale_factor": 2,
    "text_config": TEXT,
    "vision_config": TOWER,
    "dtype": "bfloat16",
}
PROCESSOR = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 3 * TILE},
    "max_image_size": {"longest_edge": TILE},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.2, 0.25],
}
# Like SmolVLM's first one, it takes only lists of parts, and looks at the first.
CHAT_TEMPLATE = """\
{{ bos_token }}
{%- for message in messages %}
    {{- '<|turn|>' + message.role + (':' if message.content[0].type == 'image' else ': ') }}
    {%- for part in message.content %}
        {{- '<image>' if part.type == 'image' else part.text }}
    {%- endfor %}
    {{- '<|end|>' }}
{%- endfor %}
{{- '<|turn|>assistant:' if add_generation_prompt }}"""


def _tower_shapes():
    hidden, mlp = TOWER["hidden_size"], TOWER["intermediate_size"]
    layer = {f"self_attn.{name}_proj": (hidden, hidden) for name in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (hidden,), "layer_norm2": (hidden,)}
    layer |= {"mlp.fc1": (mlp, hidden), "mlp.fc2": (hidden, mlp)}
    modules = {"embeddings.patch_embedding": (hidden, 3, PATCH, PATCH), "post_layernorm": (hidden,)}
    for index in range(TOWER["num_hidden_layers"]):
        modules |= {f"encoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes = {"model.connector.modality_projection.proj.weight": (TEXT["hidden_size"], 4 * hidden)}
    shapes["model.vision_model.embeddings.position_embedding.weight"] = ((TILE // PATCH) ** 2, hidden)
    for name, shape in modules.items():
        shapes |= {f"model.vision_model.{name}.weight": shape, f"model.vision_model.{name}.bias": shape[:1]}
    return shapes


def _tower_tensor(name, shape):
    if name.endswith("bias") or "position" in name:
        return uniform(name, shape, -0.5, 0.5)
    flat = shape if len(shape) == 1 else (shape[0], math.prod(shape[1:]))
    return tiny_models.random_tensor(name, flat).reshape(shape)


def write_model(folder, **changes):
    """`changes` are to config.json."""
    text = tiny_models.random_tensors(TEXT)
    tensors = {name.replace("model.", "model.text_model."): values for name, values in text.items()}
    tensors |= {name: _tower_tensor(name, shape) for name, shape in _tower_shapes().items()}
    tiny_models.write_model(folder, tiny_models.Recipe(CONFIG | changes, "BF16", newer_layout=True), tensors)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    added += [added[0] | {"id": IMAGE_TOKEN + index, "content": name} for index, name in enumerate(SPECIALS)]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def noise(width, height, name="noise", channels=3):
    """Blocks of colour under grain, so that a filter both rings and clips."""
    blocks = uniform(name, (height // 5 + 1, width // 5 + 1, channels), -60, 315).repeat(5, 0).repeat(5, 1)
    values = blocks[:height, :width] + uniform(f"{name} grain", (height, width, channels), -20, 20)
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def encode(picture, form="PNG", **options):
    file = io.BytesIO()
    picture.save(file, form, **options)
    return file.getvalue()


def image_part(picture):
    """Takes a picture, or the bytes of a file."""
    data = picture if isinstance(picture, bytes) else encode(picture)
    return {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(data).decode()},
    }


def chat(*turns):
    """Each turn is a list of strings and pictures."""

    def part(item):
        return {"type": "text", "text": item} if isinstance(item, str) else image_part(item)

    return [
        {"role": ("user", "assistant")[index % 2], "content": [part(item) for item in turn]}
        for index, turn in enumerate(turns)
    ]


def edge(pixels):
    return {"size": {"longest_edge": pixels}}


def tiny_cases():
    """Pairs of turns and processor settings."""
    return [
        ([[noise(200, 150), "What is this?"]], {}),
        ([["Look: ", noise(23, 61), " and say."]], {}),
        ([[noise(TILE, TILE), noise(300, 20, "strip")], ["Two."], ["And ", noise(9, 9), "?"]], {}),
        ([[noise(90, 91), "Small."]], edge(TILE)),
        ([[noise(57, 120), "Odd."]], edge(TILE + 3)),
        ([[noise(120, 70), "Whole."]], {"do_image_splitting": False, "image_mean": 0.1}),
        ([["No picture."]], {}),
    ]


# For the processor alone. Some lie on either side of a further row of tiles.
SIZES = [(1, 1), (1, 700), (900, 2), (132, 44), (133, 45), (131, 43), (396, 133), (133, 396), (640, 480)]
SETTINGS = [{}, edge(TILE), edge(89), edge(10), {"do_image_splitting": False}]


def _draw(size, background, shapes):
    picture = Image.new("RGB", size, background)
    for kind, box, colour in shapes:
        getattr(ImageDraw.Draw(picture), kind)(box, fill=colour)
    return picture


def real_cases():
    """Five drawn pictures of different shapes, from the lowest resolution to the default."""
    circle = _draw((400, 400), "white", [("ellipse", (80, 80, 320, 320), "red")])
    flag = _draw(
        (900, 300),
        "white",
        [("rectangle", (0, 0, 300, 300), "blue"), ("rectangle", (600, 0, 900, 300), "red")],
    )
    lamps = [
        ("ellipse", (50, 40 + 190 * index, 200, 190 + 190 * index), colour)
        for index, colour in enumerate(("red", "yellow", "green"))
    ]
    house = [
        ("rectangle", (0, 380, 640, 480), "green"),
        ("rectangle", (200, 220, 440, 400), "brown"),
        ("polygon", (180, 220, 320, 100, 460, 220), "black"),
        ("ellipse", (520, 30, 610, 120), "yellow"),
    ]
    triangle = _draw((123, 77), "black", [("polygon", (20, 65, 61, 10, 102, 65), "lime")])
    return [
        ([[circle, "What shape and colour is this?"]], edge(512)),
        ([[triangle, "What is in the picture?"]], edge(512)),
        ([[flag, "Name the colours from left to right."]], edge(1024)),
        ([[_draw((250, 620), "black", lamps), "What does this look like?"]], edge(1024)),
        ([[_draw((640, 480), "skyblue", house), "Describe this drawing."]], {}),
    ]
