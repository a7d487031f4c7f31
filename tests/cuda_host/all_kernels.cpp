/* Every kernel as one translation unit, for clang-tidy alone: it spends most of its time on the headers that
 * they share. */
#include "kernels/cuda/attention_decode.cu"
#include "kernels/cuda/attention_general.cu"
#include "kernels/cuda/attention_prefill.cu"
#include "kernels/cuda/ordered.cu"
#include "kernels/cuda/page_copy.cu"
#include "kernels/cuda/quantize.cu"
#include "kernels/cuda/rope.cu"
#include "kernels/cuda/rows.cu"
#include "kernels/cuda/sampling_choose.cu"
#include "kernels/cuda/sampling_summarize.cu"
#include "kernels/cuda/thin_linear.cu"
#include "tests/cuda_host/test_rules.cu"
