"""Each fuzz target runs its seeds, and the inputs that once made it fail."""

import os
import subprocess
from pathlib import Path

import pytest

from fuzz_seeds import SEEDS, write_model, write_seeds
from serving import DEADLINE_SECONDS, TRIREME

CORPUS = Path(__file__).parents[1] / "fuzz" / "corpus"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder)
    return folder


@pytest.mark.parametrize("target", SEEDS)
def test_the_corpus_breaks_nothing(tmp_path, model, target):
    write_seeds(tmp_path / "seeds", target)
    inputs = [str(path) for path in (*tmp_path.glob("seeds/*"), *CORPUS.glob(f"{target}/*"))]
    result = subprocess.run(
        [TRIREME.parent / "tests" / "fuzz" / f"fuzz_{target}", *inputs],
        env=os.environ | {"TRIREME_FUZZ_MODEL": str(model)},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=DEADLINE_SECONDS,
    )
    assert result.returncode == 0, result.stdout[-200:] + result.stderr
    assert result.stdout.splitlines() == inputs
