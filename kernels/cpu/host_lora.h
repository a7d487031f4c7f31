/* What the reference and the tuned back end share of kernels/lora.h. Both keep a product's lows as
 * [rows, LORA_MAX_PARTS, max_lora_rank].
 *
 * For a weight with an `exact_block`, the lows are a sum over shards too. They travel behind the base
 * products, in the same collective, and rank 0 expands them afterwards. */
#pragma once

#include "kernels/cpu/host_backend.h"

static inline size_t host_lows_stride(const struct host_backend *host)
{
    return (size_t)LORA_MAX_PARTS * host->options.max_lora_rank;
}

static inline size_t host_lows_index(const struct host_backend *host, int32_t row, int32_t part)
{
    return row * host_lows_stride(host) + (size_t)part * host->options.max_lora_rank;
}

/* Zeroes the [rows, max_lora_rank] of `grid_units` that follow its [rows, outputs], and returns them. */
double *host_clear_low_units(struct host_backend *host, int32_t rows, int32_t outputs);
/* Sums both over the shards, into `out` and `lows`. True on the shard that is to expand them. */
bool host_sum_with_lows(struct host_backend *host, int32_t rows, int32_t outputs, float *out, float *lows);

/* Gives a token its `lows`, and its row in `embedded` if the adapter has a whole embedding. False if the
 * token is another shard's. */
bool host_shrink_token(const struct host_backend *host, const struct lora_site *site, int32_t slot,
                       int32_t token, float *embedded, float *lows);
