"""Prints the coordinator's CPU time per step of chat streams, against a shard that computes nothing.

The time is user and system, with the reading of the requests. It is given for the whole process, for the
event loop, and for the busiest other thread. The larger of the last two limits a cluster's tokens per second.
The script uses the build in the folder that TRIREME_BUILD names, or in build/.
"""

import argparse
import contextlib
import ctypes
import http.client
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

BUILD = Path(os.environ.get("TRIREME_BUILD", Path(__file__).parents[2] / "build")).resolve()
TRIREME = BUILD / "trireme"
STAND_IN = BUILD / "benchmarks/idle_shard/mpirun"


@dataclass
class Coordinator:
    pid: int
    port: int

    def cpu_seconds(self) -> float:
        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(self.pid, ctypes.byref(clock)) != 0:
            sys.exit("the server has ended")
        return time.clock_gettime(clock.value)

    def thread_seconds(self) -> dict[int, float]:
        """By thread id. The event loop's id is the process's."""
        tasks = Path(f"/proc/{self.pid}/task").iterdir()
        return {int(task.name): int((task / "schedstat").read_text().split()[0]) / 1e9 for task in tasks}

    def steps(self) -> int:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", "/cluster")
            return int(json.load(connection.getresponse())["scheduler"]["steps"])


@contextlib.contextmanager
def serve(options: argparse.Namespace, scratch: Path) -> Iterator[Coordinator]:
    log = scratch / "log"
    flags = f"--port 0 -tp 1 --device cpu --load-format dummy --max-num-seqs {options.streams}".split()
    flags += ["-dp", str(options.replicas)]
    flags += ["--step-timeout", "86400"]  # the stand-in sends no heartbeats
    environment = os.environ | {"PATH": f"{STAND_IN.parent}{os.pathsep}{os.environ['PATH']}"}
    with log.open("wb") as output:
        server = subprocess.Popen([TRIREME, "serve", options.model, *flags], env=environment, stderr=output)
    try:
        while not (found := re.search(r"listening on http://127\.0\.0\.1:(\d+)\D", log.read_text())):
            if server.poll() is not None:
                sys.exit(f"the server ended while starting:\n{log.read_text()}")
            time.sleep(0.05)
        yield Coordinator(server.pid, int(found[1]))
    finally:
        server.terminate()
        server.wait()


def measure(coordinator: Coordinator, options: argparse.Namespace, seed: int, scratch: Path) -> list[float]:
    """Milliseconds for a step of one replica's streams: of the process, the loop, and the next thread.

    Steps that were not full count by their share.
    """
    prompts = options.streams * options.replicas
    result = scratch / "result.json"
    flags = (
        f"--port {coordinator.port} --backend openai-chat --num-prompts {prompts} --seed {seed} "
        f"--input-len {options.words} --output-len {options.tokens} --disable-tqdm --result-filename"
    ).split()
    steps, seconds, before = coordinator.steps(), coordinator.cpu_seconds(), coordinator.thread_seconds()
    client = subprocess.run([TRIREME, "bench", *flags, result], capture_output=True, text=True)
    if client.returncode != 0:
        sys.exit(f"the load failed:\n{client.stderr}")
    seconds, steps = coordinator.cpu_seconds() - seconds, coordinator.steps() - steps
    threads = {id: after - before.get(id, 0) for id, after in coordinator.thread_seconds().items()}
    parts = [seconds, threads.pop(coordinator.pid), max(threads.values())]
    generated: int = json.loads(result.read_text())["total_output_tokens"]
    costs: list[float] = [1000 * part * options.streams / generated for part in parts]
    print(f"{steps:>7}{generated / steps:>14.1f}" + "".join(f"{cost:>16.2f}" for cost in costs), flush=True)
    return costs


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too few; it must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer and config"
    )
    parser.add_argument("--streams", type=positive, default=256, help="of each replica")
    parser.add_argument("--replicas", type=positive, default=1)
    parser.add_argument("--words", type=positive, default=128, help="in each prompt")
    parser.add_argument("--tokens", type=positive, default=256, help="in each reply")
    parser.add_argument("--rounds", type=positive, default=3, help="their median counts")
    options = parser.parse_args()
    for program in (TRIREME, STAND_IN):
        if not program.exists():
            sys.exit(f"{program} is missing; build the project, or name its build folder in TRIREME_BUILD")

    with tempfile.TemporaryDirectory() as name, serve(options, Path(name)) as server:
        print(f"{'steps':>7}{'tokens/step':>14}{'process, ms':>16}{'event loop':>16}{'next thread':>16}")
        costs = [measure(server, options, seed, Path(name)) for seed in range(options.rounds)]
    process, loop, other = (statistics.median(column) for column in zip(*costs, strict=True))
    print(f"{process:.2f} ms of the coordinator's CPU per step of {options.streams} streams")
    print(f"{loop:.2f} ms on the event loop, and {other:.2f} ms on the busiest other thread")


if __name__ == "__main__":
    main()
