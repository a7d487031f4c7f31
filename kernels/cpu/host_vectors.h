/* The operations of forward-only tasks that cost too little to tune, for both back ends in host memory. */
#pragma once

#include "kernels/ops.h"

void host_add_rows(struct backend *backend, int32_t rows, int32_t width, void *values, const void *table,
                   enum dtype dtype, const int32_t *indexes);
void host_move_rows(struct backend *backend, int32_t rows, const struct row_move *move);
void host_pool(struct backend *backend, const struct batch *batch, enum pooling pooling, int32_t width,
               const void *in, float *totals, struct pooled_columns out);
void host_return_vectors(struct backend *backend, const struct batch *batch, const float *vectors);

#define HOST_VECTOR_OPS                                                        \
    .add_rows = host_add_rows, .move_rows = host_move_rows, .pool = host_pool, \
    .return_vectors = host_return_vectors
