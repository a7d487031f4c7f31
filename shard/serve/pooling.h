/* Spells out what a plan of a forward-only task adds to its batch: pools, and an encoder's positions and
 * token types. */
#pragma once

#include "comm/link/plan.h"
#include "kernels/ops.h"

struct pooling_input {
    const struct model_config *config;
    int32_t max_rows;
    struct batch_pool *pools; /* each of these is [max_rows] */
    int32_t *positions;
    int32_t *adapters;
    int32_t *token_types;
};

struct pooling_input pooling_input_create(const struct model_config *config, int32_t max_rows);
void pooling_input_free(struct pooling_input *input);

/* `batch` is what `slots_apply` made of the plan. What this adds is valid until the next call. */
void pooling_input_apply(const struct pooling_input *input, const struct plan *plan, struct batch *batch);
