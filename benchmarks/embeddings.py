"""Embedding throughput against sentence-transformers, for benchmarks/compare. Run alone, it is the peer."""

import argparse
import array
import base64
import importlib
import json
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Sequence

from cells import limits_cell, ratio_cell
from peer import answer_as_peer, start_peer
from servers import Server, machine_limits, serve, trireme_command

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = """the a of to and in that was with for on by from ship oar harbour rower sail storm island city
fleet bronze ram captain wind coast trade grain olive war peace treaty council citizen temple market built
carried turned sank waited crossed quickly slowly northern ancient narrow heavy three hundred trireme
shipwright, sea."""

Vectors = list[Sequence[float]]


def sentences(count: int, seed: int) -> list[str]:
    """Log-normal lengths: half have under 16 words, and one in twenty has over 60."""
    generator = random.Random(seed)
    lengths = (min(math.ceil(generator.lognormvariate(math.log(16), 0.8)), 180) for _ in range(count))
    return [" ".join(generator.choices(WORDS.split(), k=length)) for length in lengths]


def ask_server(server: Server, texts: list[str]) -> tuple[float, Vectors]:
    start = time.perf_counter()
    status, reply = server.request("/v1/embeddings", {"input": texts, "encoding_format": "base64"})
    if status != 200:
        raise SystemExit(f"the server answered {status}: {reply.decode(errors='replace')}")
    vectors: Vectors = [
        array.array("f", base64.b64decode(item["embedding"])) for item in json.loads(reply)["data"]
    ]
    return time.perf_counter() - start, vectors


def cosine(one: Sequence[float], other: Sequence[float]) -> float:
    return sum(x * y for x, y in zip(one, other, strict=True)) / math.hypot(*one) / math.hypot(*other)


def against_sentence_transformers(arguments: argparse.Namespace) -> None:
    limits = machine_limits()
    print("| Peer's batch | Trireme, sentences/s | sentence-transformers | Ratio | Least cosine | Limits |")
    print("|--:|--:|--:|--:|--:|---|")
    with (
        start_peer(arguments.python, __file__, arguments.model, "sentence-transformers") as ask_peer,
        serve(trireme_command(arguments.model, *arguments.options)) as server,
    ):
        for batch_size in arguments.batch_sizes:
            ours, theirs = [], []
            cosines: list[float] = []
            ask_peer(sentences(batch_size, -1), batch_size)
            ask_server(server, sentences(batch_size, -1))
            for seed in range(arguments.rounds):
                texts = sentences(arguments.sentences, seed)
                first = ask_server(server, texts) if seed % 2 else None
                seconds, wanted = ask_peer(texts, batch_size)
                own_seconds, vectors = first or ask_server(server, texts)
                ours.append(len(texts) / own_seconds)
                theirs.append(len(texts) / seconds)
                cosines += map(cosine, vectors, wanted)
            ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
            print(
                f"| {batch_size} | {statistics.median(ours):.1f} | {statistics.median(theirs):.1f} | "
                f"{ratio_cell(ratios)} | "
                f"{min(cosines):.6f} | {limits_cell(limits)} |",
                flush=True,
            )


def be_the_peer(name: str) -> None:
    """Its time is that of `encode` alone, which sorts the texts by length to pad less."""
    importlib.import_module("torch").set_num_threads(len(os.sched_getaffinity(0)))
    model = importlib.import_module("sentence_transformers").SentenceTransformer(name, device="cpu")

    def answer(texts: list[str], batch_size: int) -> tuple[float, Vectors]:
        start = time.perf_counter()
        vectors = model.encode(texts, batch_size=batch_size)
        return time.perf_counter() - start, vectors.tolist()

    answer_as_peer(answer)


if __name__ == "__main__":
    be_the_peer(sys.argv[1])
