"""What clients send and look for: every field takes effect or is refused, and errors have their codes."""

import json

import pytest

import pooling_models
import task_cases
from serving import Server
from task_helpers import chat, column, refusal
from tiny_models import CONTEXT

CHAT, COMPLETE, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
BODIES = {CHAT: chat("Hello"), COMPLETE: {"prompt": "Hello"}}
GREEDY = {"max_tokens": 3, "temperature": 0}
each_route = pytest.mark.parametrize("path", BODIES)

# Fields of vLLM 0.36 and OpenAI's API: a value that asks for something, and one that does not.
REFUSED = {
    "watermarking": (True, False),
    "kv_transfer_params": ({"do_remote_decode": True}, {}),
    "ec_transfer_params": ({"a": 1}, {}),
    "vllm_xargs": ({"a": 1}, {}),
    "repetition_detection": ({"max_pattern_size": 3, "min_count": 2}, {"max_pattern_size": 0}),
    "thinking_token_budget": (5, -1),
    "moderation": ({"model": "omni-moderation-latest"}, None),
    "request_id": ('a"b', ""),
}
WITHOUT_EFFECT = {
    "user": "u",
    "metadata": {"a": "b"},
    "store": True,
    "service_tier": "auto",
    "safety_identifier": "s",
    "prompt_cache_key": "k",
    "prompt_cache_retention": "24h",
    "prediction": {"type": "content", "content": "Hi"},
    "session_id": "s",
    "stream_interval": 4,
    "spaces_between_special_tokens": False,
}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    with Server(
        pooling_models.write_model(tmp_path_factory.mktemp("encoder"), pooling_models.MODELS["bert"])
    ) as server:
        yield server


@each_route
@pytest.mark.parametrize("name", REFUSED)
def test_a_field_that_is_not_honoured_is_refused_by_name(server, path, name):
    assert name in refusal(server, path, BODIES[path] | GREEDY | {name: REFUSED[name][0]})


@each_route
def test_values_that_cannot_change_the_answer_pass(server, path):
    body = BODIES[path] | GREEDY | {"skip_special_tokens": False}
    neutral = {name: value for name, (_, value) in REFUSED.items()}
    assert server.post(path, body | neutral | WITHOUT_EFFECT)["choices"] == server.post(path, body)["choices"]


def test_spaces_between_special_tokens_cannot_be_taken_from_a_decoder(edited_model):
    model = edited_model()
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    (model / "tokenizer.json").write_text(json.dumps(tokenizer | {"decoder": None}))
    fields = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    with Server(model) as server:
        assert "spaces_between_special_tokens" in refusal(
            server, COMPLETE, BODIES[COMPLETE] | GREEDY | fields
        )


def test_the_reply_has_the_request_s_id_and_prompt(server, encoder):
    body = BODIES[CHAT] | GREEDY | {"request_id": "job-7", "return_prompt_text": True}
    expected = ("chatcmpl-job-7", server.post("/detokenize", server.post("/tokenize", body))["prompt"])
    first, second, *_ = server.events(CHAT, body | {"stream": True})
    for reply in (server.post(CHAT, body), first):
        assert (reply["id"], reply["prompt_text"]) == expected
    assert "prompt_text" not in second
    assert encoder.post(EMBED, {"input": "a", "request_id": "job-7"})["id"] == "embd-job-7"


@pytest.mark.parametrize("fields", [{"padding": "max_length"}, {"max_tokens_per_doc": 3}], ids=str)
def test_fields_of_scores_are_refused_by_name(encoder, fields):
    (name,) = fields
    assert name in refusal(encoder, "/score", {"text_1": "a", "text_2": "b"} | fields)


def test_template_variables_reach_a_reranker_s_template(tmp_path):
    folder = task_cases.write_saved_reranker(tmp_path)
    (folder / "chat_template.jinja").write_text("{{ topic }}" + task_cases.PAIR_TEMPLATE)
    with Server(folder) as server:
        plain, longer = (
            server.post("/score", {"text_1": "a", "text_2": "b", "chat_template_kwargs": {"topic": topic}})
            for topic in ("", "xyz")
        )
    assert longer["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"] + 3


def test_chat_logprobs_have_a_list_in_refusal(server):
    """ms-swift's client reads every member of `logprobs` as a list."""
    body = BODIES[CHAT] | GREEDY | {"logprobs": True}
    for reply in (server.post(CHAT, body), *server.events(CHAT, body | {"stream": True})[:-1]):
        assert reply["choices"][0]["logprobs"]["refusal"] == []


def code_of(server, path, body):
    status, text = server.request("POST", path, body)
    assert status == 400, text
    return json.loads(text)["error"]["code"]


def test_a_prompt_past_the_context_has_its_code(server, encoder):
    long = "a" * CONTEXT
    codes = [
        code_of(server, CHAT, chat(long)),
        code_of(server, CHAT, chat(long, stream=True)),
        code_of(server, CHAT, chat("a", max_completion_tokens=CONTEXT)),
        code_of(server, COMPLETE, {"prompt": ["a", long]}),
        server.post("/infer/", {"infer_requests": [chat(long)]})[0]["error"]["code"],
        code_of(encoder, EMBED, {"input": "a " * CONTEXT, "truncate": False}),
        code_of(encoder, "/rerank", {"query": "a", "documents": ["a " * CONTEXT], "truncate": False}),
    ]
    assert set(codes) == {"context_length_exceeded"}
    assert "context_length_exceeded" in refusal(server, CHAT, chat(long))  # where LangChain looks
    assert code_of(server, CHAT, chat("a", top_p=2)) is None


def assert_ids_need_their_special_tokens(server):
    ids = server.post("/tokenize", {"prompt": "a ship"})["tokens"]
    assert column(server.post(EMBED, {"input": [ids]}), "embedding") == column(
        server.post(EMBED, {"input": "a ship", "instruction": ""}), "embedding"
    )
    # OpenAIEmbeddings sends lists of tiktoken's ids, which may or may not be within the vocabulary.
    for foreign in ([64, 65], ids[1:-1], [64, 8448]):
        assert "check_embedding_ctx_length=False" in refusal(server, EMBED, {"input": [foreign]})
    assert server.post(EMBED, {"input": [64, 65], "add_special_tokens": False})["usage"]["prompt_tokens"] == 2


def test_an_encoder_refuses_another_tokenizer_s_ids(encoder):
    assert_ids_need_their_special_tokens(encoder)


def test_so_does_a_decoder_whose_texts_end_in_a_special_token(tmp_path):
    folder = task_cases.write_embedder(tmp_path)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    end = next(token["id"] for token in tokenizer["added_tokens"] if token["content"] == "</s>")
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "</s>", "type_id": 0}}],
        "pair": [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"],
        "special_tokens": {"</s>": {"id": "</s>", "ids": [end], "tokens": ["</s>"]}},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with Server(folder) as server:
        assert_ids_need_their_special_tokens(server)
