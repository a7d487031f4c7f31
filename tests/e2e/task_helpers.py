"""What the tests of forward-only routes share."""

import json
from pathlib import Path

import numpy as np

GOLDEN = Path(__file__).parents[1] / "reference/golden"
EXACT = ("--dtype", "float32", "--threads", 1)


def golden(file, key):
    lines = map(json.loads, (GOLDEN / file).read_text().splitlines())
    return {line["name"]: line[key] for line in lines}


ANSWERS = golden("tasks.jsonl", "answers")


def assert_close(values, expected, tolerance=1e-4):
    assert np.shape(values) == np.shape(expected)
    np.testing.assert_allclose(values, expected, rtol=0, atol=tolerance)


def column(reply, key):
    assert [item["index"] for item in reply["data"]] == list(range(len(reply["data"])))
    return [item[key] for item in reply["data"]]


def refusal(server, path, body):
    status, text = server.request("POST", path, body)
    assert status == 400, text
    return json.loads(text)["error"]["message"]


def chat(*contents, system=None, **fields):
    """A body whose messages take turns between the user and the assistant."""
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]
    return {"messages": ([{"role": "system", "content": system}] if system else []) + messages} | fields


def swift_choice(server, body):
    reply = server.post("/v1/chat/completions", body)
    (choice,) = reply["choices"]
    assert (reply["object"], choice["finish_reason"]) == ("chat.completion", "stop")
    assert reply["usage"]["completion_tokens"] == 1
    return choice


def swift_content(server, body):
    return swift_choice(server, body)["message"]["content"]


def sigmoid(logits):
    return 1 / (1 + np.exp(-np.array(logits)))


def softmax(logits):
    powers = np.exp(np.array(logits))
    return powers / powers.sum(-1, keepdims=True)
