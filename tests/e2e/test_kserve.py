"""KServe v2 over REST, through Triton's own client where it has a call."""

import contextlib
import http.client
import json
from urllib.parse import quote

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tiny_models import ANSWER, CONTEXT

INFER = "/v2/models/tiny/infer"
TYPES = {"max_new_tokens": np.uint32, "temperature": np.float32, "top_k": np.int8, "random_seed": np.uint64}


def connect(server):
    return contextlib.closing(triton.InferenceServerClient(f"127.0.0.1:{server.port}"))


def infer(server, binary=True, **values):
    tensors = []
    for name, value in values.items():
        array = np.array([value], TYPES.get(name, object))
        tensors.append(triton.InferInput(name, [1], np_to_triton_dtype(array.dtype)))
        tensors[-1].set_data_from_numpy(array, binary_data=binary)
    outputs = None if binary else [triton.InferRequestedOutput("text", binary_data=False)]
    with connect(server) as client:
        result = client.infer(server.name, tensors, outputs=outputs, request_id="mine")
    assert (result.get_response()["id"], result.get_response()["model_name"]) == ("mine", server.name)
    assert ("data" in result.get_output("text")) != binary
    (texts,) = result.as_numpy("text")
    return [text.decode() if binary else text for text in texts]


def chat(server, messages, **fields):
    choices = server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 8} | fields)["choices"]
    return [choice["message"]["content"] for choice in choices]


def test_health_and_metadata(server):
    with connect(server) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("tiny") and client.is_model_ready("tiny", "1")
        assert not client.is_model_ready("tiny", "2") and not client.is_model_ready("other")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        metadata = client.get_model_metadata("tiny")
        with pytest.raises(InferenceServerException, match="other"):
            client.get_model_metadata("other")
    assert {"prompt", "system_message", "chat_history", *TYPES} <= {
        each["name"] for each in metadata["inputs"]
    }
    assert metadata["outputs"] == [{"name": "text", "datatype": "BYTES", "shape": [-1, -1]}]


@pytest.mark.parametrize("binary", [True, False])
def test_tensors_are_a_chat(server, reciter, binary):
    assert infer(reciter, binary, prompt="Hello") == [ANSWER]  # its name has slashes

    history = [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": "b"},
    ]
    messages = [{"role": "system", "content": "Row."}, *history, {"role": "user", "content": "é\0😀"}]
    tensors = {
        "prompt": "é\0😀",
        "system_message": "Row.",
        "chat_history": json.dumps(history),
        "max_new_tokens": 8,
    }
    assert infer(server, binary, **tensors) == chat(server, messages, temperature=0)

    tensors |= {"temperature": 1.5, "top_k": -1, "random_seed": 2**63 + 1, "extra_params": '{"n": 2}'}
    sampled = infer(server, binary, **tensors)
    assert sampled == chat(server, messages, temperature=1.5, top_p=0.95, seed=2**63 + 1, n=2)
    assert len(set(sampled)) == 2


def test_seed_zero_is_no_seed(server):
    tensors = {"prompt": "a", "temperature": 5, "top_k": 0, "random_seed": 0, "max_new_tokens": 16}
    assert len({infer(server, **tensors)[0] for _ in range(3)}) > 1


def tensor(name, value, datatype="BYTES", **others):
    return {"name": name, "shape": [1], "datatype": datatype, "data": [value]} | others


PROMPT = tensor("prompt", "a")


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({}, "inputs"),
        ({"inputs": []}, "prompt"),
        ({"inputs": [PROMPT, PROMPT]}, "twice"),
        ({"inputs": [tensor("prompt", "a", shape=[2])]}, "shape"),
        ({"inputs": [tensor("prompt", "a", data=["a", "b"])]}, "one element"),
        ({"inputs": [tensor("prompt", 7, "INT32")]}, "prompt"),
        ({"inputs": [PROMPT, tensor("top_k", 1, "FP16")]}, "datatype"),
        ({"inputs": [PROMPT, tensor("max_new_tokens", CONTEXT, "UINT32")]}, "max_new_tokens"),
        ({"inputs": [PROMPT, tensor("unheard_of", "a")]}, "unheard_of"),
        ({"inputs": [PROMPT, tensor("prompt_images", '["AAAA"]')]}, "prompt_images"),
        ({"inputs": [PROMPT, tensor("chat_history", "[")]}, "chat_history"),
        ({"inputs": [PROMPT, tensor("extra_params", '{"typical_p": 0.5}')]}, "typical_p"),
        ({"inputs": [PROMPT], "outputs": [{"name": "logits"}]}, "logits"),
        ({"inputs": [PROMPT], "id": 7}, "id must be a string"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tensors(server, body, named):
    status, text = server.request("POST", INFER, body)
    assert status == 400 and named in json.loads(text)["error"]


@pytest.mark.parametrize(
    ("size", "tail", "extra_length", "named"),
    [
        (5, b"\1\0\0\0", 0, "binary_data_size"),
        (5, b"\1\0\0\0ab", 0, "add up"),
        (5, b"\xff\xff\xff\xffa", 0, "one element"),
        (2, b"\1\0", 0, "one element"),
        (5, b"\1\0\0\0\xff", 0, "UTF-8"),
        (5, b"\1\0\0\0a", 6, "Inference-Header-Content-Length"),
    ],
)
def test_bad_binary_data(server, size, tail, extra_length, named):
    head = json.dumps({"inputs": [tensor("prompt", "", data=None, parameters={"binary_data_size": size})]})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        headers = {"Inference-Header-Content-Length": len(head) + extra_length}
        connection.request("POST", INFER, head.encode() + tail, headers)
        reply = connection.getresponse()
        assert reply.status == 400 and named in json.load(reply)["error"]


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({}, ANSWER, "eos_token"),
        ({"max_tokens": 2, "exclude_input_in_output": False}, "GoHi", "length"),
        ({"stop": ["STOP"]}, "Hi!😀 the", "stop_sequence"),
    ],
)
def test_generate(reciter, fields, text, reason):
    path = f"/v2/models/{quote(reciter.name, safe='')}/generate"
    fields = fields | {"details": True, "temperature": 0}
    body = {"id": "mine", "text_input": "Go", "parameters": fields}
    plain = reciter.post(path, body)
    assert (plain["id"], plain["text_output"], plain["details"]["finish_reason"]) == ("mine", text, reason)
    assert reciter.post(path, {"id": "mine", "text_input": "Go"} | fields) == plain

    events = reciter.events(f"{path}_stream", body)
    assert "".join(event["text_output"] for event in events) == text
    assert [event["token"] for event in events] == plain["details"]["logprobs"]
    assert events[-1]["details"]["finish_reason"] == reason


def test_generate_s_default_length_and_errors(server):
    path = "/v2/models/tiny/generate"
    reply = server.post(path, {"text_input": "a", "ignore_eos": True, "details": True})
    assert len(reply["details"]["logprobs"]) == 20
    for body, named in [
        ({}, "text_input"),
        ({"text_input": "a", "n": 2}, "n"),
        ({"text_input": "a", "x": 1}, "x"),
    ]:
        status, text = server.request("POST", f"{path}_stream", body)
        assert status == 422 and json.loads(text)["error"].startswith(named)
    assert server.request("POST", "/v2/models/other/generate", {"text_input": "a"})[0] == 404
    assert server.request("GET", path)[0] == 405
