"""Prints what speculative decoding gains, as ratios of decoding speed between servers that take turns.

The time to the first token is left out, except where a model drafts, which has to read the prompt too.
Options that are not listed here go to each `trireme serve`.
"""

import argparse
import contextlib
import http.client
import json
import re
import shlex
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from cells import ratio_cell
from servers import NO_CACHE, Server, Workload, llama_command, serve, trireme_command

CODE = '''def plan_voyage(harbours, fleet, season):
    """Returns the legs of a voyage, with the days and the water that each needs."""
    legs = []
    total_days = 0
    for start, end in zip(harbours, harbours[1:]):
        distance = great_circle(start.position, end.position)
        wind = season.prevailing_wind(start.position)
        if wind.is_against(start.position, end.position):
            speed = min(ship.rowing_speed for ship in fleet)
        else:
            speed = min(ship.sailing_speed(wind) for ship in fleet)
        days = math.ceil(distance / (speed * season.hours_of_daylight))
        water = sum(ship.crew * LITRES_PER_DAY * days for ship in fleet)
        if water > sum(ship.water_capacity for ship in fleet):
            raise ValueError(f"no water for {days} days from {start.name}")
        total_days += days + end.days_in_port
        legs.append(Leg(start, end, days, water))
    return legs, total_days
'''
TOPICS = [
    "a lighthouse keeper",
    "the first snow",
    "a lost letter",
    "a night market",
    "an old orchard",
    "a storm",
]


@dataclass(frozen=True)
class Work:
    prompt: str  # where {} stands for a topic
    temperature: float
    streams: int
    tokens: int


COPY = Work(f"Repeat this code exactly.\n\n```python\n{CODE}```", 0, 1, 220)
EDIT = Work(f"```python\n{CODE}```\nRewrite this code, and replace every `ship` with `galley`.", 0, 1, 220)
PROSE = Work("Write a long story about {}.", 1, 1, 128)
WORKS = {"copy": COPY, "edit": EDIT, "prose": PROSE, "crowd": Work(PROSE.prompt, 1, 48, 64)}
WORKS["greedy"] = Work(PROSE.prompt, 0, 1, 128)


@dataclass(frozen=True)
class Stream:
    first_at: float
    last_at: float
    text: str


def stream(server: Server, work: Work, seed: int) -> Stream:
    content = work.prompt.replace("{}", TOPICS[seed % len(TOPICS)])
    body: dict[str, Any] = {"messages": [{"role": "user", "content": content}], "max_tokens": work.tokens}
    body |= {"temperature": work.temperature, "seed": seed, "ignore_eos": True, "stream": True}
    times, text = [], ""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        reply = connection.getresponse()
        if reply.status != 200:
            raise SystemExit(f"the server answered {reply.status}: {reply.read().decode(errors='replace')}")
        for line in reply:
            if line.startswith(b"data: {") and (
                piece := json.loads(line[6:])["choices"][0]["delta"].get("content")
            ):
                times.append(time.perf_counter())
                text += piece
    return Stream(times[0], time.perf_counter(), text)


def measure(server: Server, work: Work, seed: int, with_prompt: bool) -> tuple[float, list[str]]:
    """Tokens per second, and the replies."""
    start = time.perf_counter()
    with ThreadPoolExecutor(work.streams) as pool:
        streams = list(pool.map(lambda i: stream(server, work, seed * work.streams + i), range(work.streams)))
    start = start if with_prompt else min(each.first_at for each in streams)
    speed = work.streams * (work.tokens - (not with_prompt)) / (max(each.last_at for each in streams) - start)
    return speed, [each.text for each in streams]


def drafted(server: Server) -> list[float]:
    """How many tokens were verified, and how many accepted."""
    metrics = server.request("/metrics")[1].decode()
    pattern = r"^vllm:spec_decode_num_{}_tokens_total\S* (\S+)$"
    return [
        sum(map(float, re.findall(pattern.format(kind), metrics, re.M))) for kind in ("draft", "accepted")
    ]


def compare(ours: Server, other: Server, name: str, options: argparse.Namespace) -> None:
    work = WORKS[name]
    before = drafted(ours)
    speeds = []
    for seed in range(options.rounds):
        order = [ours, other][:: 1 if seed % 2 else -1]
        found = {server: measure(server, work, seed, options.config is not None) for server in order}
        if not options.llama_server and found[ours][1] != found[other][1]:
            raise SystemExit(f"speculation changed a reply of {name}")
        speeds.append((found[ours][0], found[other][0]))
    verified, accepted = (now - then for now, then in zip(drafted(ours), before, strict=True))
    medians = " | ".join(f"{statistics.median(column):.1f}" for column in zip(*speeds, strict=True))
    share = accepted / (options.rounds * work.streams * work.tokens)
    ratios = ratio_cell([mine / theirs for mine, theirs in speeds])
    print(f"| {name} | {medians} | {ratios} | {share:.0%} | {accepted / max(verified, 1):.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=["copy", "edit", "prose", "crowd"])
    parser.add_argument("--rounds", type=int, default=5, help="the median of their ratios counts")
    parser.add_argument("--config", metavar="JSON", help="a --speculative-config")
    parser.add_argument("--llama-server", metavar="PATH", help="compare with this, not with plain steps")
    parser.add_argument("--gguf", metavar="FILE", help="the model, for llama.cpp")
    parser.add_argument("--llama-options", type=shlex.split, default=["--spec-type", "ngram-simple"])
    options, others = parser.parse_known_args()
    plain = trireme_command(options.model, NO_CACHE, *others)
    config = ["--speculative-config", options.config] if options.config else []
    with serve([*plain, "--speculative-decoding", *config]) as ours:
        threads = sum(s["threads"] for s in json.loads(ours.request("/cluster")[1])["replicas"][0]["shards"])
        if options.llama_server:
            plain = llama_command(options.llama_server, options.gguf, Workload("", 1, 512, 256), threads)
            plain += options.llama_options
        with serve(plain) as other:
            print("| Work | Tokens/s | The other's | Ratio | Output from drafts | Drafts accepted |")
            print("|---|--:|--:|--:|--:|--:|")
            for name in options.works:
                compare(ours, other, name, options)


if __name__ == "__main__":
    main()
