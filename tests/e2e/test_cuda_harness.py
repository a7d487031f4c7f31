"""The CUDA back end's operations and collectives in the host harness, and the faults that it must catch."""

import pytest

import cuda_harness
from cuda_harness import FOLDER, PLUGIN, events, run
from serving import TRIREME

pytestmark = cuda_harness.needs_harness

CONFORMANCE = TRIREME.parent / "tests/unit/conformance/conformance"
EXCHANGE = FOLDER / "check_exchange"
WINDOW = "a collective in a symmetric window"
RIGHT = "sums and draws are right"


def test_every_operation_conforms():
    status, output = run(CONFORMANCE, PLUGIN)
    assert status == 0, output
    assert "a cuBLASLt product" in events(output)


SCALED, UNSCALED = "an FP8 product with scales", "an FP8 product without scales"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"minor": 9}, {UNSCALED}),
        ({"capability": 9, "cublas_version": 120800}, {UNSCALED}),
        ({"capability": 9}, {SCALED}),
        ({"capability": 9, "no_fp8_algorithms": 1}, set()),
    ],
    ids=["sm_89", "older cuBLAS", "sm_90", "no algorithm"],
)
def test_fp8_products_conform_on_each_kind_of_gpu(settings, expected):
    status, output = run(
        CONFORMANCE, PLUGIN, env={"TRIREME_CONFORMANCE_ONLY": "many_rows_times_fp8*"}, **settings
    )
    assert status == 0, output
    assert events(output) & {SCALED, UNSCALED} == expected


@pytest.mark.parametrize(
    ("ranks", "settings", "expected"),
    [
        (3, {}, {"an all-reduce", WINDOW, "a captured collective", "a graph launch"}),
        (2, {"nccl_version": 22703}, {"an all-reduce", "a captured collective", "a graph launch"}),
        (2, {"devices": 1}, set()),
    ],
    ids=["windows", "older NCCL", "one GPU"],
)
def test_sums_and_draws_across_ranks(ranks, settings, expected):
    status, output = run(EXCHANGE, ranks=ranks, **settings)
    assert status == 0 and output.count(RIGHT) == ranks, output
    assert events(output) == expected


@pytest.mark.parametrize(
    ("fault", "report"), [("stall", "made no progress for 1 s"), ("error", "remote process exited")]
)
def test_a_collective_that_never_ends_is_reported(fault, report):
    status, output = run(EXCHANGE, fault, ranks=2)
    assert status == 0 and output.count(report) == 2, output


def test_a_step_that_outlasts_the_deadline_but_advances_is_no_hang():
    status, output = run(EXCHANGE, "slow", ranks=2)
    assert status == 0 and output.count("a slow step was left to finish") == 2, output


@pytest.mark.parametrize(
    ("fault", "ranks", "symptom"),
    [
        ("missing_barrier", None, "[  FAILED  ] sum_and_normalize_matches_the_reference"),
        ("wrong_fragment", None, "[  FAILED  ] linear_matches_the_reference"),
        ("overrun", 1, "a write overran a device allocation"),
        ("stale_pointer", 1, "a sum over the shards is wrong"),
        ("skipped_collective", 2, "collectives differ between ranks"),
    ],
)
def test_a_planted_fault_is_caught(fault, ranks, symptom):
    plugin = FOLDER / f"libfault_{fault}.so"
    if not any(FOLDER.glob("libfault_*.so")):
        pytest.skip("faults are planted only in the build without sanitizers")
    if ranks:
        status, output = run(EXCHANGE, ranks=ranks, plugin=plugin)
    else:
        status, output = run(CONFORMANCE, plugin, env={"TRIREME_CONFORMANCE_ONLY": symptom.split()[-1]})
    assert status != 0 and symptom in output, output
