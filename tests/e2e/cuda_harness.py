"""Runs the server and the test programs with the CUDA host harness as their plug-in."""

import os
import re
import subprocess

import pytest

from serving import DEADLINE_SECONDS, QUICK_MPIRUN, TRIREME, Server, mpirun

FOLDER = TRIREME.parent / "tests/cuda_host"
PLUGIN = FOLDER / "libtrireme_cuda_harness.so"

needs_harness = pytest.mark.skipif(not PLUGIN.exists(), reason="this build has no CUDA toolkit")

# The harness is slow, and warm-up runs the largest step and every graph bucket.
SMALL_STEPS = ("--max-num-seqs", 6, "--max-num-batched-tokens", 96)


def planted(fault):
    """The plug-in with this fault of faults.cmake."""
    if not any(FOLDER.glob("libfault_*.so")):
        pytest.skip("faults are planted only in the build without sanitizers")
    return FOLDER / f"libfault_{fault}.so"


def environment(plugin=PLUGIN, **settings):
    """`settings` are the harness's, such as memory=... for TRIREME_HARNESS_MEMORY."""
    harness = {f"TRIREME_HARNESS_{name.upper()}": str(value) for name, value in settings.items()}
    return {"TRIREME_CUDA_PLUGIN": str(plugin), "TRIREME_HARNESS_TRACE": "1"} | harness


def serve(model, *options, plugin=PLUGIN, env=None, on_gpus=True, **settings):
    """`--device auto` takes the CPU when it cannot use the plug-in, which fails a test with `on_gpus`."""
    variables = environment(plugin, **settings) | (env or {})
    server = Server(model, "--device", "auto", *SMALL_STEPS, *options, env=variables)
    if bool(re.search(r"pid \d+: cuda:", server.log)) != on_gpus:
        server.kill()
        pytest.fail(f"the shards are on the wrong kind of device:\n{server.log}")
    return server


def events(log):
    """The kinds of work that the harness saw."""
    return set(re.findall(r"cuda harness saw: (.*)", log))


def run(program, *arguments, ranks=None, plugin=PLUGIN, env=None, **settings):
    """Returns the exit status and all that was printed."""
    result = subprocess.run(
        [*(mpirun(ranks) if ranks else []), program, *map(str, arguments)],
        env=QUICK_MPIRUN | os.environ | environment(plugin, **settings) | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=DEADLINE_SECONDS,
    )
    return result.returncode, result.stdout
