"""Shards on unlike CPUs. qemu-user plays a CPU without AVX2."""

import platform
import shutil

import pytest

from serving import SANITIZED, TRIREME, Coordinator, Server, mpirun

OLD_CPU = ["qemu-x86_64", "-cpu", "Westmere"]
FIELDS = {"max_tokens": 4, "temperature": 1, "top_p": 0.9, "seed": 2}

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which(OLD_CPU[0]) or SANITIZED,
    reason="needs qemu-user on x86-64, and a build without sanitizers",
)


def this_cpu_and_an_old_one(server):
    shard = [TRIREME, "shard", "--coordinator", server.link]
    return server.group(2, launcher=[*mpirun(1), *shard, ":", "-np", "1", *OLD_CPU])


@pytest.mark.parametrize(
    ("options", "alike"),
    [
        ([], ["-tp", 2]),
        (["--deterministic"], ["--deterministic"]),
        (["-pp", 2, "--deterministic"], ["--deterministic"]),
    ],
    ids=["one stage", "deterministic", "deterministic stages"],
)
def test_all_use_the_kernels_of_the_oldest_cpu(tiny_model, options, alike):
    with Server(tiny_model(), "--cpu-kernels", "scalar", *alike) as server:
        expected = server.complete("Hello", **FIELDS)
    with Coordinator(tiny_model(), *options) as server, this_cpu_and_an_old_one(server) as group:
        server.wait_for_replicas(1)
        assert server.complete("Hello", **FIELDS) == expected
        assert [shard["description"] for shard in server.shards()] == ["scalar", "scalar"]
        server.stop()
        assert group.wait() == 0
        assert "has neither AVX2 nor NEON" in group.log


def test_deterministic_refuses_an_older_cpu_that_comes_later(tiny_model):
    with Coordinator(tiny_model(), "--deterministic") as server, server.group(1):
        server.wait_for_replicas(1)
        with this_cpu_and_an_old_one(server) as late:
            assert late.wait() != 0
            assert "the CPU of shard 1" in late.log and "lacks instructions" in late.log
        assert server.complete("Hello", **FIELDS)
        server.stop()
