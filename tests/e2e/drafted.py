"""Seeded requests of every kind with drafts of every quality, and what a server answers to them."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

OFF = "--no-speculative-decoding"
SCHEMA = {
    "type": "object",
    "properties": {"the name": {"type": "string", "maxLength": 9}, "rowers": {"enum": ["there are", "the"]}},
    "required": ["the name", "rowers"],
}
OPTIONS = [
    {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.3}, {"logprobs": 3}, {"logprobs": 0}, {"prompt_logprobs": 1},
    {"frequency_penalty": 0.7}, {"presence_penalty": -0.6}, {"repetition_penalty": 1.3},
    {"logit_bias": {"101": 3, "116": 2}}, {"n": 2}, {"stop": ["e", "\n"]}, {"stop_token_ids": [*range(9)]},
    {"min_tokens": 9, "stop_token_ids": [*range(128)]},
]  # fmt: skip
RESTRICTIONS = [
    {},
    {},
    {},
    {"allowed_token_ids": [97, 98, 99, 101]},
    {"structured_outputs": {"json": SCHEMA}},
    {"structured_outputs": {"regex": "( the [a-c]{2}, and the other){1,3}"}},
]


def configured(**settings):
    return "--speculative-config", json.dumps(settings)


def accepted(server):
    return server.metric("vllm:spec_decode_num_accepted_tokens_total")


def proposed(server):
    return server.metric("vllm:spec_decode_num_draft_tokens_total")


def random_requests(seed, count, longest=70, models=()):
    """`models` are names that some requests ask for."""
    dice = random.Random(seed)
    start = dice.choices(range(256), k=40)
    for index in range(count):
        prompt = start[: dice.randint(0, 40)] + dice.choices(range(256), k=dice.randint(1, 9))
        request = {"prompt": prompt, "max_tokens": dice.randint(10, longest), "return_token_ids": True}
        request |= {"temperature": dice.choice([0, 0.4, 1]), "seed": index, "ignore_eos": dice.random() < 0.7}
        for options in [dice.choice(RESTRICTIONS), *dice.sample(OPTIONS, dice.randint(0, 4))]:
            request |= options
        if not request["temperature"]:
            request.pop("n", None)
        yield request | ({"model": dice.choice(models)} if models and dice.random() < 0.5 else {})


def answer(server, request):
    """All of the reply but what differs between any two calls, or with what a cache happens to hold."""
    reply = server.post("/v1/completions", request)
    return reply["choices"], reply["usage"] | {"prompt_tokens_details": None}


def answer_all(server, requests, at_once):
    with ThreadPoolExecutor(at_once) as clients:
        return list(clients.map(lambda request: answer(server, request), requests))


def with_predictions(seed, requests, answers):
    """Each prediction is the right output, with no edits, some, or nothing else."""
    dice = random.Random(seed)
    for request, (choices, _) in zip(requests, answers, strict=True):
        share = dice.choice([0, 0, 0.05, 0.2, 1])
        tokens = []
        for token in choices[0]["token_ids"]:
            is_edited = dice.random() < share
            tokens += dice.choices(range(256), k=dice.randint(0, 2)) if is_edited else [token]
        yield request | {"prediction": {"type": "content", "content": tokens}}
