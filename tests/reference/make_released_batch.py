"""Writes golden/released_batch/: an input, and the output that version 0.1.0 had when it was cut off.

python tests/reference/make_released_batch.py PATH-OF-THAT-VERSION'S-TRIREME
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tiny_models

FOLDER = Path(__file__).resolve().parent / "golden" / "released_batch"

# That version let "b" come twice. Its server had no model named "tiny", so "c" failed.
REQUESTS = [
    {"custom_id": name, "body": {"prompt": f"Hello {place}", "max_tokens": 3, "temperature": 0} | more}
    for place, (name, more) in enumerate(
        [("a", {}), ("b", {}), ("b", {}), ("c", {"model": "tiny"}), ("d", {}), ("e", {}), ("f", {})]
    )
]

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "in.jsonl").write_text("".join(json.dumps(request) + "\n" for request in REQUESTS))
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        (work / "model").mkdir()
        tiny_models.write_model(work / "model", tiny_models.RECIPES["grouped"])
        shutil.copy(FOLDER / "in.jsonl", work)
        command = [Path(sys.argv[1]).resolve(), "run-batch", "model", "-i", "in.jsonl", "-o", "out.jsonl"]
        subprocess.run([*command, "--device", "cpu"], cwd=work, check=True)
        lines = (work / "out.jsonl").read_bytes().splitlines(keepends=True)
    (FOLDER / "out.jsonl").write_bytes(b"".join(lines[:5]) + lines[5][:100])
