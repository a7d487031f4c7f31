"""Budgets in machine code, as in test_cuda_machine_code.py, for the kernels of hybrid and sparse models."""

import re

import pytest

from test_cuda_machine_code import ARCHITECTURES, ASYNC, PLAIN, PLUGIN, Budget, breaches, read_kernels

pytestmark = pytest.mark.skipif(not PLUGIN.exists(), reason="this build has no CUDA plug-in")

# Recurrent kernels in float16 have many more instructions, which keep the state's copies in range.
BUDGETS = {
    r"stepwise_recurrence_kernel<128>": Budget(24, PLAIN),
    r"chunked_recurrence_kernel<bfloat16, true>": Budget(12, ASYNC, 0.09),
    r"chunked_recurrence_kernel<bfloat16, false>": Budget(12, ASYNC, 0.075),
    r"chunked_recurrence_kernel<half": Budget(12, ASYNC, 0.045),
    r"chunk_factors_kernel": Budget(16, PLAIN),
    r"decode_attention_kernel<\w+, 192>": Budget(12, ASYNC, 0.035),
    r"wide_attention_kernel<\w+, false>": Budget(8, ASYNC, 0.095),
    r"wide_attention_kernel<\w+, true>": Budget(8, ASYNC, 0.037),
    r"absorbed_attention_kernel<\w+, 1>": Budget(8, ASYNC, 0.068),
    r"absorbed_attention_kernel<\w+, 2>": Budget(8, ASYNC, 0.09),
    r"expanded_attention_kernel": Budget(8, ASYNC, 0.205),
    r"head_product_kernel<\w+, (128|512)": Budget(24, ASYNC),
    r"head_product_kernel<\w+, 192": Budget(12, ASYNC),  # its shared memory holds no more
    r"indexer_scores_kernel<\w+, 64>": Budget(8, ASYNC, 0.21),
    r"indexer_scores_kernel<\w+, 32>": Budget(12, ASYNC, 0.15),
    r"select_(ranks|candidates)_kernel": Budget(32, PLAIN),
    r"sparse_attention_kernel<\w+, \d+, 1>": Budget(8, ASYNC, 0.053),
    r"sparse_attention_kernel<\w+, \d+, 2>": Budget(8, ASYNC, 0.078),
    r"(move_queries_kernel<8>|join_members_kernel<8>|pack_pages_kernel|read_streams_kernel<8>)": Budget(
        32, PLAIN
    ),
    r"join_streams_kernel<8>": Budget(16, PLAIN),
    r"(latent_store_kernel<8>|gather_latents_kernel)": Budget(32, PLAIN),
    r"whole_attention_kernel<\w+, \d+, 2>": Budget(8, ASYNC, 0.14),
    r"combine_kernel<8>": Budget(20, PLAIN),
    r"(finish_recurrence|activate_experts)_kernel<8>": Budget(32, PLAIN),
    r"(gate_rows|normalize_rows|head_squares|across_heads)_kernel<8>": Budget(32, PLAIN),
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_hot_kernels_meet_their_budgets(architecture):
    every = read_kernels(PLUGIN, architecture, "|".join(BUDGETS))
    if not every:
        pytest.skip(f"this build has no code for {architecture}")
    for pattern, budget in BUDGETS.items():
        matching = [kernel for kernel in every if re.match(pattern, kernel.name)]
        assert matching, f"no kernel is named like {pattern}"
        assert [breach for kernel in matching for breach in breaches(kernel, budget)] == []
