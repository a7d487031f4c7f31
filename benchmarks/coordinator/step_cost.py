"""Prints the coordinator's CPU time per step of chat streams, against a shard that computes nothing.

The time is the whole process's, user and system, with the reading of the requests. It uses the build in the
folder that TRIREME_BUILD names, or in build/.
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

    def steps(self) -> int:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", "/cluster")
            return int(json.load(connection.getresponse())["scheduler"]["steps"])


@contextlib.contextmanager
def serve(model: str, streams: int, scratch: Path) -> Iterator[Coordinator]:
    log = scratch / "log"
    flags = f"--port 0 -tp 1 --device cpu --load-format dummy --max-num-seqs {streams}".split()
    flags += ["--step-timeout", "86400"]  # the stand-in sends no heartbeats
    environment = os.environ | {"PATH": f"{STAND_IN.parent}{os.pathsep}{os.environ['PATH']}"}
    with log.open("wb") as output:
        server = subprocess.Popen([TRIREME, "serve", model, *flags], env=environment, stderr=output)
    try:
        while not (found := re.search(r"listening on http://127\.0\.0\.1:(\d+)\D", log.read_text())):
            if server.poll() is not None:
                sys.exit(f"the server ended while starting:\n{log.read_text()}")
            time.sleep(0.05)
        yield Coordinator(server.pid, int(found[1]))
    finally:
        server.terminate()
        server.wait()


def measure(coordinator: Coordinator, options: argparse.Namespace, seed: int, scratch: Path) -> float:
    """Milliseconds for a step of all the streams. Steps that were not full count by their share."""
    result = scratch / "result.json"
    flags = (
        f"--port {coordinator.port} --backend openai-chat --num-prompts {options.streams} --seed {seed} "
        f"--input-len {options.words} --output-len {options.tokens} --disable-tqdm --result-filename"
    ).split()
    steps, seconds = coordinator.steps(), coordinator.cpu_seconds()
    client = subprocess.run([TRIREME, "bench", *flags, result], capture_output=True, text=True)
    if client.returncode != 0:
        sys.exit(f"the load failed:\n{client.stderr}")
    seconds, steps = coordinator.cpu_seconds() - seconds, coordinator.steps() - steps
    generated: int = json.loads(result.read_text())["total_output_tokens"]
    cost: float = 1000 * seconds * options.streams / generated
    print(f"{steps:>7}{generated / steps:>14.1f}{seconds:>10.3f}{cost:>18.2f}", flush=True)
    return cost


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too few; it must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer and config"
    )
    parser.add_argument("--streams", type=positive, default=256)
    parser.add_argument("--words", type=positive, default=128, help="in each prompt")
    parser.add_argument("--tokens", type=positive, default=256, help="in each reply")
    parser.add_argument("--rounds", type=positive, default=3, help="their median counts")
    options = parser.parse_args()
    for program in (TRIREME, STAND_IN):
        if not program.exists():
            sys.exit(f"{program} is missing; build the project, or name its build folder in TRIREME_BUILD")

    with tempfile.TemporaryDirectory() as name, serve(options.model, options.streams, Path(name)) as server:
        print(f"{'steps':>7}{'tokens/step':>14}{'CPU s':>10}{'ms/full step':>18}")
        costs = [measure(server, options, seed, Path(name)) for seed in range(options.rounds)]
    print(f"{statistics.median(costs):.2f} ms of the coordinator's CPU per step of {options.streams} streams")


if __name__ == "__main__":
    main()
