/* The scalar reference's share of kernels/lora.h. */
#pragma once

#include "kernels/cpu/host_lora.h"

struct adapted_rows {
    struct host_backend *host;
    const struct lora_site *site;
    const int32_t *slots;
    const float *in; /* NULL for an embedding */
    float *lows;
};

/* Fills `lows`. */
void reference_shrink(const struct adapted_rows *adapted, int32_t rows);
/* The same for a weight with an `exact_block`, whose products are in `grid_units`: see `host_sum_with_lows`.
 */
bool reference_shrink_exactly(const struct adapted_rows *adapted, int32_t rows, int32_t outputs, float *out);
/* What then becomes of one product of the base weight. */
double reference_expand(const struct adapted_rows *adapted, int32_t row, int32_t output, double product);
