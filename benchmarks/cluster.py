"""What stages, replicas and a lost shard cost. benchmarks/compare runs these."""

import argparse
import contextlib
import dataclasses
import http.client
import itertools
import json
import os
import signal
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cells import ratio_cell
from servers import NO_CACHE, Server, Workload, serve, trireme_command

CROWD = Workload("64 streams, 32 in and 48 out", 64, 32, 48)
RECOVERY_STREAMS = 16


def throughput(servers: Sequence[Server], seed: int) -> float:
    """Output tokens per second, with the crowd shared out evenly. The last server to finish sets the time."""
    share = dataclasses.replace(CROWD, streams=CROWD.streams // len(servers))
    with ThreadPoolExecutor() as pool:
        slowest: float = min(pool.map(lambda server: server.measure(share, seed), servers))
    return len(servers) * slowest


def layouts(arguments: argparse.Namespace) -> None:
    command = trireme_command(arguments.model, NO_CACHE, "--threads", "1", *arguments.options)
    cores = sorted(os.sched_getaffinity(0))
    halves = [",".join(map(str, half)) for half in (cores[: len(cores) // 2], cores[len(cores) // 2 :])]
    if not all(halves):
        raise SystemExit("this needs two cores")
    with contextlib.ExitStack() as stack:
        sides = {
            "two servers": [stack.enter_context(serve(["taskset", "-c", half, *command])) for half in halves],
            "-pp 2": [stack.enter_context(serve([*command, "-pp", "2"]))],
            "-dp 2": [stack.enter_context(serve([*command, "-dp", "2"]))],
        }
        speeds: dict[str, list[float]] = {name: [] for name in sides}
        names = list(sides)
        for seed in range(arguments.rounds):
            for name in names[seed % 3 :] + names[: seed % 3]:
                speeds[name].append(throughput(sides[name], seed))
    print(f"| {CROWD.title} | Tokens/s | Against two servers |\n|---|--:|--:|")
    for name, own in speeds.items():
        ratios = [one / other for one, other in zip(own, speeds["two servers"], strict=True)]
        spread = ratio_cell(ratios)
        print(f"| {name} | {statistics.median(own):.1f} | {spread} |")


def token_times(server: Server, index: int) -> list[float]:
    body = {"prompt": [100 + index] * 8, "max_tokens": 16, "ignore_eos": True, "stream": True}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        times = [time.perf_counter() for line in connection.getresponse() if line.startswith(b'data: {"id"')]
    if len(times) != body["max_tokens"]:
        raise SystemExit(f"a stream has {len(times)} tokens")
    return times


def pause_after_kill(server: Server) -> tuple[float, float]:
    """Seconds until new shards are ready, and the longest gap between two tokens of a stream."""

    def cluster() -> Any:
        time.sleep(0.005)
        return json.loads(server.request("/cluster")[1])

    before = cluster()
    with ThreadPoolExecutor(RECOVERY_STREAMS) as pool:
        streams = pool.map(lambda index: token_times(server, index), range(RECOVERY_STREAMS))
        while cluster()["scheduler"]["steps"] < before["scheduler"]["steps"] + 6:
            pass
        os.kill(before["replicas"][0]["shards"][-1]["pid"], signal.SIGKILL)
        killed_at = time.perf_counter()
        while (now := cluster()["replicas"][0])["state"] != "ready" or now["restarts"] == before["replicas"][
            0
        ]["restarts"]:
            pass
        restart = time.perf_counter() - killed_at
        return restart, max(
            later - earlier for times in streams for earlier, later in itertools.pairwise(times)
        )


def recovery(arguments: argparse.Namespace) -> None:
    with serve(trireme_command(arguments.model, *arguments.options)) as server:
        restarts, gaps = zip(*(pause_after_kill(server) for _ in range(arguments.rounds)), strict=True)
    print(f"| After kill -9, with {RECOVERY_STREAMS} streams | Median, s | Longest |\n|---|--:|--:|")
    for name, seconds in (("Until ready", restarts), ("Gap in a stream, with the re-prefill", gaps)):
        print(f"| {name} | {statistics.median(seconds):.2f} | {max(seconds):.2f} |")
