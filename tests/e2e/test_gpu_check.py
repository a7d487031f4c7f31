"""gpu-check from its bundle, with tiny shapes and the host harness in place of GPUs."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

import cuda_harness
from serving import ROOT, TRIREME

pytestmark = pytest.mark.skipif(
    not (TRIREME.parent / "libtrireme_cuda.so").exists() or not cuda_harness.PLUGIN.exists(),
    reason="this build has no CUDA plug-in",
)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle") / "gpu-check"
    status, output = cuda_harness.run(
        ROOT / "scripts/gpu-bundle", folder, env={"TRIREME_BUILD": str(TRIREME.parent)}
    )
    if "is made with Open MPI 4" in output:
        pytest.skip(output)
    assert status == 0, output
    return folder


def check(bundle, *options, **settings):
    """The verdict on each stage, and all that was printed."""
    settings = {"capability": 9, "devices": 1, "env": {"VLLM_API_KEY": "someone else's"}} | settings
    figures = bundle.parent / "figures.md"
    figures.unlink(missing_ok=True)
    status, output = cuda_harness.run(
        bundle / "gpu-check", "--tiny", "--figures", figures, *options, **settings
    )
    verdicts = {
        name: verdict
        for verdict, name in re.findall(r"^(passed|FAILED|SKIPPED|LATER) +(?!in \d)(.+)$", output, re.M)
    }
    assert status == ("FAILED" in verdicts.values()), output
    return verdicts, output


def test_it_has_every_library_but_the_c_runtime(bundle):
    variables = {"LD_LIBRARY_PATH": bundle / "lib"}
    listed = subprocess.check_output(["/usr/bin/ldd", bundle / "bin/trireme"], env=variables, text=True)
    outside = {path.name for path in map(Path, re.findall(r"=> (\S+)", listed)) if bundle not in path.parents}
    assert "libc.so.6" in outside
    assert all(
        re.match(r"lib(c|m|dl|rt|pthread|util|resolv|stdc\+\+|gcc_s)\.so", name) for name in outside
    ), outside


def test_the_benchmarks_of_the_server_run(bundle):
    verdicts, output = check(bundle, "--only", ", -tp 1")
    assert set(verdicts.values()) == {"passed"}, output
    assert sum("FP8" in name for name in verdicts) == 2 and any("experts" in name for name in verdicts)
    figures = (bundle.parent / "figures.md").read_text()
    assert figures.startswith("## On 1 x host harness")
    rows = re.findall(r"^\| (.+) \| output tokens/s under load \| [\d,]+ \|$", figures, re.M)
    assert rows == list(verdicts)


@pytest.mark.parametrize(
    ("only", "row"), [("kernels", "decode attention"), ("hybrid and sparse layers", "DeltaNet")]
)
def test_the_benchmarks_of_kernels_run(bundle, only, row):
    verdicts, output = check(bundle, "--only", only, trace=0)
    assert verdicts == {only: "passed"}, output
    assert f"\n| {row} " in (bundle.parent / "figures.md").read_text()


@pytest.mark.parametrize(("only", "row"), [("fast paths", "experts, int4"), ("large sums", "sum and norm")])
def test_fast_paths_are_timed_beside_their_plainer_variants(bundle, only, row):
    verdicts, output = check(bundle, "--only", only, trace=0, devices=2)
    assert verdicts == {only: "passed"}, output
    assert f"\n| {row} " in (bundle.parent / "figures.md").read_text()


@pytest.mark.parametrize(
    ("only", "fault", "symptom"),
    [
        ("a tiny model, -tp 1", {"graph_fault": "wrong"}, "HTTP Error 500"),
        ("a tiny model, -tp 1", {"graph_fault": "wrong", "start_check": 1}, "has replaced a variant"),
        ("a tiny model, -tp 1", {"blas_fault": "wrong"}, "an answer is wrong"),
        ("kernels", {"blas_fault": "wrong"}, "a product is wrong"),
        ("kernels", {"plugin": "rope"}, "attention, or the KV cache that it read, is wrong"),
        ("hybrid and sparse layers", {"plugin": "rope"}, "a tower's RoPE is wrong"),
        ("fast paths", {"blas_fault": "wrong"}, "is wrong with 12 rows"),
    ],
)
def test_a_wrong_value_fails_a_speed_stage_and_leaves_no_figure(bundle, only, fault, symptom):
    plugin = {"plugin": cuda_harness.planted(fault["plugin"])} if "plugin" in fault else {}
    verdicts, output = check(bundle, "--only", only, **fault | plugin)
    assert verdicts == {only: "FAILED"} and symptom in output, output
    assert (bundle.parent / "figures.md").read_text() == ""


@pytest.mark.parametrize(
    ("fault", "patience", "verdict", "symptom"),
    [
        ("none", 1, "passed", "sums and draws are right"),
        ("refusal", 1, "SKIPPED", "NCCL refused two ranks"),
        ("crash", 1, "FAILED", "signal 6"),
        ("stall", 0.03, "FAILED", "it ran out of time"),
        ("error", 1, "FAILED", "remote process exited"),
    ],
)
def test_only_a_refusal_skips_nccl_on_one_gpu(bundle, fault, patience, verdict, symptom):
    verdicts, output = check(bundle, "--only", "NCCL", "--patience", patience, nccl_fault=fault)
    assert verdicts == {"NCCL": verdict} and symptom in output, output


def test_the_benchmark_of_embeddings_runs(bundle):
    verdicts, output = check(bundle, "--only", "embeddings")
    assert verdicts == {"embeddings": "passed"} and "embeddings/s" in output, output


def test_the_benchmark_of_adapters_runs(bundle):
    verdicts, output = check(bundle, "--only", "adapters")
    assert verdicts == {"adapters": "passed"} and "with 4 adapters" in output, output


def test_the_benchmark_of_drafts_runs(bundle):
    verdicts, output = check(bundle, "--only", "drafts", trace=0)
    assert verdicts == {"verifying drafts": "passed"} and "a step of depth 4" in output, output


def test_the_most_telling_stages_come_first(bundle):
    verdicts, _ = check(bundle, "--seconds", 0)
    assert list(verdicts)[:3] == [
        "conformance on the GPU",
        "the start-up check, by doctor",
        "a tiny model, -tp 1",
    ]


def test_stages_that_do_not_fit_the_time_are_left_for_a_later_run(bundle):
    # The collectives never end, so the first stage takes whatever time there is.
    first = "tiny model in float16, 2 shards"
    verdicts, output = check(bundle, "--start", first, "--seconds", 3, nccl_fault="stall", devices=2)
    assert next(iter(verdicts)) == first and set(verdicts.values()) == {"LATER"}, output
    assert shlex.split(output.splitlines()[-1])[-2:] == ["--start", first]
