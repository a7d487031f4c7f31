"""Structured output from a model with random weights, which can fit a schema only because of the masks."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import openai
import pytest

from realistic_schemas import CLOSING_BIAS, SCHEMAS, Sentiment, validate
from serving import Server, wait_until
from tiny_models import Recipe, llama_config, write_model

HELLO = [{"role": "user", "content": "Hello"}]


def chat(server, **fields):
    bias = {token: 20 * value for token, value in CLOSING_BIAS.items()}
    fields = {
        "seed": 1,
        "temperature": 20,
        "logit_bias": bias,
    } | fields  # when cooler, the model gets into ruts
    return server.client.chat.completions.create(model=server.name, messages=HELLO, **fields)


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def sample_all(server, n):
    """For each schema, the texts of n choices."""

    def sample(schema):
        choices = chat(server, n=n, response_format=schema_format(schema)).choices
        assert [choice.finish_reason for choice in choices] == ["stop"] * n, choices
        return [choice.message.content for choice in choices]

    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        return dict(zip(SCHEMAS, pool.map(sample, SCHEMAS.values()), strict=True))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Smaller than the shared one, because these tests draw tens of thousands of tokens."""
    recipe = Recipe(llama_config(16, 2, 128, 300, num_hidden_layers=1, max_position_embeddings=768), "F32")
    return write_model(tmp_path_factory.mktemp("model"), recipe)


@pytest.fixture(scope="module")
def server(model):
    with Server(model, "-tp", 2) as running:
        yield running


@pytest.fixture(scope="module")
def samples(server):
    return sample_all(server, 10)


def test_200_samples_of_20_schemas_are_valid(samples):
    texts = [(text, SCHEMAS[name]) for name in SCHEMAS for text in samples[name]]
    assert len(texts) == 200
    for text, schema in texts:
        validate(text, schema)
    assert len({text for text, _ in texts}) > 150


def test_samples_are_the_same_after_preemption_and_a_killed_shard(server, model, samples):
    page_bytes = max(shard["kv_bytes"] for shard in server.shards()) // server.scheduler()["kv_pages"]
    killed = threading.Event()

    def repeat(small):
        while not killed.is_set():
            assert sample_all(small, 2) == {name: texts[:2] for name, texts in samples.items()}

    with (
        ThreadPoolExecutor(1) as pool,
        Server(model, "-tp", 2, "--kv-cache-memory-bytes", 48 * page_bytes) as small,
    ):
        client = pool.submit(repeat, small)
        wait_until(lambda: small.scheduler()["preemptions"] or client.done(), "a preemption")
        victim = small.shards()[-1]["pid"]
        os.kill(victim, signal.SIGSTOP)  # so that what runs now still does when it dies
        wait_until(lambda: small.scheduler()["running"] or client.done(), "a running request")
        os.kill(victim, signal.SIGKILL)
        killed.set()
        client.result()
        assert small.get("/cluster")["replicas"][0]["restarts"] == 1
        small.wait_until_idle()


def test_a_stream_joins_up_to_the_plain_reply(server, samples):
    chunks = chat(server, stream=True, response_format=schema_format(SCHEMAS["address"]))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == samples["address"][0]


def test_the_client_parses_into_a_pydantic_model(server):
    reply = server.client.chat.completions.parse(model=server.name, messages=HELLO, response_format=Sentiment)
    assert isinstance(reply.choices[0].message.parsed, Sentiment)


def test_any_json_object(server):
    choices = chat(server, n=8, response_format={"type": "json_object"}).choices
    ended = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
    assert len(ended) > 4
    values = [validate(text, {"type": "object"}) for text in ended]
    assert any(values)


PATTERN = r" [α-ω]{3}-\d{2}"


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": PATTERN}}, PATTERN),
        ({"structured_outputs_regex": PATTERN}, PATTERN),
        ({"guided_regex": PATTERN, "ignore_eos": True}, PATTERN),
        ({"response_format": {"type": "regex", "value": PATTERN}}, PATTERN),
        ({"structured_outputs": {"choice": ["yes", "yes, 😀", "no"]}}, "yes|yes, 😀|no"),
        ({"guided_choice": ["a b", "c"], "temperature": 0}, "a b|c"),
        ({"guided_choice": [""]}, ""),
        ({"guided_regex": "a{1,9}", "min_tokens": 5}, "a{5,9}"),
        ({"structured_outputs": {"json": {"const": [1]}}}, r"\[1\]"),
        ({"guided_json": '{"const": [2]}'}, r"\[2\]"),
        ({"response_format": {"type": "json_object", "value": {"const": [3]}}}, r"\[3\]"),
    ],
)
def test_every_spelling_works_in_chats_and_completions(server, fields, pattern):
    fields = fields | {"n": 3, "seed": 2}
    choices = server.post("/v1/completions", {"prompt": "Hello"} | fields)["choices"]
    choices += server.post("/v1/chat/completions", {"messages": HELLO} | fields)["choices"]
    for choice in choices:
        assert re.fullmatch(pattern, choice["text"] if "text" in choice else choice["message"]["content"])
        assert choice["finish_reason"] == "stop"


def test_hugging_face_clients(server):
    client = huggingface_hub.InferenceClient(server.url)
    grammar = {"type": "regex", "value": PATTERN}
    assert re.fullmatch(PATTERN, client.text_generation("Hello", grammar=grammar, return_full_text=False))
    grammar = {"type": "json", "value": SCHEMAS["matrix"]}
    text = client.text_generation("Hello", grammar=grammar, return_full_text=False, max_new_tokens=400)
    validate(text, SCHEMAS["matrix"])
    reply = client.chat_completion(HELLO, response_format=schema_format(SCHEMAS["mood"]))
    validate(reply.choices[0].message.content, SCHEMAS["mood"])


def test_max_tokens_cuts_a_reply_and_says_so(server):
    (choice,) = chat(server, max_tokens=5, response_format=schema_format(SCHEMAS["person"])).choices
    assert (choice.message.content[0], choice.finish_reason) == ("{", "length")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"response_format": schema_format({"pattern": "(a"})},
            "response_format: pattern: a ( is not closed",
        ),
        ({"response_format": schema_format({"items": {"contains": {}}})}, "at #/items: the keyword contains"),
        ({"response_format": {"type": "json_schema"}}, "response_format lacks its schema"),
        ({"response_format": {"type": "yaml"}}, "response_format must be"),
        ({"response_format": "json"}, "response_format must be"),
        ({"guided_json": "[" * 3000 + "]" * 3000}, "guided_json: invalid JSON"),
        ({"guided_regex": 3}, "guided_regex: it must be a string"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex and guided_choice both"),
        (
            {"structured_outputs": {"grammar": "root ::= a"}},
            "structured_outputs.grammar: the rule a is not defined",
        ),
    ],
)
def test_refusals(server, fields, message):
    with pytest.raises(openai.BadRequestError, match=re.escape(message)):
        chat(server, extra_body=fields)
