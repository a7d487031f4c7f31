"""An OpenAI-compatible server on loopback whose replies are known, for testing `trireme bench`.

A request's last word picks a fault from FAULTS. Any other request gets `max_tokens` events of one "x" each.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROMPT_TOKENS = 7
CACHED_TOKENS = 2

# Each with the reason that the benchmark must give.
VERSION = "1.2<b>"
FAULTS = {
    "refuse": "HTTP 429: <b>slow down</b>",
    "break": "error in the stream: out of memory",
    "cut": "the stream ended with no finish reason",
    "garble": "an event of the stream is not JSON",
    "empty": "the reply is not a stream of tokens",
}


def prompt_of(body):
    return body["messages"][0]["content"] if "messages" in body else body["prompt"]


def _events(body, fault):
    chat = "messages" in body
    count = body["max_completion_tokens" if chat else "max_tokens"]
    token = {"choices": [{"delta": {"content": "x"}} if chat else {"text": "x"}]}
    opening = [{"choices": [{"delta": {"role": "assistant", "content": ""}}]}] if chat else []
    finish = {"choices": [({"delta": {}} if chat else {"text": ""}) | {"finish_reason": "length"}]}
    usage = {
        "prompt_tokens": PROMPT_TOKENS,
        "completion_tokens": count,
        "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
    }
    faulty = {
        "break": [token, {"error": {"message": "out of memory"}}, "[DONE]"],
        "cut": [token],
        "garble": [token, "{oops", finish, "[DONE]"],
        "empty": ["[DONE]"],
    }
    return faulty.get(fault, [*opening, *[token] * count, finish, {"choices": [], "usage": usage}, "[DONE]"])


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.reply(
            200, json.dumps({"version": VERSION} if self.path == "/version" else {"data": [{"id": "mock"}]})
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            self.reply(200, json.dumps({"tokens": list(range(len(body["prompt"].split())))}))
            return
        self.server.bodies.append(body)
        self.server.last = (self.path, self.headers)
        prompt = prompt_of(body)
        fault = prompt.split()[-1] if isinstance(prompt, str) else None
        if fault == "stall":
            self.server.closing.wait()
        elif fault == "refuse":
            self.reply(429, json.dumps({"error": {"message": "<b>slow down</b>"}}))
        else:
            lines = [event if isinstance(event, str) else json.dumps(event) for event in _events(body, fault)]
            self.reply(200, ": a comment\r\n\r\n" + "".join(f"data: {line}\r\n\r\n" for line in lines))


class MockOpenAI(ThreadingHTTPServer):
    """Keeps the `bodies` of all requests, and the path and headers of the `last`. "stall" gets no reply."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies = []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def prompts(self):
        return [prompt_of(body) for body in self.bodies]
