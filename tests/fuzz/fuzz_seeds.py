"""Where the fuzz targets start: valid inputs, mostly the cases of other tests.

    python tests/fuzz/fuzz_seeds.py FOLDER

writes FOLDER/seeds/TARGET/, and the tiny model FOLDER/model that some targets need.
"""

import json
import struct
import sys
from pathlib import Path

import chat_cases
import family_models
import quantized_models
import realistic_schemas
import tiny_models
import tiny_tokenizer
import tokenizer_cases
from checkpoints import ELEMENT_BYTES

JINJA_GOLDEN = Path(__file__).parents[1] / "reference" / "golden" / "jinja.jsonl"
TOOLS = [tool["function"] for tool in chat_cases.TOOLS]


def config():
    yield from (recipe.config for recipe in tiny_models.RECIPES.values())
    yield from (model.config for model in family_models.MODELS.values())
    for model in quantized_models.MODELS.values():
        yield model.config | {"quantization_config": model.quantization}


def grammar():
    yield from ({"schema": schema} for schema in realistic_schemas.SCHEMAS.values())
    yield {"schema": {"type": "number", "exclusiveMinimum": -2.5, "maximum": 100}}
    yield {"schema": {"type": "integer", "multipleOf": 3, "minimum": 7}}
    yield {"schema": {"oneOf": [{"enum": [1, "a", [None]]}, {"prefixItems": [{"$ref": "#"}], "maxItems": 3}]}}
    yield {"schema": {"patternProperties": {"^a": {"maxLength": 2}}, "propertyNames": {"pattern": "b$"}}}
    yield {"schema": {"allOf": [{"required": ["a"]}, {"additionalProperties": False, "minProperties": 1}]}}
    for pattern in (r"(?i)^(?:a|é\d{2,3})+?\Z", r"(?!ab)[^\W_]\x41\u00e9.*", r"(?P<n>\p{L}|[a-c\s]){0,4}$"):
        yield {"regex": pattern}
    yield {"choice": ["yes", "no", "né"]}
    yield {"tools": TOOLS}
    yield {"tools": TOOLS[:1], "schema": {"type": "boolean"}}


def jinja():
    yield tiny_tokenizer.CHAT_TEMPLATE.encode()
    for line in JINJA_GOLDEN.read_bytes().splitlines()[1:]:
        yield json.loads(line)[0].encode()


def link():
    def frame(kind, payload):
        return struct.pack("<II", len(payload), kind) + payload

    # The fuzzer finds the kinds and the exact sizes.
    yield from (frame(kind, bytes(400)) * 2 for kind in range(16))
    yield from (frame(7, bytes(400)) + frame(kind, bytes(64)) for kind in range(16))
    yield from (bytes(9 + 4 * lists) for lists in range(8, 20))


def reply():
    call = '{"name": "get_weather", "arguments": {"city": "東京\\"}", "days": [1, 2]}}'
    yield f"1<think>Hm.</think>\nSure.<tool_call>\n{call}\n</tool_call><tool_call>{call}".encode()
    yield ("2" + call.replace("arguments", "parameters") + '; {"name": "f"}').encode()
    yield f"#Hm.</think>[TOOL_CALLS][{call}, {call}]".encode()


def safetensors():
    def header(tensors):
        entries, end = {}, 0
        for name, (dtype, values) in tensors.items():
            width = ELEMENT_BYTES.get(dtype) or int(quantized_models.INTEGERS[dtype][-1])
            offsets = [end, end := end + width * values.size]
            entries[f"m.{name}"] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        return entries

    for model in quantized_models.MODELS.values():
        metadata = {"__metadata__": {"quantization_config": model.quantization}}
        yield metadata | header(quantized_models.module_tensors(model, "m", 16, 256))
    text = b'{"a": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]}}'
    yield struct.pack("<Q", len(text)) + text + bytes(4)


def tokenizer():
    tokens = ["<unk>", "<s>", "</s>", *"the▁Ġé", "th", "the", "##e", "##h", "e</w>", "<0xC3>", "<0xA9>"]
    texts = tokenizer_cases.seeded_texts(len(tokenizer_cases.KINDS), seed=2, markers=["<s>", " the"])
    for kind, text in zip(tokenizer_cases.KINDS, texts, strict=True):
        file = tokenizer_cases.tokenizer_file(kind)
        model = file["model"] | {"vocab": {token: index for index, token in enumerate(tokens)}}
        if model["type"] == "Unigram":
            model["vocab"] = [[token, -len(token)] for token in tokens]
        if model["type"] == "BPE":
            model["merges"] = [] if model.get("continuing_subword_prefix") else [["t", "h"], ["th", "e"]]
        yield file | {"model": model, "text": f"The thé  {text}"}


SEEDS = {make.__name__: make for make in (config, grammar, jinja, link, reply, safetensors, tokenizer)}


def write_model(folder):
    folder.mkdir(parents=True, exist_ok=True)
    tiny_models.write_reciter(folder)
    variables = json.loads(JINJA_GOLDEN.read_bytes().splitlines()[0])
    conversation = {"messages": [chat_cases.SYSTEM, *chat_cases.TURNS], "tools": chat_cases.TOOLS}
    (folder / "variables.json").write_text(json.dumps(variables | conversation | chat_cases.SPECIAL_TOKENS))


def write_seeds(folder, target):
    folder.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(SEEDS[target]()):
        data = seed if isinstance(seed, bytes) else json.dumps(seed, ensure_ascii=False).encode()
        (folder / str(index)).write_bytes(data)


if __name__ == "__main__":
    write_model(Path(sys.argv[1]) / "model")
    for name in SEEDS:
        write_seeds(Path(sys.argv[1]) / "seeds" / name, name)
