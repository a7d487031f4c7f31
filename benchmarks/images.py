"""The first token after a picture, against transformers, for benchmarks/compare. Alone, it is the peer."""

import argparse
import base64
import importlib
import io
import json
import os
import statistics
import sys
import time

from cells import limits_cell, ratio_cell
from peer import answer_as_peer, start_peer
from random_picture import random_picture
from servers import Server, machine_limits, serve, trireme_command

IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "Describe this picture."}

# Seconds, the prompt's length, and the first token.
Answer = tuple[float, int, int]


def ask_server(server: Server, png: str, edge: int) -> Answer:
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}}
    body = {
        "messages": [{"role": "user", "content": [image, QUESTION]}],
        "mm_processor_kwargs": {"size": {"longest_edge": edge}},
        "max_tokens": 1,
        "temperature": 0,
        "return_token_ids": True,
    }
    start = time.perf_counter()
    status, text = server.request("/v1/chat/completions", body)
    if status != 200:
        raise SystemExit(f"the server answered {status}: {text.decode(errors='replace')}")
    reply = json.loads(text)
    return time.perf_counter() - start, len(reply["prompt_token_ids"]), reply["choices"][0]["token_ids"][0]


def first_token_after_picture(arguments: argparse.Namespace) -> None:
    limits = machine_limits()
    width, height = arguments.picture
    print("| Longest edge | Prompt | Trireme, s | transformers | Ratio | Same token | Limits |")
    print("|--:|--:|--:|--:|--:|--:|---|")
    with (
        start_peer(arguments.python, __file__, arguments.model, "transformers and Pillow") as ask_peer,
        serve(trireme_command(arguments.model, *arguments.options)) as server,
    ):
        ask_peer(random_picture(8, 8, -1), 8)
        ask_server(server, random_picture(8, 8, -1), 8)
        for edge in arguments.edges:
            rounds = []
            for seed in range(arguments.rounds):
                png = random_picture(width, height, edge * 100 + seed)
                first = ask_server(server, png, edge) if seed % 2 else None
                theirs = tuple(ask_peer(png, edge))
                rounds.append((first or ask_server(server, png, edge), theirs))
            ratios = [theirs[0] / ours[0] for ours, theirs in rounds]
            medians = [statistics.median(pair[side][0] for pair in rounds) for side in (0, 1)]
            print(
                f"| {edge} | {rounds[0][0][1]} | {medians[0]:.1f} | {medians[1]:.1f} | "
                f"{ratio_cell(ratios)} | "
                f"{sum(ours[1:] == theirs[1:] for ours, theirs in rounds)} of {len(rounds)} | "
                f"{limits_cell(limits)} |",
                flush=True,
            )


def be_the_peer(name: str) -> None:
    """In float32, which is its fastest on a CPU without bfloat16 products. Its time starts at the file."""
    torch, transformers, pillow = map(importlib.import_module, ("torch", "transformers", "PIL.Image"))
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")
    messages = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]

    def answer(png: str, edge: int) -> Answer:
        start = time.perf_counter()
        inputs = processor(
            text=processor.apply_chat_template(messages, add_generation_prompt=True),
            images=[pillow.open(io.BytesIO(base64.b64decode(png)))],
            size={"longest_edge": edge},
            return_tensors="pt",
        )
        *prompt, token = model.generate(**inputs, max_new_tokens=1, do_sample=False)[0].tolist()
        return time.perf_counter() - start, len(prompt), token

    answer_as_peer(answer)


if __name__ == "__main__":
    be_the_peer(sys.argv[1])
