"""Prints how much sooner a restarted server answers a long prompt with --kv-offloading-dir than without.

The files are dropped from the page cache before they are read. Options that are not listed here go to
`trireme serve`.
"""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path

from servers import serve, trireme_command


def drop_from_page_cache(folder: str) -> int:
    """Returns the files' bytes."""
    paths = list(Path(folder).glob("*/*"))
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(path.stat().st_size for path in paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=4000)
    options, others = parser.parse_known_args()
    prompt = random.Random(0).choices(range(100, 30_000), k=options.tokens)

    def answer(*flags: str) -> tuple[float, object]:
        with serve(trireme_command(options.model, *flags, *others)) as server:
            seconds, _ = server.complete(prompt, 1)
            body = {"prompt": prompt, "max_tokens": 16, "temperature": 0, "logprobs": 5}
            return seconds, json.loads(server.request("/v1/completions", body)[1])["choices"]

    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        plain, expected = answer()
        saving, _ = answer("--kv-offloading-dir", folder)
        size = drop_from_page_cache(folder)
        restoring, restored = answer("--kv-offloading-dir", folder)
    if restored != expected:
        raise SystemExit("the restored prefix gave other logprobs")
    print(f"computed: {plain:.2f} s; computed and saved, {size / 2**20:.0f} MiB: {saving:.2f} s")
    print(
        f"restored: {restoring:.3f} s, which is {plain / restoring:.1f} times sooner, with the same logprobs"
    )


if __name__ == "__main__":
    main()
