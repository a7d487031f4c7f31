"""The routes of an embedding model, against sentence-transformers on a tiny one."""

import base64
import contextlib
import json

import numpy as np
import pytest
from huggingface_hub import InferenceClient

import task_cases
from api_specs import validate
from serving import Command, Server
from task_cases import INSTRUCTION, QUERY, TEXTS
from task_helpers import ANSWERS, EXACT, assert_close, chat, column, refusal

EXPECTED = ANSWERS["embedder"]
LIMIT = 32
EMBED = "/v1/embeddings"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return task_cases.write_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def embedder(folder):
    with Server(folder, "-tp", 2, "--served-model-name", "e", "--max-inputs", 300, *EXACT) as server:
        yield server


def embed(server, inputs, **fields):
    return column(server.post(EMBED, {"input": inputs} | fields), "embedding")


def tokens(server, text):
    return server.post("/tokenize", {"prompt": text})["tokens"]


def test_the_openai_client_gets_the_same_floats_through_base64(embedder):
    reply = embedder.client.embeddings.create(model="e", input=TEXTS)
    assert_close([item.embedding for item in reply.data], EXPECTED["plain"])
    floats = embedder.client.embeddings.create(model="e", input=TEXTS, encoding_format="float")
    assert all(
        np.array_equal(np.float32(first.embedding), np.float32(second.embedding))
        for first, second in zip(reply.data, floats.data, strict=True)
    )
    assert reply.model == "e"
    assert reply.usage.prompt_tokens == sum(min(len(tokens(embedder, text)), LIMIT) for text in TEXTS)


def test_the_reply_follows_openai_s_spec(embedder):
    validate("openai.json", "CreateEmbeddingResponse", embedder.post(EMBED, {"input": TEXTS}))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("title", {"prompt_name": "title"}),
        ("title", {"input_type": "title"}),
        ("instruction", {"instruction": INSTRUCTION}),
        ("five dimensions", {"dimensions": 5}),
        ("unnormalized", {"normalize": False}),
        ("unnormalized", {"use_activation": False}),
        ("plain", dict.fromkeys(["dimensions", "prompt_name", "messages", "truncate", "encoding_format"])),
        ("plain", {"user": "u", "priority": -1, "embed_dtype": "float32", "endianness": "little"}),
    ],
)
def test_fields(embedder, name, fields):
    assert_close(embed(embedder, TEXTS, **fields), EXPECTED[name])


def test_every_form_of_input_gives_the_same_bits_in_any_batch(embedder):
    first, second = embed(embedder, TEXTS)[:2]
    ids = [tokens(embedder, text) for text in TEXTS[:2]]
    assert embed(embedder, TEXTS[0]) == embed(embedder, ids[0]) == [first]
    assert embed(embedder, [ids[1], TEXTS[0]] * 150) == [second, first] * 150
    words = chat("Boat", system="Row,")
    for path in (EMBED, "/v1/chat/completions"):
        assert column(embedder.post(path, words), "embedding") == [first]
    replies = embedder.post("/infer/", {"infer_requests": [words, {"messages": []}]})
    assert column(replies[0], "embedding") == [first]
    assert replies[1]["object"] == "error"
    assert column(embedder.post("/pooling", {"input": TEXTS[0], "task": "embed"}), "data") == [first]


def test_a_cut_is_stated_and_can_be_forbidden_or_chosen(embedder):
    ids = tokens(embedder, TEXTS[-1])
    with contextlib.closing(embedder.send("POST", EMBED, {"input": TEXTS})) as connection:
        response = connection.getresponse()
        reply = json.load(response)
    lost = len(ids) - LIMIT
    assert [item.get("truncated_tokens") for item in reply["data"]] == [None, None, None, lost]
    assert reply["usage"]["truncated_tokens"] == int(response.headers["x-truncated-tokens"]) == lost

    expected = f"input[3]: it has {len(ids)} tokens; this model's maximum context length is {LIMIT}"
    assert expected in refusal(embedder, EMBED, {"input": TEXTS, "truncate": False})
    assert "truncate_prompt_tokens" in refusal(embedder, EMBED, {"input": ids[: LIMIT + 1]})
    assert embed(embedder, ids, truncate_prompt_tokens=-1) == embed(embedder, ids[:LIMIT])
    assert embed(embedder, TEXTS[-1], truncate_prompt_tokens=9) == embed(embedder, ids[:9])
    left = {"truncate_prompt_tokens": 9, "truncation_side": "left"}
    assert embed(embedder, TEXTS[-1], **left) == embed(embedder, ids[:1] + ids[-8:])
    assert embed(embedder, ids, **left) == embed(embedder, ids[-9:], add_special_tokens=False)


def test_scores_are_cosines_with_the_prompts_for_queries_and_documents(embedder):
    many = embedder.post("/score", {"text_1": QUERY, "text_2": TEXTS})
    assert_close(column(many, "score"), EXPECTED["one with many"])
    each = embedder.post("/v1/score", {"queries": TEXTS, "documents": TEXTS[::-1]})
    assert_close(column(each, "score"), EXPECTED["each with each"])
    assert ["truncated_tokens" in item for item in each["data"]] == [True, False, False, True]
    results = embedder.post("/rerank", {"query": QUERY, "documents": TEXTS})["results"]
    assert [item["index"] for item in results] == np.argsort(EXPECTED["one with many"])[::-1].tolist()
    assert [item["document"]["text"] for item in results] == [TEXTS[item["index"]] for item in results]


def test_hugging_face_s_client(embedder):
    client = InferenceClient(embedder.url, token="none")
    assert_close(client.feature_extraction(TEXTS[0], prompt_name="title"), EXPECTED["title"][0])
    assert_close(client.feature_extraction(TEXTS, normalize=False), EXPECTED["unnormalized"])
    assert_close(client.sentence_similarity(QUERY, TEXTS), EXPECTED["one with many"])
    assert embedder.get("/info")["model_pipeline_tag"] == "feature-extraction"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "either input or messages"),
        ({"input": "a"} | chat("a"), "either input or messages"),
        ({"input": []}, "no list may be empty"),
        ({"input": 5}, "must be a string"),
        ({"input": ["a", None]}, "input[1]: it must be a string"),
        ({"input": ["a", []]}, "input[1]"),
        ({"input": [["a", "b"]]}, "for a model with a head"),
        ({"input": [1, "a"]}, "not a token id"),
        ({"input": ["a", [269]]}, "input[1]: ids[0] is 269"),
        ({"input": [-1]}, "is -1"),
        ({"input": "", "add_special_tokens": False}, "empty once tokenized"),
        ({"input": ["a"] * 301}, "--max-inputs"),
        ({"input": "a", "dimensions": 17}, "from 1 to this model's 16"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "encoding_format": "bytes"}, "float or base64"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ({"input": "a", "endianness": "big"}, "endianness"),
        ({"input": "a", "normalize": "no"}, "normalize"),
        ({"input": "a", "prompt_name": "other"}, "prompts are: query, document, title"),
        ({"input": "a", "prompt_name": 5}, "prompt_name must be a string"),
        ({"input": "a", "prompt_name": "title", "instruction": "b"}, "only one of"),
        ({"input": [1], "prompt_name": "title"}, "token ids are taken as they are"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "from 1 to"),
        ({"input": "a", "truncate_prompt_tokens": LIMIT + 1}, f"limit of {LIMIT}"),
        ({"input": "a", "truncation_side": "middle"}, "right or left"),
        ({"input": "a", "task": "token_embed"}, "task must be embed"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0]"),
    ],
    ids=str,
)
def test_bad_requests(embedder, body, words):
    assert words in refusal(embedder, EMBED, body)
    assert embedder.get("/health")


def test_an_instruction_cannot_multiply_the_work(embedder):
    body = {"input": "a", "instruction": "x" * (33 << 20)}
    assert "send several requests" in refusal(embedder, EMBED, body)


def test_a_route_that_the_model_cannot_serve_names_those_that_it_can(embedder, server):
    assert "it makes embeddings, so use /v1/embeddings" in refusal(
        embedder, "/v1/completions", {"prompt": "a"}
    )
    assert "cannot classify" in refusal(embedder, "/classify", {"input": "a"})
    assert "stream" in refusal(embedder, "/v1/chat/completions", chat("a", stream=True))
    for path in ("/generate", "/v2/models/e/generate"):
        status, text = embedder.request("POST", path, {"inputs": "a", "text_input": "a"})
        assert status in (400, 422) and "cannot generate" in text
    for path in (EMBED, "/score", "/v2/rerank", "/classify", "/pooling"):
        assert "it generates text, so use /v1/chat/completions" in refusal(server, path, {"input": "a"})
    assert embedder.request("POST", EMBED, {"input": "a", "model": "other"})[0] == 404


def test_a_client_that_leaves_frees_its_inputs(embedder):
    for _ in range(3):
        embedder.send("POST", EMBED, {"input": [TEXTS[-1]] * 300}).close()
    assert_close(embed(embedder, TEXTS), EXPECTED["plain"])
    embedder.wait_until_idle()


def test_run_batch_takes_these_routes(folder, tmp_path):
    lines = [
        {"custom_id": "a", "method": "POST", "url": EMBED, "body": {"input": TEXTS}},
        {"input": TEXTS[0], "encoding_format": "base64"},
        {"text_1": QUERY, "text_2": TEXTS},
        {"url": "/v2/rerank", "body": {"query": QUERY, "documents": TEXTS, "top_n": 1}},
        {"url": "/classify", "body": {"input": "a"}},
    ]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(json.dumps(line) + "\n" for line in lines))
    Command("run-batch", folder, "-i", source, "-o", target, "--device", "cpu", *EXACT).result()
    results = [json.loads(line) for line in target.read_text().splitlines()]
    floats, packed, scores, ranking, _ = (result["response"]["body"] for result in results)
    assert_close(column(floats, "embedding"), EXPECTED["plain"])
    assert_close(np.frombuffer(base64.b64decode(packed["data"][0]["embedding"]), "<f4"), EXPECTED["plain"][0])
    assert_close(column(scores, "score"), EXPECTED["one with many"])
    assert [item["index"] for item in ranking["results"]] == [np.argmax(EXPECTED["one with many"])]
    assert "cannot classify" in results[-1]["error"]["message"]
