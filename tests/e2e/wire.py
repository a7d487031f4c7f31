"""A client that sends and reads when a test tells it to, and not when a library would."""

import http.client
import io
import json
import socket
from dataclasses import dataclass

from serving import DEADLINE_SECONDS

# A route of each shape of error, and where that shape has the message.
ERROR_SHAPES = {
    "/v1/completions": lambda reply: reply["error"]["message"],
    "/infer/": lambda reply: reply["message"],
    "/generate": lambda reply: reply["error_type"] and reply["error"],
    "/v2/models/tiny/infer": lambda reply: reply["error"] if len(reply) == 1 else None,
}


def head(method, path, headers=None):
    lines = [f"{method} {path} HTTP/1.1", *map(": ".join, ({"Host": "test"} | (headers or {})).items())]
    return "\r\n".join([*lines, "", ""]).encode()


def post(path, body, headers=None):
    """`body` is bytes as they are, or a value for JSON."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head("POST", path, {"Content-Length": str(len(data))} | (headers or {})) + data


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    def events(self):
        *events, rest = self.body.decode().split("\n\n")
        assert rest == ""
        data = [event.removeprefix("data: ") for event in events]
        return [item if item == "[DONE]" else json.loads(item) for item in data]

    def refusal(self, status, path="/v1/completions"):
        """The message, which must be in the shape of that path's errors."""
        assert self.status == status, self.body
        message = ERROR_SHAPES[path](self.json())
        assert isinstance(message, str)
        return message


class _SharedReader(io.BufferedReader):
    def close(self):
        """Each reply would close it."""


class Wire:
    """With `narrow`, the kernels hold only some 100 KB of a reply that is not read."""

    def __init__(self, server, data=b"", narrow=False):
        self.socket = socket.socket()
        self.socket.settimeout(DEADLINE_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if narrow:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        self.socket.connect((server.host, server.port))
        if server.tls:
            self.socket = server.tls.wrap_socket(self.socket, server_hostname=server.host)
        self.reader = _SharedReader(socket.SocketIO(self.socket, "rb"))
        self.send(data)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)

    def makefile(self, _mode):
        return self.reader

    def reply(self, method="POST"):
        response = http.client.HTTPResponse(self, method=method)
        response.begin()
        return Reply(response.status, response.headers, response.read())

    def is_closed(self):
        """Waits for the server to send something or to close."""
        return self.reader.peek(1) == b""


def ask(server, data):
    with Wire(server, data) as wire:
        return wire.reply(data.partition(b" ")[0].decode("latin-1"))
