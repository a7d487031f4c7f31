"""The CUDA back end's operations and collectives in the host harness, and the faults that it must catch."""

import pytest

import cuda_harness
from cuda_harness import FOLDER, PLUGIN, events, planted, run
from serving import TRIREME

pytestmark = cuda_harness.needs_harness

CONFORMANCE = TRIREME.parent / "tests/unit/conformance/conformance"
EXCHANGE = FOLDER / "check_exchange"
WINDOW = "a collective in a symmetric window"
RIGHT = "sums and draws are right"


@pytest.mark.parametrize("half", ["TRIREME_CONFORMANCE_ONLY", "TRIREME_CONFORMANCE_SKIP"])
def test_every_operation_conforms(half):
    status, output = run(CONFORMANCE, PLUGIN, env={half: "on_a_gpu_*"})
    assert status == 0 and "[       OK ]" in output, output
    assert half.endswith("ONLY") or "a cuBLASLt product" in events(output)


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


SPANS, INT8 = "an FP8 product with scales for spans", "an int8 product"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"capability": 9}, {SPANS, INT8}), ({"capability": 9, "cublas_version": 120800}, {INT8})],
    ids=["sm_90", "older cuBLAS"],
)
def test_block_fp8_and_int8_products_conform(settings, expected):
    status, output = run(CONFORMANCE, PLUGIN, env={"TRIREME_CONFORMANCE_ONLY": "*eight_bit*"}, **settings)
    assert status == 0, output
    assert events(output) & {SPANS, INT8} == expected


BY_NCCL = {"an all-reduce", "a capture", "a captured collective", "a graph launch"}


@pytest.mark.parametrize(
    ("ranks", "settings", "expected"),
    [
        (3, {"nccl_version": 23007}, BY_NCCL | {WINDOW}),
        (2, {"nccl_version": 22903}, BY_NCCL),
        (2, {"env": {"NCCL_COMM_BLOCKING": "0"}}, BY_NCCL | {WINDOW}),
        (2, {"devices": 1}, set()),
    ],
    ids=["NCCL 2.30.7", "NCCL 2.29.3", "told not to block", "one GPU"],
)
def test_sums_and_draws_across_ranks(ranks, settings, expected):
    """The harness also requires a blocking communicator, and would tell of a listener beyond loopback."""
    status, output = run(EXCHANGE, ranks=ranks, **settings)
    assert status == 0 and output.count(RIGHT) == ranks, output
    assert events(output) == expected


@pytest.mark.parametrize("difference", ["TRIREME_HARNESS_NCCL_VERSION=22903", "NCCL_HOSTID=another"])
def test_one_rank_that_can_have_no_window_decides_for_all(difference):
    """Across hosts, the harness also requires that captured collectives register no buffers."""
    status, output = run(EXCHANGE, ":", "-np", 1, "env", difference, EXCHANGE, ranks=1)
    assert status == 0 and output.count(RIGHT) == 2, output
    assert events(output) == BY_NCCL


def test_a_window_that_does_not_wait_gives_wrong_sums():
    status, output = run(EXCHANGE, ranks=2, nccl_fault="early_window")
    assert status != 0 and "a sum over the shards is wrong" in output, output


def test_nccl_that_never_starts_meets_a_deadline():
    status, output = run(EXCHANGE, "stall_at_start", ranks=2)
    assert status != 0 and "NCCL did not finish start-up within 1 s" in output, output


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
        ("pipelined_product", None, "[  FAILED  ] on_a_gpu_pipelined_products_match_the_reference"),
        ("split_attention", None, "[  FAILED  ] on_a_gpu_split_keys_match_the_reference"),
        ("fused_rounding", None, "[  FAILED  ] on_a_gpu_eight_bit_inputs_are_the_same_if_rounded_early"),
        ("overrun", 1, "a write overran a device allocation"),
        ("stale_pointer", 1, "a sum over the shards is wrong"),
        ("skipped_collective", 2, "collectives differ between ranks"),
    ],
)
def test_a_planted_fault_is_caught(fault, ranks, symptom):
    plugin = planted(fault)
    if ranks:
        status, output = run(EXCHANGE, ranks=ranks, plugin=plugin)
    else:
        status, output = run(
            CONFORMANCE, plugin, env={"TRIREME_CONFORMANCE_ONLY": symptom.split()[-1]}, minor=9
        )
    assert status != 0 and symptom in output, output
