"""Every kind of reply has the shape that its protocol's own OpenAPI file gives it."""

import json

import jsonschema
import pytest

from api_specs import validate

HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"max_tokens": 3, "ignore_eos": True}


def error_of(server, method, path, body=None):
    status, text = server.request(method, path, body)
    assert status >= 400
    return json.loads(text)


def test_a_wrong_shape_is_noticed():
    with pytest.raises(jsonschema.ValidationError):
        validate("tgi.json", "GenerateResponse", {"generated_text": "a", "details": {"tokens": []}})


@pytest.mark.parametrize(
    "fields", [{}, {"n": 2, "logprobs": True, "top_logprobs": 2, "return_details": True}]
)
def test_openai_chats(server, fields):
    path, body = "/v1/chat/completions", {"messages": HELLO} | SHORT | fields
    listed = server.post("/infer/", {"infer_requests": [body]})
    validate("openai.json", "CreateChatCompletionResponse", server.post(path, body), *listed)
    *chunks, done = server.events(path, body | {"stream": True, "stream_options": {"include_usage": True}})
    assert done == "[DONE]"
    validate("openai.json", "CreateChatCompletionStreamResponse", *chunks)


@pytest.mark.parametrize("fields", [{}, {"n": 2, "logprobs": 2, "return_token_ids": True}])
def test_openai_completions(server, fields):
    path, body = "/v1/completions", {"prompt": ["a", "b"]} | SHORT | fields
    # One schema is for replies and chunks, and it leaves out the null reason of an unfinished choice.
    *_, last, _ = server.events(path, body | {"stream": True})
    validate("openai.json", "CreateCompletionResponse", server.post(path, body), last)


def test_openai_models_and_errors(server):
    validate("openai.json", "ListModelsResponse", server.get("/v1/models"))
    errors = [error_of(server, "POST", "/v1/completions", body) for body in ({}, {"model": "other"})]
    validate("openai.json", "ErrorResponse", *errors)


def test_tgi(server):
    parameters = {"max_new_tokens": 3, "details": True, "top_n_tokens": 2}
    body = {"inputs": "Hello", "parameters": parameters}
    best = {"parameters": parameters | {"best_of": 2, "do_sample": True, "decoder_input_details": True}}
    replies = [server.post("/generate", body), server.post("/generate", body | best), *server.post("/", body)]
    validate("tgi.json", "GenerateResponse", *replies)
    validate("tgi.json", "StreamResponse", *server.events("/generate_stream", body))
    validate("tgi.json", "Info", server.get("/info"))
    validate("tgi.json", "ErrorResponse", error_of(server, "POST", "/generate", {}))


def test_kserve_inference(server):
    file = "kserve_open_inference_rest.yaml"
    prompt = {"name": "prompt", "shape": [1], "datatype": "BYTES", "data": ["Hello"]}
    body = {"inputs": [prompt], "parameters": SHORT}
    validate(file, "metadata_server_response", server.get("/v2"))
    validate(file, "metadata_model_response", server.get("/v2/models/tiny"))
    validate(file, "metadata_model_error_response", error_of(server, "GET", "/v2/models/other"))
    validate(file, "inference_response", server.post("/v2/models/tiny/infer", body))
    validate(file, "inference_error_response", error_of(server, "POST", "/v2/models/tiny/infer", {}))


def test_kserve_generate(server):
    file, path = "kserve_generate_rest.yaml", "/v2/models/tiny/versions/1/generate"
    body = {"text_input": "Hello", "parameters": SHORT | {"details": True}}
    validate(file, "GenerateResponse", server.post(path, body))
    validate(file, "GenerateStreamResponse", *server.events(f"{path}_stream", body))
    validate(file, "GenerateErrorResponse", error_of(server, "POST", path, {}))
