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
    assert re.search(r"Warning: rank 1 has .*driver for CUDA [\d.]+, .*NCCL 2\.27\.3, and rank 0 has", report)
    assert timings(report) == ["MPI", "shared memory", "NCCL"]


@cuda_harness.needs_harness
def test_the_report_has_every_verdict_and_no_secret(tmp_path):
    secrets = {"HF_TOKEN": "s3cret", "TRIREME_LINK_TOKEN": "s3cret", "NCCL_NET_PLUGIN_KEY": "s3cret"}
    variables = cuda_harness.environment(start_check=1, capability=9) | secrets | {"NCCL_DEBUG": "A\nB"}
    printed = Command("doctor", "-tp", 1, "--report", tmp_path / "report", env=variables).result()
    report = (tmp_path / "report").read_text()
    assert report.strip() == printed and "s3cret" not in report
    assert "variables: NCCL_DEBUG=A?B" in report and "compute capability 9.0" in report
    assert len(re.findall(r": right; started in", report)) == 7 and report.endswith("no fault was found\n")
    assert set(re.findall(r"^    (\w[\w ]*?) +\d+ ms$", report, re.M)) == {
        *("embeddings and norms", "RoPE", "prefill attention", "decode attention", "encoder attention"),
        *("quantized weights", "experts", "adapters", "sampling", "pooling", "products", "a replayed graph"),
        *("rounded inputs", "latent attention"),
    }


@cuda_harness.needs_harness
def test_a_fault_is_in_the_report_and_in_the_exit_status(tmp_path):
    variables = cuda_harness.environment(cuda_harness.planted("rope"), start_check=1)
    command = Command("doctor", "-tp", 1, "--report", tmp_path / "report", env=variables)
    assert "the start-up check of RoPE failed" in command.refusal()
    assert re.search(r"Verdict: .*the start-up check of RoPE failed", (tmp_path / "report").read_text())


def test_a_report_that_cannot_be_written_is_refused_at_once(tmp_path):
    command = Command("doctor", "--report", tmp_path / "missing" / "report")
    assert "cannot write the report" in command.refusal() and not command.output
