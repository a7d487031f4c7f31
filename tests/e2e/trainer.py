"""What a trainer does to a server: it saves new versions of a model, and holds streams open across them."""

import json
import shutil
import struct

import numpy as np

from serving import wait_until

ADMIN = "--enable-admin-routes"
UPDATE = "/update_weights_from_disk"
ENDLESS = {"prompt": [7, 8, 9], "max_tokens": 40_000, "ignore_eos": True, "temperature": 0, "logprobs": 0}

# For each type, how its elements are read, and the highest bit of the mantissa.
_FLOATS = {"BF16": ("<u2", 1 << 6), "F16": ("<u2", 1 << 9), "F32": ("<u4", 1 << 22)}


def trained(model, folder, step=0):
    """Copies a model, and changes every third value of each tensor of floats, unless it is 0.

    `step` is 0, 1 or 2.
    """
    shutil.copytree(model, folder)
    for path in folder.rglob("*.safetensors"):
        content = bytearray(path.read_bytes())
        start = 8 + struct.unpack_from("<Q", content)[0]
        for entry in json.loads(content[8:start]).values():
            if entry.get("dtype") in _FLOATS:
                element, bit = _FLOATS[entry["dtype"]]
                first, end = entry["data_offsets"]
                values = np.frombuffer(memoryview(content)[start + first : start + end], element)[step::3]
                values[values != 0] ^= bit
        path.write_bytes(content)
    return folder


def update(server, folder, **fields):
    reply = server.post(UPDATE, {"model_path": str(folder)} | fields)
    assert reply["success"], reply
    return reply


def refused_update(server, folder, status=400, **fields):
    got, text = server.request("POST", UPDATE, {"model_path": str(folder)} | fields)
    assert got == status and json.loads(text)["success"] is False, text
    return json.loads(text)["message"]


def error_of(server, method, path, body=None):
    """The status and the message of a refusal."""
    status, text = server.request(method, path, body)
    assert status != 200, text
    return status, json.loads(text)["error"]["message"]


def state(server):
    return server.get("/cluster")["state"]


class Rollout:
    """A request that is under way, and would run for a long time if nothing ended it."""

    def __init__(self, server, path="/v1/completions", **fields):
        body = ENDLESS | {"return_token_ids": True, "return_weight_versions": True} | fields
        self._server = server
        self._connection = server.send("POST", path, body)

    def wait_for_tokens(self, count=40):
        """Of any request, from now on."""
        start = self._server.metric("vllm:generation_tokens_total")
        wait_until(lambda: self._server.metric("vllm:generation_tokens_total") >= start + count, "tokens")
        return self

    def text(self):
        reply = self._connection.getresponse()
        text = reply.read().decode()
        self._connection.close()
        return reply.status, text

    def choices(self):
        status, text = self.text()
        assert status == 200, text
        return json.loads(text)["choices"]
