"""What a soak asks: good and bad requests of every dialect. A request's answer does not depend on what else
the server does, so the one that it gave while it was alone is the only right one."""

import json
import random
from dataclasses import dataclass

from tiny_models import CONTEXT

WORDS = ["oar", "ram", "hull", "mast", "sail", "keel", "bronze", "cedar", "harbour", "é", "🌊", "\n"]
SCHEMA = {"type": "object", "properties": {"fast": {"type": "boolean"}, "kind": {"enum": ["oar", "sail"]}}}
SCHEMA |= {"required": ["fast", "kind"], "additionalProperties": False}
# Stands for text that is new each time and changes no answer. It keeps the caches turning over.
FRESH = "<fresh>"
# What differs between two answers to one request.
PASSING = {"id", "created", "prompt_tokens_details"}

# Its stream is several times what the kernels hold for a narrow reader.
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
    text = " ".join(generator.choices(WORDS, k=generator.choice([2, 10, 40])))
    chat = {"model": model, "messages": [{"role": "user", "content": text}]}
    plain = {"model": model, "prompt": text}
    sampling = {"max_tokens": generator.choice([4, 16, 48]), "seed": generator.getrandbits(32)}
    sampling |= {"temperature": generator.choice([0, 1]), "cache_salt": generator.choice(["shared", FRESH])}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    tool = {"type": "function", "function": {"name": "row", "parameters": SCHEMA}}
    tensor = {"name": "prompt", "shape": [1], "datatype": "BYTES", "data": [text]}
    inputs = {"model": model, "inputs": text, "parameters": sampling | {"details": True}}
    triton = {"text_input": text, "parameters": sampling}
    return [
        case("/v1/completions", plain | sampling | {"logprobs": 2, "n": 3, "stop": ["a", "oar"]}),
        case("/v1/completions", plain | sampling | stream | {"n": 2, "top_p": 0.9, "presence_penalty": 1}),
        case("/v1/completions", plain | sampling | {"echo": True, "logprobs": 1}),
        case("/v1/completions", plain | {"num_beams": 3, "max_tokens": 8}),
        case("/v1/completions", plain | sampling | stream | {"guided_json": SCHEMA | {"title": FRESH}}),
        case("/v1/chat/completions", chat | sampling | {"guided_json": SCHEMA, "priority": -1}),
        case("/v1/chat/completions", chat | sampling | stream | {"logprobs": True}),
        case("/v1/chat/completions", chat | sampling | {"tools": [tool], "tool_choice": "required"}),
        case("/infer/", {"model": model, "infer_requests": [chat, {}, chat], "request_config": sampling}),
        case("/generate", inputs),
        case("/generate_stream", inputs),
        case(f"/v2/models/{model}/infer", {"inputs": [tensor], "parameters": sampling}),
        case(f"/v2/models/{model}/generate", triton),
        case(f"/v2/models/{model}/generate_stream", triton),
    ]


def cases(model, adapters):
    generator = random.Random(1)
    return [
        *generating_cases(generator, model),
        *(
            each
            for i, name in enumerate(adapters)
            for each in generating_cases(generator, name)[i :: len(adapters)]
        ),
        case("/tokenize", {"prompt": "a trireme " * 10_000}),
        case("/detokenize", {"tokens": list(range(200))}),
        case("/v1/completions", b'{"prompt": "cut', 400),
        case("/v1/completions", b'{"prompt": "\xff"}', 400),
        case("/v1/completions", {"prompt": [7] * CONTEXT}, 400),
        case("/v1/completions", {"prompt": "a", "guided_regex": "("}, 400),
        case("/v1/completions", {"prompt": "a", "model": "another"}, 404),
        case("/v1/chat/completions", b'{"tools": ' + b"[" * 3000, 400),
        case("/generate", {"inputs": "a", "parameters": {"stop_token_ids": [-1]}}, 422),
        case(f"/v2/models/{model}/infer", {"inputs": [7]}, 400),
        case("/nothing", {}, 404),
    ]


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
