#!/usr/bin/env python3
"""Measures Trireme over HTTP against llama.cpp, OpenVINO, other peers or itself, in alternating runs.

Both servers stay up and take turns, in an order that flips each round. A ratio is the median of the rounds'
own ratios, so a machine whose speed drifts moves both sides of each.
"""

import argparse
import json
import os
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from cells import limits_cell, ratio_cell
from cluster import layouts, recovery
from embeddings import EMBEDDING_MODEL, against_sentence_transformers
from images import IMAGE_MODEL, first_token_after_picture
from peer import start_peer
from random_adapters import RANK, write_adapter
from servers import NO_CACHE, TRIREME, Workload, llama_command, machine_limits, serve, trireme_command

WORKLOADS = {
    "decode": Workload("Decode, one stream", 1, 16, 96),
    "prefill": Workload("Prefill, 512 tokens", 1, 512, 1),
    "batch": Workload("32 streams, 128 in and 128 out", 32, 128, 128),
    "short": Workload("32 streams, 8 in and 32 out", 32, 8, 32),
    "long": Workload("Prefill, 4,096 tokens", 1, 4096, 1),
}
# --quantization, and llama.cpp's nearest format.
PRECISIONS = {"none": "bf16", "int8": "Q8_0", "int4": "Q4_0"}
OPENVINO_PRECISIONS = {"none": "fp16", "int8": "int8"}
WARM_UP = list(range(100, 116))


def take_turns(ours: Callable[[int], float], theirs: Callable[[int], float], rounds: int) -> str:
    """Table cells: both speeds, their ratio with its range, and the machine's limits just before.

    Each side takes a round's seed, and gives its speed.
    """
    limits = machine_limits()
    speeds: tuple[list[float], list[float]] = ([], [])
    for seed in range(rounds):
        for side in (1, 0) if seed % 2 else (0, 1):
            speeds[side].append((ours, theirs)[side](seed))
    ratios = [one / other for one, other in zip(*speeds, strict=True)]
    return (
        f"{statistics.median(speeds[0]):.1f} | {statistics.median(speeds[1]):.1f} | "
        f"{ratio_cell(ratios)} | "
        f"{limits_cell(limits)}"
    )


def alternate(
    ours: Sequence[str], theirs: Sequence[str], workload: Workload, rounds: int, adapters: Sequence[str] = ()
) -> str:
    with serve(ours) as first, serve(theirs) as second:
        for server in (first, second):
            server.complete(WARM_UP, 4)
        for adapter in adapters:
            first.complete([100], 1, model=adapter)
        return take_turns(
            partial(first.measure, workload, adapters=adapters), partial(second.measure, workload), rounds
        )


def against_llama(arguments: argparse.Namespace) -> None:
    threads = int(machine_limits()["threads"])
    print("| Work | Weights | Trireme, tokens/s | llama.cpp | Ratio | Limits |\n|---|---|--:|--:|--:|---|")
    for workload in (WORKLOADS[name] for name in arguments.workloads):
        for precision in arguments.quantization:
            ours = trireme_command(arguments.model, NO_CACHE, "-q", precision, *arguments.options)
            gguf = arguments.gguf.replace("{}", PRECISIONS[precision])
            theirs = llama_command(arguments.llama_server, gguf, workload, threads)
            cells = alternate(ours, theirs, workload, arguments.rounds)
            print(f"| {workload.title} | {PRECISIONS[precision]} | {cells} |", flush=True)


def against_openvino(arguments: argparse.Namespace) -> None:
    script = str(Path(__file__).with_name("openvino_peer.py"))
    print("| Work | Weights | Trireme, tokens/s | OpenVINO | Ratio | Limits |\n|---|---|--:|--:|--:|---|")
    for precision in arguments.quantization:
        folder = arguments.exported.replace("{}", OPENVINO_PRECISIONS[precision])
        with (
            start_peer(arguments.python, script, folder, "openvino-genai") as ask_peer,
            serve(trireme_command(arguments.model, NO_CACHE, "-q", precision, *arguments.options)) as server,
        ):

            def theirs(workload: Workload, seed: int) -> float:
                return workload.speed(ask_peer(workload.streams, workload.inputs, workload.outputs, seed))

            server.complete(WARM_UP, 4)
            for workload in (WORKLOADS[name] for name in arguments.workloads):
                # OpenVINO compiles kernels for each new shape.
                ask_peer(workload.streams, min(workload.inputs, 512), min(workload.outputs, 4), -1)
                cells = take_turns(
                    partial(server.measure, workload), partial(theirs, workload), arguments.rounds
                )
                print(f"| {workload.title} | {OPENVINO_PRECISIONS[precision]} | {cells} |", flush=True)


def other_checkpoint(arguments: argparse.Namespace) -> None:
    ours, theirs = (
        trireme_command(model, NO_CACHE, *arguments.options)
        for model in (arguments.checkpoint, arguments.model)
    )
    print("| Work | The checkpoint, tokens/s | The model | Ratio | Limits |\n|---|--:|--:|--:|---|")
    for workload in (WORKLOADS[name] for name in arguments.workloads):
        print(f"| {workload.title} | {alternate(ours, theirs, workload, arguments.rounds)} |", flush=True)


def two_shards(arguments: argparse.Namespace) -> None:
    common = trireme_command(arguments.model, NO_CACHE, *arguments.options)
    print("| Work | Two shards, tokens/s | One shard | Ratio | Limits |\n|---|--:|--:|--:|---|")
    for workload in (WORKLOADS[name] for name in arguments.workloads):
        cells = alternate([*common, "-tp", "2"], [*common, "-tp", "1"], workload, arguments.rounds)
        print(f"| {workload.title} | {cells} |", flush=True)


def deterministic(arguments: argparse.Namespace) -> None:
    common = trireme_command(arguments.model, NO_CACHE, *arguments.options)
    print("| Work | --deterministic, tokens/s | Without | Ratio | Limits |\n|---|--:|--:|--:|---|")
    for workload in (WORKLOADS[name] for name in arguments.workloads):
        cells = alternate([*common, "--deterministic"], common, workload, arguments.rounds)
        print(f"| {workload.title} | {cells} |", flush=True)


def many_adapters(arguments: argparse.Namespace) -> None:
    common = trireme_command(arguments.model, NO_CACHE, *arguments.options)
    model = Path(subprocess.check_output([TRIREME, "pull", arguments.model], text=True).strip())
    config = json.loads((model / "config.json").read_text())
    workloads = [WORKLOADS[name] for name in arguments.workloads]
    names = [f"adapter-{number}" for number in range(max(each.streams for each in workloads))]
    print("| Work | An adapter each, tokens/s | The base alone | Ratio | Limits |\n|---|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        for seed, name in enumerate(names):
            write_adapter(Path(folder, name), config, seed)
        ours = [*common, "--lora-dir", folder, f"--max-loras={len(names)}", f"--max-lora-rank={RANK}"]
        for workload in workloads:
            cells = alternate(ours, common, workload, arguments.rounds, names[: workload.streams])
            print(f"| {workload.title} | {cells} |", flush=True)


def start_up(arguments: argparse.Namespace) -> None:
    seconds = []
    for _ in range(arguments.rounds):
        start = time.perf_counter()
        with serve(trireme_command(arguments.model, *arguments.options)) as server:
            server.complete(list(range(100, 108)), 1)
            seconds.append(time.perf_counter() - start)
    median = statistics.median(seconds)
    print(f"From exec to the first token: {median:.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")


def shared_prefix(arguments: argparse.Namespace) -> None:
    cold, warm = [], []
    command = trireme_command(arguments.model, *arguments.options)
    with serve([*command, NO_CACHE]) as plain, serve(command) as caching:
        for seed in range(arguments.rounds):
            tokens = random.Random(seed).choices(range(100, 200), k=1064)
            prefix, one, other = tokens[:1000], tokens[1000:1032], tokens[1032:]
            caching.complete(prefix + one, 1)
            warm.append(caching.complete(prefix + other, 1)[0])
            cold.append(plain.complete(prefix + other, 1)[0])
        if caching.complete(prefix + other, 32)[1] != plain.complete(prefix + other, 32)[1]:
            raise SystemExit("the prefix cache changed the output")
    ratio = statistics.median(slow / fast for slow, fast in zip(cold, warm, strict=True))
    print(
        f"First token after 1,000 shared and 32 new tokens: {statistics.median(warm):.3f} s cached, "
        f"{statistics.median(cold):.3f} s not; {ratio:.1f} times sooner, with the same output"
    )


def existing_program(path: str) -> str:
    if not os.access(path, os.X_OK):
        raise argparse.ArgumentTypeError(f"{path} is not a program")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/compare", description=__doc__)
    commands = parser.add_subparsers(required=True)
    runners = {
        "llama": (against_llama, "against llama.cpp's server"),
        "openvino": (against_openvino, "against OpenVINO GenAI"),
        "checkpoint": (other_checkpoint, "a quantized checkpoint against the model that it was made from"),
        "embeddings": (against_sentence_transformers, "against sentence-transformers"),
        "shards": (two_shards, "two shards against one, on the same cores"),
        "deterministic": (deterministic, "with --deterministic against without"),
        "adapters": (many_adapters, "a LoRA adapter for each stream against the base model"),
        "layouts": (layouts, "two stages and two replicas against two independent servers"),
        "recovery": (recovery, "the pause after a shard is killed"),
        "start": (start_up, "from exec to the first token"),
        "prefix": (shared_prefix, "the first token with and without the prefix cache"),
        "images": (first_token_after_picture, "the first token after a picture against transformers"),
    }
    for name, (run, summary) in runners.items():
        command = commands.add_parser(name, help=summary)
        command.set_defaults(run=run)
        command.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
        command.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="COUNT")
        command.add_argument(
            "--options", type=shlex.split, default=[], help="for trireme serve: --options='-tp 2'"
        )
        if name in ("llama", "openvino", "checkpoint", "shards", "deterministic", "adapters"):
            usual = ["batch", "short"] if name == "adapters" else ["decode", "prefill", "batch", "long"]
            command.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=usual)
        if name == "embeddings":
            command.set_defaults(model=EMBEDDING_MODEL)
            command.add_argument("--python", default=sys.executable, help="one with sentence-transformers")
            command.add_argument("--sentences", type=int, default=512, help="in each round")
            command.add_argument("--batch-sizes", nargs="+", type=int, default=[32], help="the peer's")
        if name == "images":
            command.set_defaults(model=IMAGE_MODEL, rounds=3)
            command.add_argument("--python", default=sys.executable, help="one that has transformers")
            command.add_argument("--edges", nargs="+", type=int, default=[512, 2048], help="resolutions")
            command.add_argument("--picture", nargs=2, type=int, default=[800, 800], metavar="SIDE")
        if name == "checkpoint":
            command.add_argument("checkpoint", help="such as one from round_to_w4a16.py")
        if name == "openvino":
            command.add_argument("--python", default=sys.executable, help="one that has openvino-genai")
            command.add_argument("--exported", required=True, help="the same weights; {} is fp16 or int8")
            command.add_argument(
                "--quantization", nargs="+", choices=OPENVINO_PRECISIONS, default=list(OPENVINO_PRECISIONS)
            )
        if name == "llama":
            command.add_argument("--llama-server", required=True, type=existing_program, metavar="PATH")
            command.add_argument("--gguf", required=True, help="the same weights; {} is bf16, Q8_0 or Q4_0")
            command.add_argument("--quantization", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
