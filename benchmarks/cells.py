"""Cells that the benchmarks' tables have in common."""

import statistics
from collections.abc import Mapping, Sequence


def ratio_cell(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def limits_cell(limits: Mapping[str, float]) -> str:
    return f"{limits['read_gbps']:.0f} GB/s, {limits['float32_gflops']:.0f} GFLOP/s"
