"""Mixed traffic for as long as you like, with clients that leave, stall and send nonsense.

    PYTHONPATH=tests/reference .venv/bin/python tests/e2e/soak.py --seconds 1200

It fails on a wrong answer, on a descriptor or a KV page that is not given back, and on memory that grows.
"""

import argparse
import collections
import itertools
import json
import random
import socket
import statistics
import struct
import tempfile
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

import psutil

import golden
from serving import Server, wait_until
from soak_cases import NAME, WORKLOADS, essence
from wire import Wire, ask, head, post

KEY = "sesame"
BEARER = {"Authorization": f"Bearer {KEY}"}
MIB = 2**20
# The allocator's own drift. In 20 minutes, a leak of 200 bytes a request is more.
MEMORY_SLACK = 2 * MIB


def start_server(workload, timeout):
    options = ["--served-model-name", NAME, "-tp", 2, "--threads", 1, "--dtype", "float32"]
    options += ["--max-num-seqs", 12, "--max-unsent-bytes", "100K", *workload.options]
    options += [f"--{name}-timeout={timeout}" for name in ("receive", "send", "idle")]
    return Server(workload.model, *options, env={"TRIREME_API_KEY": KEY}, key=KEY)


class Client:
    """Each public method is one kind of visit."""

    def __init__(self, soak, seed):
        self.soak, self.server = soak, soak.server
        self.random = random.Random(seed)
        self.forsaken = collections.deque()  # (since when, a connection that only the server will close)

    def _request(self, chosen):
        return post(chosen.path, chosen.fresh_body(self.random), BEARER)

    def _forsake(self, wire):
        self.forsaken.append((time.monotonic(), wire))
        while time.monotonic() - self.forsaken[0][0] > 5 * self.soak.timeout:
            self.forsaken.popleft()[1].close()

    def asks(self):
        chosen = self.soak.cases[next(self.soak.turns) % len(self.soak.cases)]
        self.soak.check(chosen, ask(self.server, self._request(chosen)))

    def asks_ahead(self):
        chosen = self.random.sample(self.soak.cases, 3)
        with Wire(self.server, b"".join(map(self._request, chosen))) as wire:
            for each in chosen:
                self.soak.check(each, wire.reply())

    def looks(self):
        for path in ("/health", "/cluster", "/v1/models", "/metrics", "/ui"):
            assert self.server.request("GET", path)[0] == 200

    def leaves(self):
        """Before the request is whole, while it is prepared or waits, or within its answer."""
        long = self.random.choice(self.soak.workload.long)
        data = self._request(self.random.choice([long, self.random.choice(self.soak.cases)]))
        moment = self.random.choice(["sending", "soon", "soon", "answer"])
        with Wire(
            self.server, data[: self.random.randrange(len(data))] if moment == "sending" else data
        ) as wire:
            if moment == "answer":
                wire.reader.peek(1)
            time.sleep(self.random.random() / 50)
            if self.random.random() < 0.5:
                wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def reads_late(self):
        with Wire(self.server, self._request(self.soak.wordy), narrow=True) as wire:
            wire.reader.peek(1)
            time.sleep(self.random.random() / 10)
            self.soak.check(self.soak.wordy, wire.reply())

    def never_reads(self):
        data = self._request(self.random.choice(self.soak.workload.wordy))
        self._forsake(Wire(self.server, data, narrow=True))

    def never_finishes(self):
        data = self._request(self.random.choice(self.soak.cases))
        self._forsake(Wire(self.server, data[: self.random.randrange(len(data))]))

    def is_refused(self):
        data, status = self.random.choice(
            [
                (post("/v1/completions", {"prompt": "a"}), 401),
                (head("POST", "/generate", BEARER | {"Content-Length": str(2**40)}), 413),
                (head("GET", "/health", {"Cookie": "a" * 70_000}), 431),
                (b"GET /health\0 HTTP/1.1\r\n\r\n", 400),
            ]
        )
        assert ask(self.server, data).status == status


VISITS = {
    Client.asks: 30,
    Client.asks_ahead: 2,
    Client.looks: 2,
    Client.leaves: 8,
    Client.reads_late: 1,
    Client.never_reads: 1,
    Client.never_finishes: 2,
    Client.is_refused: 4,
}


class Soak:
    def __init__(self, server, workload, timeout):
        self.server, self.workload, self.timeout = server, workload, timeout
        pids = {"coordinator": server.process.pid} | {f"shard {s['rank']}": s["pid"] for s in server.shards()}
        self.processes = {name: psutil.Process(pid) for name, pid in pids.items()}
        if workload.golden_name:
            golden.assert_matches_in_float32(server, workload.golden_name, longest_prompt=40)
        self.cases, self.wordy = workload.cases, workload.wordy[0]
        self.turns = itertools.count()
        self.known = {}
        for each in [*self.cases, self.wordy]:
            self.known[each] = essence(ask(server, post(each.path, each.body, BEARER)))
            assert self.known[each][0] == each.status, (each, self.known[each])
        self.answers = []  # appending is safe from any thread
        self.visits = []
        self.memory = {name: [] for name in pids}
        self.stopping = False

    def check(self, chosen, reply):
        assert essence(reply) == self.known[chosen], (
            f"{chosen}\ngot {essence(reply)}\nnot {self.known[chosen]}"
        )
        self.answers.append(None)

    def descriptors(self):
        return {name: process.num_fds() for name, process in self.processes.items()}

    def _visit(self, client, first, pause):
        """Every case and kind of visit comes at least once, however slow the machine is."""
        while first or not self.stopping:
            visit = first.pop() if first else client.random.choices(list(VISITS), list(VISITS.values()))[0]
            visit(client)
            self.visits.append(visit.__name__)
            time.sleep(client.random.random() * 2 * pause)

    def _watch(self, running, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end and not wait(running, seconds / 240, FIRST_EXCEPTION).done:
            for name, process in self.processes.items():
                # Without mapped files, whose pages the kernel may take back and so hide a leak.
                sizes = process.memory_info()
                self.memory[name].append(sizes.rss - sizes.shared)

    def run(self, seconds, count, pause):
        clients = [Client(self, seed) for seed in range(count)]
        wait_until(lambda: len(self.processes["coordinator"].net_connections("tcp")) == 1, "a quiet server")
        before = self.descriptors()
        with ThreadPoolExecutor(count) as pool:
            least = [*VISITS] * 2 + [Client.asks] * len(self.cases)
            random.Random(0).shuffle(least)
            firsts = [least[index::count] for index in range(count)]
            running = [pool.submit(self._visit, *pair, pause) for pair in zip(clients, firsts, strict=True)]
            try:
                self._watch(running, seconds)
            finally:
                self.stopping = True
        for client in running:
            client.result()
        wait_until(lambda: self.descriptors() == before, f"the descriptors to return to {before}")
        self.server.wait_until_idle()
        for _, wire in (pair for client in clients for pair in client.forsaken):
            wire.close()
        cluster = self.server.get("/cluster")
        assert cluster["replicas"][0]["restarts"] == 0
        return {
            "right answers": len(self.answers),
            "visits": collections.Counter(self.visits),
            "scheduler": cluster["scheduler"],
            "descriptors before and after": before,
        }

    def memory_by_quarter(self):
        """The median of each quarter of the run. In the first, the caches and the allocator's arenas fill."""
        return {
            name: [
                statistics.median(sizes[i * len(sizes) // 4 : (i + 1) * len(sizes) // 4]) for i in range(4)
            ]
            for name, sizes in self.memory.items()
        }


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workload", choices=WORKLOADS, default="text")
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--pause", type=float, default=0.6, help="a client's mean seconds between visits")
    parser.add_argument("--timeout", type=float, default=10, help="the server's, for clients that stall")
    return parser.parse_args()


def main(arguments, folder):
    workload = WORKLOADS[arguments.workload](folder)
    with start_server(workload, arguments.timeout) as server:
        soak = Soak(server, workload, arguments.timeout)
        report = soak.run(arguments.seconds, arguments.clients, arguments.pause)
        quarters = soak.memory_by_quarter()
        report["MiB by quarter"] = {
            name: [round(size / MIB, 1) for size in row] for name, row in quarters.items()
        }
        report["CPU seconds"] = {
            name: round(sum(each.cpu_times()[:2])) for name, each in soak.processes.items()
        }
        for name, value in report.items():
            print(f"{name}: {json.dumps(value)}")
    for name, sizes in quarters.items():
        assert sizes[3] - sizes[1] <= MEMORY_SLACK, f"the memory of the {name} grows"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(parse_arguments(), Path(scratch))
