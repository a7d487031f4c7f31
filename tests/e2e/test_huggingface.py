"""TGI's routes and the endpoint toolkit's, through huggingface_hub's client where it has a call for them."""

import contextlib
import json
import re

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from serving import DEADLINE_SECONDS
from tiny_models import ANSWER, ANSWER_TOKENS, CONTEXT
from tiny_tokenizer import END_OF_TURN

HELLO = [{"role": "user", "content": "Hello"}]


def client_of(server):
    """Given a URL, the client talks to nothing else."""
    return InferenceClient(server.url, provider="hf-inference", token="none", timeout=DEADLINE_SECONDS)


def generate(server, prompt="Hello", **parameters):
    body = {"inputs": prompt, "parameters": {"max_new_tokens": 8, "details": True} | parameters}
    return server.post("/generate", body)


def token_ids(server, prompt="Hello", **parameters):
    return [token["id"] for token in generate(server, prompt, **parameters)["details"]["tokens"]]


def completion_ids(server, prompt="Hello", **fields):
    return server.complete(prompt, **{"max_tokens": 8, "ignore_eos": False} | fields)[0]["token_ids"]


def test_the_prompt_is_repeated_only_at_the_root(reciter):
    client = client_of(reciter)
    assert client.text_generation("Go on.") == f"Go on.{ANSWER}"
    assert client.text_generation("Go on.", return_full_text=False) == ANSWER
    assert reciter.post("/generate", {"inputs": "Go on."}) == {"generated_text": ANSWER}
    assert generate(reciter, "Go", return_full_text=True, max_new_tokens=2)["generated_text"] == "GoHi"


@pytest.mark.parametrize(
    ("parameters", "text", "reason", "count"),
    [
        ({}, ANSWER, "eos_token", ANSWER_TOKENS),
        ({"max_new_tokens": 5}, "Hi!\ufffd", "length", 5),
        ({"stop": ["STO"]}, "Hi!😀 theSTO", "stop_sequence", 11),
    ],
)
def test_details_and_streams_agree(reciter, parameters, text, reason, count):
    client = client_of(reciter)
    parameters = parameters | {"details": True, "return_full_text": False, "top_n_tokens": 2}
    plain = client.text_generation("Go on.", **parameters)
    details = plain.details
    assert (plain.generated_text, details.finish_reason, details.generated_tokens) == (text, reason, count)
    assert "".join(token.text for token in details.tokens if not token.special) == text
    assert [top[0]["id"] for top in details.top_tokens] == [token.id for token in details.tokens]

    events = list(client.text_generation("Go on.", stream=True, **parameters))
    assert [(event.index, dict(event.token)) for event in events] == list(
        enumerate(map(dict, details.tokens), 1)
    )
    assert [event.generated_text for event in events] == [None] * (count - 1) + [text]
    assert (events[-1].details.finish_reason, events[-1].details.input_length) == (reason, 7)


def test_generate_stream_ends_with_its_last_token(reciter):
    *_, last = reciter.events("/generate_stream", {"inputs": "Go on."})
    assert (last["generated_text"], last["details"]) == (ANSWER, None)
    assert last["token"] | {"logprob": 0} == {
        "id": END_OF_TURN,
        "text": "<|end|>",
        "logprob": 0,
        "special": True,
    }


def test_it_is_greedy_unless_asked_to_sample(server):
    assert token_ids(server) == token_ids(server, temperature=1, seed=3) == completion_ids(server)
    assert token_ids(server, do_sample=True, seed=3) == completion_ids(server, temperature=1, seed=3)
    for cut in ({"temperature": 1.5}, {"top_k": 4}, {"top_p": 0.9}):
        assert token_ids(server, seed=3, **cut) == completion_ids(
            server, **{"temperature": 1, "seed": 3} | cut
        )
    assert token_ids(server, generate_kwargs={"top_k": 4}, seed=3) == token_ids(server, top_k=4, seed=3)


def test_the_reported_seed_repeats_a_reply(server):
    first = generate(server, do_sample=True)
    assert generate(server, do_sample=True, seed=first["details"]["seed"]) == first
    assert generate(server, do_sample=True, seed=2**64 - 1)["details"]["seed"] == 2**64 - 1
    assert generate(server)["details"]["seed"] is None


def test_best_of_returns_the_likeliest_and_lists_the_rest(server):
    reply = generate(server, do_sample=True, seed=1, best_of=3)
    ranked = [reply["details"], *reply["details"]["best_of_sequences"]]
    means = [sum(token["logprob"] for token in each["tokens"]) / len(each["tokens"]) for each in ranked]
    assert len(set(means)) == 3 and means == sorted(means, reverse=True)


def test_lengths(server, reciter):
    assert token_ids(server, "abcdef", truncate=3) == completion_ids(server, list(b"def"))
    assert token_ids(server, "def", add_special_tokens=False) == completion_ids(server, list(b"def"))
    assert generate(reciter, "Go", max_new_tokens=None, max_length=5)["generated_text"] == "Hi"


def test_the_pipeline_s_lists_and_chats(reciter):
    def pipeline(inputs, **parameters):
        return reciter.post("/", {"inputs": inputs, "parameters": {"max_new_tokens": 2} | parameters})

    assert pipeline(["a", "b"], num_return_sequences=2) == [
        [{"generated_text": "aHi"}] * 2,
        [{"generated_text": "bHi"}] * 2,
    ]
    answered = [{"generated_text": [*HELLO, {"role": "assistant", "content": "Hi"}]}]
    assert pipeline(HELLO) == answered and pipeline([HELLO, HELLO]) == [answered] * 2
    assert pipeline(HELLO, return_full_text=False) == [{"generated_text": "Hi"}]
    begun = [*HELLO, {"role": "assistant", "content": "H"}]
    assert pipeline(begun, max_new_tokens=1) == answered


def test_grammars(server):
    def text(**grammar):
        return client_of(server).text_generation(
            "Hello", grammar=grammar, return_full_text=False, seed=1, top_k=50
        )

    assert re.fullmatch("[a-c]{3}-[0-9]", text(type="regex", value="[a-c]{3}-[0-9]"))
    assert json.loads(text(type="json", value={"enum": ["oar", "sail"]})) in ("oar", "sail")


def test_parameters_in_the_query_string(reciter):
    path = "/predict?return_full_text=False&stop_sequence=%20the&max_new_tokens=9"
    assert reciter.post(path, {"inputs": "Go"}) == [{"generated_text": "Hi!😀 the"}]


def test_chat_info_health_and_headers(reciter):
    client = client_of(reciter)
    assert client.chat_completion(HELLO).choices[0].message.content == ANSWER
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in client.chat_completion(HELLO, stream=True))
        == ANSWER
    )
    info = client.get_endpoint_info()
    assert (info["model_id"], info["max_total_tokens"]) == (reciter.name, CONTEXT)
    assert client.health_check()
    with contextlib.closing(reciter.send("POST", "/generate", {"inputs": "Go"})) as connection:
        headers = connection.getresponse().headers
    assert (headers["x-prompt-tokens"], headers["x-generated-tokens"]) == ("3", str(ANSWER_TOKENS))


@pytest.mark.parametrize(
    "parameters",
    [
        {"typical_p": 0.5},
        {"watermark": True},
        {"adapter_id": "other"},
        {"max_new_tokens": CONTEXT},
        {"max_new_tokens": 0},
    ],
    ids=str,
)
def test_the_client_sees_a_refusal_by_name(reciter, parameters):
    with pytest.raises(ValidationError, match=next(iter(parameters))):
        client_of(reciter).text_generation("Go", **parameters)


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/", {}, "inputs"),
        ("/", {"inputs": ""}, "inputs"),
        ("/", {"inputs": 7}, "inputs"),
        ("/", {"inputs": ["a", HELLO]}, "inputs"),
        ("/", {"inputs": ["a"], "stream": True}, "inputs"),
        ("/", {"inputs": "a", "parameters": {"max_tokens": 0}, "stream": True}, "max_tokens"),
        ("/", {"inputs": "a", "parameters": [1]}, "parameters"),
        ("/", {"inputs": "a", "parameters": {"penalty_alpha": 0.6}}, "penalty_alpha"),
        ("/", {"inputs": "a", "parameters": {"generate_kwargs": {"no_repeat_ngram_size": 2}}}, "no_repeat"),
        ("/", {"inputs": "abc", "parameters": {"max_length": 4}}, "max_length"),
        ("/", {"inputs": "a", "parameters": {"eos_token_id": -1}}, "eos_token_id"),
        ("/", {"inputs": "a", "parameters": {"num_beams": 2, "do_sample": True}}, "do_sample"),
        ("/generate", {"inputs": "a", "parameters": {"num_return_sequences": 2}}, "num_return_sequences"),
        ("/generate_stream", {"inputs": "a", "parameters": {"best_of": 2}}, "best_of"),
        ("/generate_stream", {"inputs": "a", "parameters": {"decoder_input_details": True}}, "decoder_input"),
    ],
    ids=str,
)
def test_bad_requests(reciter, path, body, named):
    status, text = reciter.request("POST", path, body)
    error = json.loads(text)
    assert (status, error["error_type"]) == (422, "validation") and named in error["error"]
