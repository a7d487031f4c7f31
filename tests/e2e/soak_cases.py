"""What a soak asks: good and bad requests of every dialect. A request's answer does not depend on what else
the server does, so the one that it gave while it was alone is the only right one."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import image_models
import lora_models
import prompt_models
import tiny_models

NAME = "tiny"
WORDS = ["oar", "ram", "hull", "mast", "sail", "keel", "bronze", "cedar", "harbour", "é", "🌊", "\n"]
SCHEMA = {"type": "object", "properties": {"fast": {"type": "boolean"}, "kind": {"enum": ["oar", "sail"]}}}
SCHEMA |= {"required": ["fast", "kind"], "additionalProperties": False}
# Stands for text that is new each time and changes no answer. It keeps the caches turning over.
FRESH = "<fresh>"
# What differs between two answers to one request.
PASSING = {"id", "created", "prompt_tokens_details"}

LONG = {"prompt": "Row", "max_tokens": 200, "ignore_eos": True, "n": 2}
# Its reply is several times what the kernels hold for a narrow reader.
WORDY = {"prompt": [7] * 100, "n": 6, "max_tokens": 8, "echo": True, "logprobs": 20, "seed": 1}
WORDY |= {"return_tokens_as_token_ids": True, "ignore_eos": True}


@dataclass(frozen=True)
class Case:
    path: str
    body: bytes
    status: int = 200

    def fresh_body(self, generator):
        return self.body.replace(FRESH.encode(), b"%08x" % generator.getrandbits(32))


def case(path, body, status=200):
    return Case(path, body if isinstance(body, bytes) else json.dumps(body).encode(), status)


def generating_cases(generator, model):
    prompt = " ".join(generator.choices(WORDS, k=generator.choice([2, 10, 40])))
    chat = {"model": model, "messages": [{"role": "user", "content": prompt}]}
    # The description of a tool takes half of the context.
    short_chat = {"model": model, "messages": [{"role": "user", "content": prompt[:40]}]}
    plain = {"model": model, "prompt": prompt}
    sampling = {"max_tokens": generator.choice([4, 16, 48]), "seed": generator.getrandbits(32)}
    sampling |= {"temperature": generator.choice([0, 1]), "cache_salt": generator.choice(["shared", FRESH])}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    tool = {"type": "function", "function": {"name": "row", "parameters": SCHEMA}}
    tensor = {"name": "prompt", "shape": [1], "datatype": "BYTES", "data": [prompt]}
    inputs = {"model": model, "inputs": prompt, "parameters": sampling | {"details": True}}
    triton = {"text_input": prompt, "parameters": sampling}
    return [
        case("/v1/completions", plain | sampling | {"logprobs": 2, "n": 3, "stop": ["a", "oar"]}),
        case("/v1/completions", plain | sampling | stream | {"n": 2, "top_p": 0.9, "presence_penalty": 1}),
        case("/v1/completions", plain | sampling | {"echo": True, "logprobs": 1}),
        case("/v1/completions", plain | {"num_beams": 3, "max_tokens": 8}),
        case("/v1/completions", plain | sampling | stream | {"guided_json": SCHEMA | {"title": FRESH}}),
        case("/v1/chat/completions", chat | sampling | {"guided_json": SCHEMA, "priority": -1}),
        case("/v1/chat/completions", chat | sampling | stream | {"logprobs": True}),
        case("/v1/chat/completions", short_chat | sampling | {"tools": [tool], "tool_choice": "required"}),
        case("/infer/", {"model": model, "infer_requests": [chat, {}, chat], "request_config": sampling}),
        case("/generate", inputs),
        case("/generate_stream", inputs),
        case(f"/v2/models/{model}/infer", {"inputs": [tensor], "parameters": sampling}),
        case(f"/v2/models/{model}/generate", triton),
        case(f"/v2/models/{model}/generate_stream", triton),
    ]


COMMON = [
    case("/tokenize", {"prompt": "a trireme " * 10_000}),
    case("/detokenize", {"tokens": list(range(200))}),
    case("/tokenize", b'{"prompt": "cut', 400),
    case("/tokenize", b'{"prompt": "\xff"}', 400),
    case("/tokenize", b'{"tools": ' + b"[" * 3000, 400),
    case("/tokenize", {"prompt": "a", "model": "another"}, 404),
    case("/nothing", {}, 404),
]
BAD_GENERATIONS = [
    case("/v1/completions", {"prompt": [7] * 100_000}, 400),
    case("/v1/completions", {"prompt": "a", "guided_regex": "("}, 400),
    case("/generate", {"inputs": "a", "parameters": {"stop_token_ids": [-1]}}, 422),
    case(f"/v2/models/{NAME}/infer", {"inputs": [7]}, 400),
]


@dataclass
class Workload:
    model: Path
    options: list
    cases: list
    golden_name: str | None = None
    # For clients that leave.
    long: tuple = tuple(case("/v1/completions", LONG | {"stream": stream}) for stream in (True, True, False))
    # For clients that stall. The first is no stream.
    wordy: tuple = tuple(case("/v1/completions", WORDY | {"stream": stream}) for stream in (False, True))


def text(folder):
    """Few pages and slots, so that requests are preempted and adapters take turns."""
    loras, prompts = ["plain", "patterns", "dora"], ["long"]
    options = ["--kv-cache-memory-bytes", "1056K", "--max-loras", 2, "--lora-modules"]
    options += [f"{name}={lora_models.write_adapter(folder / name, name)}" for name in loras]
    options += ["--prompt-adapters"]
    options += [f"{name}={prompt_models.write_adapter(folder / name, name)}" for name in prompts]
    generator = random.Random(1)
    cases = generating_cases(generator, NAME) + BAD_GENERATIONS + COMMON
    for index, name in enumerate(loras + prompts):
        cases += generating_cases(generator, name)[index :: len(loras + prompts)]
    return Workload(
        tiny_models.write_model(folder, tiny_models.RECIPES["grouped"]), options, cases, "grouped"
    )


def images(folder):
    """Few rows of the tower's output are kept, so that tiles are encoded again and again."""
    cases = generating_cases(random.Random(1), NAME)[:3] + BAD_GENERATIONS + COMMON
    for index, (turns, settings) in enumerate(image_models.tiny_cases()):
        body = {"messages": image_models.chat(*turns), "mm_processor_kwargs": settings, "cache_salt": FRESH}
        body |= {"max_tokens": 8, "seed": 1, "n": 1 + index % 2, "logprobs": True, "stream": index % 3 == 0}
        cases.append(case("/v1/chat/completions", body))
    cut = image_models.image_part(image_models.encode(image_models.noise(50, 50))[:200])
    cases.append(case("/v1/chat/completions", {"messages": [{"role": "user", "content": [cut]}]}, 400))
    options = ["--kv-cache-memory-bytes", "2M", "--image-cache-tokens", 4 * image_models.ROWS_PER_TILE]
    return Workload(image_models.write_model(folder), options, cases)


def embeddings(folder):
    generator = random.Random(1)
    texts = [" ".join(generator.choices(WORDS, k=length)) for length in range(1, 40, 3)]
    cases = [
        case("/v1/embeddings", {"input": texts, "cache_salt": FRESH}),
        case("/v1/embeddings", {"input": texts[3], "encoding_format": "base64", "model": "plain"}),
        case("/pooling", {"input": [[7] * 100, [8]]}),
        case("/score", {"text_1": texts[0], "text_2": texts[1:5]}),
        case("/rerank", {"query": texts[2], "documents": texts[4:9], "top_n": 3}),
        case("/v1/embeddings", {"input": [[-1]]}, 400),
        case("/v1/completions", {"prompt": "a"}, 400),
    ]
    options = ["--task", "embed", "--kv-cache-memory-bytes", "1056K"]
    options += ["--lora-modules", f"plain={lora_models.write_adapter(folder / 'plain', 'plain')}"]
    return Workload(
        tiny_models.write_model(folder, tiny_models.RECIPES["grouped"]),
        options,
        cases + COMMON,
        long=(case("/v1/embeddings", {"input": texts * 4, "cache_salt": FRESH}),),
        wordy=(case("/v1/embeddings", {"input": [[7]] * 200}),),
    )


WORKLOADS = {each.__name__: each for each in (text, images, embeddings)}


def _lasting(value):
    if isinstance(value, dict):
        return {key: _lasting(item) for key, item in value.items() if key not in PASSING}
    return list(map(_lasting, value)) if isinstance(value, list) else value


def _choice_of(event):
    return event["choices"][0]["index"] if isinstance(event, dict) and event.get("choices") else 1 << 30


def essence(reply):
    """All of a reply that must be the same each time. A stream's choices may take turns in any way."""
    is_stream = reply.headers["Content-Type"].startswith("text/event-stream")
    return reply.status, _lasting(sorted(reply.events(), key=_choice_of) if is_stream else reply.json())
