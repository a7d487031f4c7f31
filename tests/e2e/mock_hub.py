"""A model hub on loopback. Like the public one, it pages listings and keeps large files on another host."""

import contextlib
import functools
import hashlib
import json
import os
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPOSITORY = "owner/model"
FILES_PER_PAGE = 3


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".gguf"))


@functools.lru_cache(64)
def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@functools.lru_cache(64)
def content_hash(name, data):
    return hashlib.sha256(data).hexdigest() if is_large(name) else git_hash(data)


@dataclass
class Request:
    at_storage: bool
    path: str
    headers: dict


class Listener(ThreadingHTTPServer):
    request_queue_size = 64


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.send_body(body, self.server.hub.bytes_per_second)

    def send_body(self, body, bytes_per_second):
        if not bytes_per_second:
            return self.wfile.write(body)
        began, step = time.monotonic(), bytes_per_second // 100
        for start in range(0, len(body), step):
            time.sleep(max(0, began + min(start + step, len(body)) / bytes_per_second - time.monotonic()))
            self.wfile.write(body[start : start + step])

    def refuse(self, status, code):
        self.reply(status, b"{}", {"X-Error-Code": code})

    def send_file(self, data, headers=None, share=1):
        """Sends the requested range, but ends the connection after this `share` of it."""
        first, last = self.headers.get("Range", "0-").removeprefix("bytes=").split("-")
        first, last = int(first), int(last or len(data) - 1)
        body = memoryview(data)[first : last + 1]
        if "Range" in self.headers:
            headers = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
        headers = (headers or {}) | {"Content-Length": len(body)}
        self.reply(206 if "Range" in self.headers else 200, body[: int(share * len(body))], headers)

    def do_GET(self):
        hub = self.server.hub
        at_storage = self.server is hub.storage
        hub.requests.append(Request(at_storage, self.path, dict(self.headers)))
        if at_storage:
            _, commit, name = unquote(self.path).split("/", 2)
            try:
                send = hub.faults.pop(0)
            except IndexError:
                send = Handler.send_file
            send(self, hub.commits[commit][name])
        else:
            self.route(hub, urlsplit(self.path))

    do_HEAD = do_GET

    def route(self, hub, url):
        path = url.path.removeprefix("/api/models")
        if not f"{path}/".startswith(f"/{REPOSITORY}/"):
            return self.refuse(401, "RepoNotFound")
        action, revision, name = (*map(unquote, path.split("/", 5)[3:]), "", "", "")[:3]
        commit = hub.refs.get(revision or "main", revision)
        if commit not in hub.commits:
            return self.refuse(404, "RevisionNotFound")
        files = hub.commits[commit]
        allowed = not hub.token or self.headers["Authorization"] == f"Bearer {hub.token}"

        if action == "tree":
            self.send_tree(hub, files, url, allowed)
        elif action != "resolve":
            model = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            self.reply(200, json.dumps(model).encode())
        elif not allowed:
            self.refuse(401, "GatedRepo")
        elif name not in files:
            self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        elif is_large(name):
            storage = f"{hub.address or 'localhost'}:{hub.storage.server_port}"
            headers = {
                "Location": f"http://{storage}/{commit}/{quote(name)}",
                "X-Repo-Commit": commit,
                "X-Linked-Etag": f'"{content_hash(name, files[name])}"',
                "X-Linked-Size": len(files[name]),
            }
            self.reply(302, b"Found", headers)
        else:
            self.send_file(files[name], {"X-Repo-Commit": commit, "ETag": f'"{git_hash(files[name])}"'})

    def send_tree(self, hub, files, url, allowed):
        entries = []
        for name, data in files.items():
            entry = {"type": "file", "path": name, "size": len(data), "oid": git_hash(data)}
            if is_large(name):
                digest = content_hash(name, data) if allowed else "*" * 64
                entry["lfs"] = {"oid": digest, "size": len(data), "pointerSize": 134}
            entries.append(entry | hub.listing_changes.get(name, {}))
        first = int(parse_qs(url.query).get("cursor", ["0"])[0])
        end = first + FILES_PER_PAGE
        links = {"Link": f'<{hub.url}{url.path}?cursor={end}>; rel="next"'} if end < len(entries) else {}
        self.reply(200, json.dumps(entries[first:end]).encode(), links)


class MockHub:
    def __init__(self, tls=None, address=None):
        """With an `address`, both servers listen there, and go by that name."""
        self.address = address
        self.commits = {}
        self.refs = {}
        self.requests = []
        self.token = None  # makes the model gated
        self.faults = []  # each answers one request for a large file: fault(handler, data)
        self.listing_changes = {}  # by file name, what to say in place of the truth
        self.bytes_per_second = None  # of each connection
        self.front = self._listen(tls)
        self.storage = self._listen(None)
        self.url = f"{'https' if tls else 'http'}://{address or '127.0.0.1'}:{self.front.server_port}"

    def _listen(self, tls, port=0):
        listener = Listener((self.address or "127.0.0.1", port), Handler)
        listener.hub = self
        if tls:
            listener.socket = tls.wrap_socket(listener.socket, server_side=True)
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        return listener

    def close(self):
        for listener in (self.front, self.storage):
            listener.shutdown()
            listener.server_close()

    def reopen(self):
        """Listens on the same ports again after `close`, without TLS."""
        self.storage = self._listen(None, self.storage.server_port)
        self.front = self._listen(None, self.front.server_port)

    def publish(self, files, ref="main"):
        """Adds a commit with these files, by name, and returns its hash."""
        commit = git_hash(b"commit %d" % len(self.commits))
        self.commits[commit] = files
        self.refs[ref] = commit
        return commit

    def downloads(self):
        """The Range header, or None, of each request for a large file."""
        return [request.headers.get("Range") for request in self.requests if request.at_storage]


def hub_environment(hub, home):
    """Nothing of the user's own hub settings, token included, reaches a command with these variables."""
    prefixes = ("HF_", "HUGGING", "TRANSFORMERS_", "SSL_CERT_", "CURL_CA_", "XDG_CACHE_")
    cleared = dict.fromkeys(name for name in os.environ if name.startswith(prefixes))
    return cleared | {"HF_HOME": home, "HF_ENDPOINT": f"{hub.url}/", "no_proxy": "*"}
