"""Times loading a tokenizer and encoding 1 MB, in turns with the `tokenizers` library, by CPU time.

Needs a build with -DTRIREME_TESTS=ON, in the folder that TRIREME_BUILD names or in build/.
"""

import argparse
import json
import os
import random
import subprocess
import time
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

ROOT = Path(__file__).parents[1]
SIZE = 2**20


def workloads() -> dict[str, str]:
    """The project's own prose and code, and letters with nothing to split them at."""
    patterns = ["docs/*.md", "model/**/*.[ch]", "coordinator/**/*.[ch]"]
    sources = b"".join(path.read_bytes() for pattern in patterns for path in sorted(ROOT.glob(pattern)))
    return {
        "prose and code": (sources * (SIZE // len(sources) + 1))[:SIZE].decode(errors="ignore"),
        "one word": "".join(random.Random(0).choices("etaoinshrdlu", k=SIZE)),
    }


def time_trireme(folder: Path, text: str) -> tuple[float, float, list[int]]:
    """Seconds to load, seconds to encode, and the ids."""
    runner = Path(os.environ.get("TRIREME_BUILD", ROOT / "build")) / "tests/unit/run_tokenizer"
    request = json.dumps({"encode": text}).encode()
    result = subprocess.run([runner, folder], input=request, stdout=subprocess.PIPE, check=True)
    loaded, encoded = map(json.loads, result.stdout.splitlines())
    return loaded["seconds"], encoded["seconds"], encoded["ids"]


def time_library(folder: Path, text: str) -> tuple[float, float, list[int]]:
    """The same, through the library's fastest call, which tracks no offsets."""
    start = time.process_time()
    library = Tokenizer.from_file(str(folder / "tokenizer.json"))
    library.no_truncation()
    library.no_padding()
    loaded = time.process_time()
    [encoding] = library.encode_batch_fast([text], add_special_tokens=False)
    return loaded - start, time.process_time() - loaded, encoding.ids


def report(name: str, ours: float, theirs: float) -> None:
    print(f"{name:<16}{1000 * ours:>9.1f} ms{1000 * theirs:>11.1f} ms{theirs / ours:>9.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub id or folder"
    )
    parser.add_argument("--rounds", type=int, default=5, help="the best of this many counts")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    folder = Path(options.model)
    if not folder.is_dir():
        folder = Path(hf_hub_download(options.model, "tokenizer.json")).parent

    print(f"{'':<16}{'Trireme':>12}{'tokenizers':>14}{'speed-up':>10}")
    loads = []
    for name, text in workloads().items():
        encodings = []
        for _ in range(options.rounds):
            our_load, our_time, our_ids = time_trireme(folder, text)
            their_load, their_time, their_ids = time_library(folder, text)
            if our_ids != their_ids:
                raise SystemExit(f"the ids differ on {name}")
            loads.append((our_load, their_load))
            encodings.append((our_time, their_time))
        report(name, *map(min, zip(*encodings, strict=True)))
    report("load", *map(min, zip(*loads, strict=True)))


if __name__ == "__main__":
    main()
