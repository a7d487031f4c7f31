"""Times a burst of TLS handshakes beside open streams, on loopback.

Real clients compute on their own machines, so the clients here do their arithmetic while the clock is
stopped. The burst's time is the sum of two waits: for the answers to all ClientHellos, and for the replies to
all Finished messages, each of which comes with a request for /health. Options that are not listed here go to
`trireme serve`.
"""

import argparse
import contextlib
import json
import resource
import selectors
import socket
import ssl
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from servers import TRIREME, serve, trireme_command

KEYS = {"ec": "ec -pkeyopt ec_paramgen_curve:P-256", "rsa2048": "rsa:2048", "rsa4096": "rsa:4096"}
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
PATIENCE_SECONDS = 60
BETWEEN_LOOKS = 20  # clients that are served between two looks at the streams


class Client:
    """A connection whose TLS runs in memory, apart from its socket."""

    socket: socket.socket

    def __init__(self, context: ssl.SSLContext) -> None:
        self.received, self.unsent = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.received, self.unsent, server_hostname="127.0.0.1")
        with contextlib.suppress(ssl.SSLWantReadError):
            self.tls.do_handshake()

    def flush(self) -> None:
        self.socket.sendall(self.unsent.read())

    def greet(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS)
        self.flush()

    def receive(self) -> None:
        data = self.socket.recv(65536)
        if not data:
            raise SystemExit("the server has closed a connection")
        self.received.write(data)

    def prepare(self, request: bytes) -> None:
        """Completes this side of the handshake, and sends nothing yet."""
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                self.tls.do_handshake()
                break
            self.flush()
            self.receive()
        self.tls.write(request)

    def has_reply(self) -> bool:
        try:
            return self.tls.read(65536).startswith(b"HTTP/1.1 200")
        except ssl.SSLWantReadError:
            return False


class Watch:
    """Reads what arrives for the burst's clients and for the streams, and keeps the streams' longest gap."""

    def __init__(self, streams: Sequence[Client]) -> None:
        self.clients, self.streams = selectors.DefaultSelector(), selectors.DefaultSelector()
        self.heard_at = dict.fromkeys(streams, 0.0)
        self.longest_gap = 0.0
        for stream in streams:
            self.streams.register(stream.socket, selectors.EVENT_READ, stream)

    def start_clock(self) -> float:
        now = time.perf_counter()
        self.heard_at = dict.fromkeys(self.heard_at, now)
        return now

    def read_streams(self) -> None:
        now = time.perf_counter()
        self.longest_gap = max([self.longest_gap, *(now - at for at in self.heard_at.values())])
        for key, _ in self.streams.select(0):
            key.data.receive()
            self.heard_at[key.data] = now

    def send(self, clients: Sequence[Client], port: int | None = None) -> None:
        """With a port, the clients connect first."""
        for index, client in enumerate(clients):
            if port:
                client.greet(port)
            else:
                client.flush()
            self.clients.register(client.socket, selectors.EVENT_READ, client)
            if index % BETWEEN_LOOKS == 0:
                self.read_streams()

    def collect(self, wants_reply: bool) -> dict[Client, float]:
        """Returns when each client got its answer."""
        answered_at = {}
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.clients.get_map():
            if time.monotonic() > deadline:
                raise SystemExit("the server has stalled")
            time.sleep(0.005)  # few wake-ups leave more of the cores to the server
            self.read_streams()
            for key, _ in self.clients.select(0)[: 10 * BETWEEN_LOOKS]:
                key.data.receive()
                if not wants_reply or key.data.has_reply():
                    answered_at[key.data] = time.perf_counter()
                    self.clients.unregister(key.fileobj)
        return answered_at


def open_stream(context: ssl.SSLContext, port: int, tokens: int) -> Client:
    body = json.dumps({"prompt": [0], "max_tokens": tokens, "ignore_eos": True, "stream": True}).encode()
    stream = Client(context)
    stream.greet(port)
    stream.prepare(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n")
    stream.tls.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
    stream.flush()
    while not stream.has_reply():
        stream.receive()
    return stream


def measure(context: ssl.SSLContext, port: int, options: argparse.Namespace) -> tuple[float, float, float]:
    """In seconds: the burst, the wait of the client that connects last, and the streams' longest gap."""
    clients = [Client(context) for _ in range(options.clients)]
    streams = [open_stream(context, port, options.tokens) for _ in range(options.streams)]
    watch = Watch(streams)

    start = watch.start_clock()
    watch.send(clients, port)
    last_sent_at = time.perf_counter()
    answered_at = watch.collect(wants_reply=False)
    seconds = max(answered_at.values()) - start

    for client in clients:
        client.prepare(HEALTH)
    start = watch.start_clock()
    watch.send(clients)
    seconds += max(watch.collect(wants_reply=True).values()) - start
    for client in (*clients, *streams):
        client.socket.close()
    return seconds, answered_at[clients[-1]] - last_sent_at, watch.longest_gap


@contextlib.contextmanager
def certificate(key: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "both.pem")
        command = f"openssl req -x509 -nodes -newkey {KEYS[key]} -subj /CN=localhost -keyout - -out -"
        command += " -addext subjectAltName=IP:127.0.0.1"
        path.write_bytes(subprocess.run(command.split(), check=True, capture_output=True).stdout)
        yield path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=2000)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=8000, help="of each stream, which must outlast a round")
    parser.add_argument("--key", choices=KEYS, default="ec", help="of the certificate")
    parser.add_argument("--group", help="the clients' key exchange, such as X25519; by default the system's")
    parser.add_argument("--rounds", type=int, default=3, help="their median counts, and the longest gap")
    parser.add_argument("--against", help="another build of the trireme program, to measure first")
    options, others = parser.parse_known_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with certificate(options.key) as path:
        context = ssl.create_default_context(cafile=path)
        if options.group:
            context.set_ecdh_curve(options.group)
        arguments = trireme_command(options.model, "--ssl-certfile", str(path), *others)[1:]
        print(f"{'burst, s':>9}{'last client, ms':>17}{'longest gap, ms':>17}")
        for program in filter(None, (options.against, TRIREME)):
            with serve([program, *arguments], context) as server:
                rounds = [measure(context, server.port, options) for _ in range(options.rounds)]
            bursts, waits, gaps = zip(*rounds, strict=True)
            burst, wait = statistics.median(bursts), statistics.median(waits)
            print(f"{burst:>9.2f}{wait * 1e3:>17.0f}{max(gaps) * 1e3:>17.0f}  {program}", flush=True)


if __name__ == "__main__":
    main()
