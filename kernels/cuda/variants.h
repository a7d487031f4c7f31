/* The parts of the back end that have a plainer one to fall back on. A shard that finds one wrong or refused
 * stops using it at once, and the others do when they next settle. */
#pragma once

#include "base/error.h"

struct cuda_backend;

enum variant {
    VARIANT_PREFILL_ATTENTION,
    VARIANT_DECODE_ATTENTION,
    VARIANT_SPLIT_ATTENTION,
    VARIANT_WHOLE_ATTENTION,
    VARIANT_LATENT_ATTENTION,
    VARIANT_HEAD_PRODUCT,
    VARIANT_EXPANDED_LATENTS,
    VARIANT_INDEXER_SCORES,
    VARIANT_SPARSE_ATTENTION,
    VARIANT_CHUNKED_RECURRENCE,
    VARIANT_EXPERT_PRODUCT,
    VARIANT_THIN_PRODUCT,
    VARIANT_QUANTIZED_PRODUCT,
    VARIANT_EIGHT_BIT_PRODUCT,
    VARIANT_BLAS,
    /* This one is only reported: cuBLASLt has refused one shape and row count, and keeps the others. */
    VARIANT_BLAS_ALGORITHM,
    VARIANT_ORDERED_PRODUCT,
    VARIANT_FUSION,
    VARIANT_WINDOW_SUM,
    VARIANT_SCATTERED_SUM,
    VARIANT_NCCL,
    VARIANT_GRAPHS,
    VARIANT_OVERLAP,
    VARIANT_COUNT
};

#define VARIANT_BIT(variant) (1U << (variant))

const char *cuda_variant_name(enum variant variant);
bool cuda_may_use(const struct cuda_backend *cuda, enum variant variant);
/* Of several reasons for one variant, the first is kept. */
void cuda_replace(struct cuda_backend *cuda, enum variant variant, const char *format, ...) PRINTF_LIKE(3);
/* Makes all shards of the replica do without what any has replaced, and starts NCCL anew if that concerns it.
 * True if something was replaced since the last call, and no shard has failed. Collective. */
bool cuda_settle_variants(struct cuda_backend *cuda);
