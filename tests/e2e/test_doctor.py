"""`trireme doctor`, starting its own ranks and under a user's mpirun."""

import re
import socket

import cuda_harness
from serving import TRIREME, Command, mpirun


def timings(report):
    """Latency and bandwidth by the way of summing."""
    rows = re.findall(r"^(\w[\w ]*?) +([\d.]+) us +(\S+) GB/s$", report, re.M)
    assert all(float(latency) > 0 and float(bandwidth) > 0 for _, latency, bandwidth in rows)
    return [way for way, _, _ in rows]


def test_two_ranks_on_the_cpu():
    report = Command("doctor", "-tp", 2, "--device", "cpu").result()
    host = re.escape(socket.gethostname())
    ranks = re.findall(rf"^rank (\d) on {host}: [1-9]\d* cores? \(.+\), .+ free; device cpu$", report, re.M)
    assert ranks == ["0", "1"]
    assert len(re.findall(r"trireme [\d.]+, build \w{15}; Open MPI v?\d", report)) == 2
    assert timings(report) == ["MPI", "shared memory"]
    assert "Warning" not in report


def test_asking_for_a_gpu_where_there_is_none_fails():
    command = Command(
        "doctor", "--device", "cuda", env={"TRIREME_CUDA_PLUGIN": "/nonexistent"}, launcher=mpirun(1)
    )
    assert "--device cuda needs a GPU" in command.refusal()
    assert "rank 0 on" in command.output


@cuda_harness.needs_harness
def test_gpus_with_different_libraries():
    # The second rank is the command itself, with a variable of its own.
    launcher = [*mpirun(1), TRIREME, "doctor", ":", "-np", "1", "env", "TRIREME_HARNESS_NCCL_VERSION=22703"]
    report = Command("doctor", env=cuda_harness.environment(), launcher=launcher).result()
    assert re.findall(r"device (cuda:\d) \(host harness", report) == ["cuda:0", "cuda:1"]
    assert re.search(r"Warning: rank 1 has driver for CUDA [\d.]+, NCCL 2\.27\.3, and rank 0 has", report)
    assert timings(report) == ["MPI", "shared memory", "NCCL"]
