"""Holds the hot CUDA kernels to a budget in their machine code, since no GPU times them here."""

import functools
import re
import sys
from dataclasses import dataclass

import pytest

from serving import ROOT, TRIREME

sys.path.append(str(ROOT / "benchmarks/gpu"))
from machine_code import ARCHITECTURES, count, instruction_name, read_kernels

PLUGIN = TRIREME.parent / "libtrireme_cuda.so"
pytestmark = pytest.mark.skipif(not PLUGIN.exists(), reason="this build has no CUDA plug-in")

ASYNC, STREAMED, PLAIN = "LDGSTS", "LDG.E.NA", "LDG"


@dataclass(frozen=True)
class Budget:
    warps: int  # the fewest that a multiprocessor's registers must hold
    loads: str  # the instruction that brings its data, 16 bytes at a time
    share: float = 0  # the least of its main loop's instructions that are tensor-core products


# By a pattern of the kernel's name. Formats count from 0: floats, int8, int4, FP8, MXFP4, NVFP4, NF4, MXFP8.
BUDGETS = {
    r"pipelined_linear_kernel<.*0, true": Budget(8, ASYNC, 0.29),
    r"pipelined_linear_kernel<.*[1237], true": Budget(8, ASYNC, 0.26),
    r"pipelined_linear_kernel<.*[45], true": Budget(8, ASYNC, 0.235),
    r"pipelined_linear_kernel<.*6, true": Budget(8, ASYNC, 0.15),
    r"pipelined_linear_kernel<.*[0245], false": Budget(12, ASYNC, 0.105),
    r"pipelined_linear_kernel<.*[137], false": Budget(12, ASYNC, 0.075),
    r"pipelined_linear_kernel<.*6, false": Budget(12, ASYNC, 0.07),
    r"thin_linear_kernel": Budget(24, STREAMED, 0.045),
    r"ordered_linear_kernel<.*tiling<4": Budget(8, ASYNC, 0.29),
    r"prefill_attention_kernel": Budget(8, ASYNC, 0.065),
    r"decode_attention_kernel<\w+, (64|96|128)>": Budget(12, ASYNC, 0.023),
    r"decode_attention_kernel<\w+, 256>": Budget(8, ASYNC, 0.023),
    r"(merge_kernel|finish_splits_kernel<8>|rope_kernel<8>|rescale_kernel)": Budget(32, PLAIN),
    r"(normalize|gate|rounding)_kernel<8>": Budget(32, PLAIN),
}

# What may touch device memory. A prefetch, which is CCTL, may come before the wait.
MEMORY_ACCESSES = {"LDG", "LDGSTS", "STG", "LD", "ST", "ATOM", "ATOMG", "RED", "REDG"}


@functools.cache
def kernels(architecture):
    """Disassembling is slow, so only sm_90, whose launches overlap, gives more than the hot kernels."""
    pattern = "" if architecture == "sm_90" else "|".join(BUDGETS)
    return read_kernels(PLUGIN, architecture, pattern) or pytest.skip(
        f"this build has no code for {architecture}"
    )


def breaches(kernel, budget):
    loop = kernel.loading_loop if budget.share else kernel.opcodes
    loads = [opcode for opcode in loop if opcode.startswith(budget.loads)]
    checks = {
        f"{kernel.local_bytes} bytes of local memory": kernel.local_bytes == 0,
        f"{kernel.registers} registers": kernel.resident_warps() >= budget.warps,
        f"no 16-byte {budget.loads}": any(".128" in opcode for opcode in loads),
        f"a tensor-core share of {kernel.tensor_share():.1%}": kernel.tensor_share() >= budget.share,
    }
    if kernel.name.startswith("pipelined"):
        checks["loads that wait or are short"] = count(loop, "LDG") == 0 and all(
            ".128" in each for each in loads
        )
    return [f"{kernel.name} has {breach}" for breach, holds in checks.items() if not holds]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_hot_kernels_meet_their_budgets(architecture):
    found = []
    for pattern, budget in BUDGETS.items():
        matching = [kernel for kernel in kernels(architecture) if re.match(pattern, kernel.name)]
        assert matching, f"no kernel is named like {pattern}"
        found += [breach for kernel in matching for breach in breaches(kernel, budget)]
    assert found == []


def test_no_kernel_touches_memory_before_it_waits_for_the_one_before():
    """The harness checks the source. This checks that the compiler has moved no load ahead of the wait."""
    for kernel in kernels("sm_90"):
        names = [instruction_name(opcode) for opcode in kernel.opcodes]
        assert "ACQBULK" in names, kernel.name
        assert not MEMORY_ACCESSES & set(names[: names.index("ACQBULK")]), kernel.name
