"""Prints how a hybrid model's time per token rises with the context, against the time to read the added KV.

The model has the sizes of Qwen3.5-0.8B, with random weights. Both prompts are read once, which takes minutes,
and every round then finds them in the prefix cache. Options that are not listed here go to `trireme serve`.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

from servers import Server, machine_limits, serve, trireme_command

CONFIG = {
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
}
# Six layers have attention, with two KV heads whose keys and values are 256 float16 values each.
KV_BYTES_PER_TOKEN = 6 * 2 * 2 * 256 * 2
TOKENS = 24


def seconds_per_token(server: Server, prompt: list[int]) -> float:
    first, _ = server.complete(prompt, 1)
    more, _ = server.complete(prompt, 1 + TOKENS)
    return (more - first) / TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--short", type=int, default=1024)
    parser.add_argument("--long", type=int, default=32768)
    parser.add_argument("--rounds", type=int, default=9, help="their median counts")
    options, others = parser.parse_known_args()
    long = random.Random(0).choices(range(100_000), k=options.long)
    short = long[::-1][: options.short]
    flags = ["--load-format", "dummy", "--max-model-len", str(options.long + 2 * TOKENS), *others]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        with serve(trireme_command(folder, *flags)) as server:
            for prompt in (short, long):
                seconds, _ = server.complete(prompt, 1)
                print(f"{len(prompt)} tokens are read at {len(prompt) / seconds:.0f} a second", flush=True)
            print(f"{'short, ms':>10}{'long, ms':>10}{'reading, ms':>13}{'ratio':>8}")
            ratios = []
            for _ in range(options.rounds):
                times = [seconds_per_token(server, prompt) for prompt in (short, long)]
                reading = (len(long) - len(short)) * KV_BYTES_PER_TOKEN / machine_limits()["read_gbps"] * 1e-9
                ratios.append((times[1] - times[0]) / reading)
                print(
                    f"{times[0] * 1e3:>10.1f}{times[1] * 1e3:>10.1f}{reading * 1e3:>13.1f}{ratios[-1]:>8.2f}",
                    flush=True,
                )
    print(f"the rise is {statistics.median(ratios):.2f} times the time to read the added KV")


if __name__ == "__main__":
    main()
