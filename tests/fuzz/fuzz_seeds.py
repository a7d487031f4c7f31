"""Where the fuzz targets start: valid inputs, mostly the cases of other tests.

    python tests/fuzz/fuzz_seeds.py FOLDER

writes FOLDER/seeds/TARGET/, and the tiny models in FOLDER/model that some targets need.
"""

import base64
import json
import struct
import sys
from pathlib import Path

import call_formats
import chat_cases
import drafter_models
import family_models
import image_models
import large_families
import lora_models
import pooling_models
import quantized_families
import quantized_models
import qwen_image_models
import realistic_schemas
import tiny_models
import tiny_tokenizer
import tokenizer_cases
from checkpoints import ELEMENT_BYTES

JINJA_GOLDEN = Path(__file__).parents[1] / "reference" / "golden" / "jinja.jsonl"
TOOLS = [tool["function"] for tool in chat_cases.TOOLS]


def adapter():
    yield from (saved["config"] for saved in lora_models.saved_by_peft().values())
    yield {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 4, "task_type": "CAUSAL_LM"}


def config():
    yield image_models.CONFIG
    yield large_families.CONFIGS["qwen3-vl"]
    yield tiny_models.RECIPES["grouped"].config | {
        "suppress_tokens": [3, 1, 2, 9],
        "begin_suppress_tokens": [0],
        "bad_words_ids": [[4], [5]],
        "sequence_bias": [[[7], -2.5], [[7], 1]],
        "stop_strings": ["a", "é"],
        "min_length": 3,
        "typical_p": 1.0,
    }
    yield from drafter_models.EAGLES.values()
    yield from (model.config for model in pooling_models.MODELS.values())
    yield from (recipe.config for recipe in tiny_models.RECIPES.values())
    yield from (model.config for model in family_models.MODELS.values())
    for model in quantized_models.MODELS.values():
        yield model.config | {"quantization_config": model.quantization}


def format():
    yield from (call_formats.template(name).encode() for name in call_formats.SHAPES)


def daemon():
    common = 'ess_base_vpid 1 ess_base_num_procs "2"'
    for words in (
        f'orted ess_base_jobid "7" {common} orte_hnp_uri "7.0;tcp://10.0.0.1:5" orte_node_regex "a[1:1]"',
        f'prted ess_base_nspace "prterun-a-7@0" {common} prte_hnp_uri "prterun-a-7@0.0;tcp://10.0.0.1:5:24"',
    ):
        yield words.replace(" ", "\n").encode()


def grammar():
    yield from ({"schema": schema} for schema in realistic_schemas.SCHEMAS.values())
    yield {"schema": {"type": "number", "exclusiveMinimum": -2.5, "maximum": 100}}
    yield {"schema": {"type": "integer", "multipleOf": 3, "minimum": 7}}
    yield {"schema": {"oneOf": [{"enum": [1, "a", [None]]}, {"prefixItems": [{"$ref": "#"}], "maxItems": 3}]}}
    yield {"schema": {"patternProperties": {"^a": {"maxLength": 2}}, "propertyNames": {"pattern": "b$"}}}
    yield {"schema": {"type": "object", "minProperties": 4, "propertyNames": {"pattern": "^(a|é|b.+)$"}}}
    yield {"schema": {"allOf": [{"required": ["a"]}, {"additionalProperties": False, "minProperties": 1}]}}
    for pattern in (r"(?i)^(?:a|é\d{2,3})+?\Z", r"(?!ab)[^\W_]\x41\u00e9.*", r"(?P<n>\p{L}|[a-c\s]){0,4}$"):
        yield {"regex": pattern}
    yield {"choice": ["yes", "no", "né"]}
    yield {"schema": {"items": {"enum": [1, "a", 2.5, None]}, "uniqueItems": True, "minItems": 2}}
    yield {
        "schema": {
            "oneOf": [{"type": "integer"}, {"minimum": 2}, {"not": {"enum": ["a", 3], "pattern": "b"}}]
        }
    }
    yield {
        "schema": {
            "if": {"required": ["a"]},
            "then": {"properties": {"b": False}},
            "dependentRequired": {"b": ["c"]},
        }
    }
    yield {"grammar": 'root ::= item ("," item){0,3} | root "!" # c\nitem ::= [^a-c\\n]+ | "\\u00e9"? .'}
    yield {"grammar": '?start: a~1..2 ["x"i] -> b\na: /b+/ | "a".."f" | INT\n%import common.INT\n%ignore " "'}
    yield {"tools": TOOLS}
    yield {"tools": TOOLS[:1], "schema": {"type": "boolean"}}


def batch():
    for digits in [b"0123456789abcdef", b"0123456789abcdef_" + b"5a" * 24]:
        yield b'{"id":"batch_req_%s","custom_id":1,"response":null,"error":null}\r\n' % digits


def http():
    head = b"POST /v1/completions?a=%20 HTTP/1.1\r\nHost: a\r\nConnection: close\r\n"
    yield head + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n{}GET"
    yield head + b"Transfer-Encoding: chunked\r\n\r\n1;a=b\r\n{\r\n1\r\n}\r\n0\r\nX: y\r\n\r\n"
    yield b"GET / HTTP/1.1\r\nHost: [::1]:80\r\nOrigin: http://a.\r\nX-Forwarded-Host: a.\r\n\r\n"
    yield b"\r\nGET http://a/health HTTP/1.0\r\nConnection: keep-alive\r\n\r\n"


def image():
    picture = image_models.noise(9, 5, channels=4)
    exif = picture.getexif()
    exif[0x0112] = 6
    for kind, modes in (("PNG", "RGBA P LA 1"), ("JPEG", "RGB L CMYK"), ("WEBP", "RGB RGBA")):
        yield from (image_models.encode(picture.convert(mode), kind, exif=exif) for mode in modes.split())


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

    # A plan with a copy of a state, two runs, and their state slots.
    copies = [1, 6, 7]
    runs = [2, 0, 0, 20, *[0] * 6, 1, 32, 1, *[0] * 6]
    states = [2, -1, 0, 1, 16, 2, 3, -1, 0]
    words = [*[0] * 5, *copies, *runs, *states, *[0] * 9]
    yield bytes(9) + struct.pack(f"<{len(words)}i", *words)


def reply():
    call = '{"name": "get_weather", "arguments": {"city": "東京\\"}", "days": [1, 2]}}'
    yield f"\5\4<think>Hm.</think>\nSure.<tool_call>\n{call}\n</tool_call><tool_call>{call}".encode()
    yield ("\6\0" + call.replace("arguments", "parameters") + '; {"name": "f"}').encode()
    yield f"\7\10Hm.</think>[TOOL_CALLS][{call}, {call}]".encode()
    # The fuzzer finds the bytes that pick each one's format.
    yield from (b"\0\4" + text.encode() for *_, text in call_formats.EXAMPLES)


def request():
    def to(route, on=".", **body):
        return {"route": route, "on": on, **body}

    chat = "/v1/chat/completions"
    hello = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    called = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    turns = [*hello, {"role": "assistant", "content": None, "tool_calls": [called]}, chat_cases.RESULT]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "integer"}}}
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 3, "seed": 1, "stop": ["a"], "max_tokens": 4}
    parameters = {"max_new_tokens": 4, "details": True, "truncate": 3, "top_n_tokens": 2}
    yield to(chat, messages=hello, n=2, logprobs=True, top_logprobs=2, logit_bias={"5": 1}, **sampling)
    yield to(chat, messages=hello, prediction={"type": "content", "content": hello[0]["content"]})
    yield to("/v1/completions", prompt="Hi", prediction={"type": "content", "content": [1, 2]})
    yield to(chat, messages=turns, tools=tools, tool_choice="auto", stream=True)
    yield to(chat, messages=hello, response_format=schema, chat_template_kwargs={"a": 1}, echo=True)
    yield to(chat, messages=hello, bad_words=["a b"], include_reasoning=False, verbosity="low")
    function = {"type": "function", "name": "f", "parameters": {"type": "object"}}
    offered = [
        function,
        {"type": "custom", "name": "c"},
        {"type": "namespace", "name": "n", "tools": [function]},
    ]
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "a", "name": "f", "namespace": "n", "arguments": "{"},
        {"type": "custom_tool_call", "call_id": "b", "name": "c", "input": "x"},
        {"type": "function_call_output", "call_id": "a", "output": "ok"},
    ]
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [function]}
    yield to("/v1/responses", input=items, tools=offered, tool_choice=allowed, stream=True)
    yield to(
        "/v1/responses",
        input="Hi",
        instructions="a",
        text={"format": {"type": "json_object"}},
        reasoning={"effort": "none"},
    )
    yield to(
        "/v1/responses", input=[{"type": "item_reference", "id": "msg_" + "0" * 33}], previous_response_id="a"
    )
    used = [{"type": "thinking", "thinking": "Hm"}, {"type": "tool_use", "id": "a", "name": "f", "input": {}}]
    answered = [{"type": "tool_result", "tool_use_id": "a", "content": hello[0]["content"], "is_error": True}]
    blocks = [*hello, {"role": "assistant", "content": used}, {"role": "user", "content": answered}]
    schemas = [{"name": "f", "input_schema": {"type": "object"}}]
    yield to(
        "/v1/messages", messages=blocks, tools=schemas, tool_choice={"type": "any"}, max_tokens=9, stream=True
    )
    yield to(
        "/v1/messages",
        messages=hello,
        system="a",
        thinking={"type": "enabled", "budget_tokens": 1},
        max_tokens=9,
    )
    yield to("/v1/completions", prompt=[[1, 2], [3]], echo=True, logprobs=1, stream=True, stop_token_ids=[4])
    yield to("/v1/completions", prompt="Hi", use_beam_search=True, n=2, prompt_logprobs=1, max_tokens=3)
    yield to("/v1/completions", prompt=["a"], best_of=2, allowed_token_ids=[7], min_tokens=1, **sampling)
    listed = {"logprobs": 1, "logprob_token_ids": [3, 3, 9]}
    yield to("/v1/completions", prompt="Hi", return_weight_versions=True, priority=7, **listed)
    for fields in ({"logprobs": 2, "prompt_logprobs": 1}, listed | {"structured_outputs": {"regex": "a+"}}):
        yield to("/inference/v1/generate", token_ids=[1, 2], sampling_params=sampling | fields, stream=True)
    yield to("/inference/v1/generate", token_ids=[1], sampling_params={"n": 2}, priority=7)
    yield to("/infer/", infer_requests=[{"messages": hello}], request_config=sampling)
    for route in ("/", "/generate", "/generate_stream"):
        yield to(route, inputs="Hi", parameters=parameters)
    yield to("/generate", inputs=[{"id": "a", "prompt": "Hi"}], max_tokens=3)
    tensor = {"name": "prompt", "shape": [1], "datatype": "BYTES"}
    yield to("/v2/models/*/infer", inputs=[tensor | {"data": ["Hi"]}], id="a", outputs=[{"name": "text"}])
    yield to("/v2/models/*/infer", inputs=[tensor | {"parameters": {"binary_data_size": 6}}])
    for route in ("generate", "generate_stream"):
        yield to(f"/v2/models/*/{route}", text_input="Hi", parameters=sampling)

    yield to("/v1/embeddings", "bert", input=["a", "b"], encoding_format="base64", dimensions=3)
    yield to("/v1/embeddings", "bert", input=[[1, 2]], truncate_prompt_tokens=1)
    yield to("/score", "bert", text_1="a", text_2=["b", "c"])
    yield to("/rerank", "bert-pairs", query="a", documents=["b", {"text": "c"}], top_n=1)
    yield to("/classify", "bert-pairs", input="a")
    yield to("/pooling", "qwen2-steps", input="a<|turn|>b<|turn|>")
    for model in ("bert", "bert-pairs", "qwen2-steps"):
        yield to(chat, model, messages=[*hello, {"role": "assistant", "content": "a"}])
        yield to("/", model, inputs="Hi")
    url = "data:image/png;base64," + base64.b64encode(next(image())).decode()
    shown = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    yield to(chat, "images", messages=shown, mm_processor_kwargs={"do_image_splitting": False})
    yield to(chat, "qwen-images", messages=shown, mm_processor_kwargs={"max_pixels": 900, "merge_size": 2})
    yield to(chat, "qwen-images", messages=shown, mm_processor_kwargs=qwen_image_models.area(300, 2000))
    yield to(chat, "qwen-images", messages=[{"role": "user", "content": "a<image>b"}], images=[url])
    yield to(chat, "images", messages=[{"role": "user", "content": "<image>"}], images=[url])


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
    for algorithm in ("FP8", "NVFP4"):
        metadata = {"__metadata__": {"quantization_config": quantized_models.modelopt(algorithm)}}
        yield metadata | header(quantized_families.modelopt_experts(algorithm, "up_proj", 3, 32, 6))
    text = b'{"a": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]}}'
    yield struct.pack("<Q", len(text)) + text + bytes(4)


def speculation():
    yield {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 5}
    yield {"method": "eagle3", "model": "a/b", "revision": "main", "subfolder": "c", "quantization": "int4"}
    yield {"method": "deepseek_mtp", "rejection_sample_method": "block", "disable_by_batch_size": 8}
    yield {"model": "[ngram]", "quantization": "awq", "suffix_decoding_max_tree_depth": None}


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
        seed = file | {"model": model, "text": f"The thé  {text}"}
        yield seed
        if model.get("byte_fallback"):
            yield seed | {"tokenizer_class": "LlamaTokenizer", "legacy": True, "add_prefix_space": True}


def trace():
    ids = b"0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331"
    yield b"00-" + ids + b"-01\nrower=7, ,deck=a b\t"
    yield b"cc-" + ids + b"-00-more\n" + b"key=value," * 60
    yield b"00-" + ids[:32]


SEEDS = {
    make.__name__: make
    for make in (
        adapter,
        batch,
        config,
        daemon,
        format,
        grammar,
        http,
        image,
        jinja,
        link,
        reply,
        request,
        safetensors,
        speculation,
        tokenizer,
        trace,
    )
}


def write_model(folder):
    folder.mkdir(parents=True, exist_ok=True)
    tiny_models.write_reciter(folder)
    for name in ("bert", "bert-pairs", "qwen2-steps"):
        pooling_models.write_model(folder / name, pooling_models.MODELS[name])
    image_models.write_model(folder / "images")
    qwen_image_models.write_model(folder / "qwen-images", "qwen3-vl")
    lora_models.write_adapter(folder / "adapter", "plain")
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
