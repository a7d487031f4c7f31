/* RoPE, and the other changes to attention heads that are plain loops, for both back ends in host memory. The
 * compiler vectorizes them. */
#pragma once

#include "kernels/ops.h"

void host_rope_rotations(struct backend *backend, const struct batch *batch, int32_t rotated,
                         const float *frequencies, float amplitude, float *rotations);
void host_rope_rotations_by_axis(struct backend *backend, const struct batch *batch, int32_t rotated,
                                 const float *frequencies, float amplitude, struct rope_sections sections,
                                 float *rotations);
void host_rotate_heads(struct backend *backend, int32_t rows, void *qkv, const struct head_layout *heads,
                       const float *rotations);
void host_scale_queries(struct backend *backend, const struct batch *batch, void *qkv,
                        const struct head_layout *heads, struct query_temperature temperature);

#define HOST_HEAD_OPS                                                                             \
    .rope_rotations = host_rope_rotations, .rope_rotations_by_axis = host_rope_rotations_by_axis, \
    .rotate_heads = host_rotate_heads, .scale_queries = host_scale_queries

/* Rotates in place the query and key heads of `row`, which start at `heads`. */
void host_rotate(const struct attention_shape *shape, float *heads, const float *rotations, int32_t row);

/* For `normalize_across_heads`: where a row of `squares` has the sum of this shard's head number `head`,
 * counted through its queries and then its keys. The result is -1 for a KV head that an earlier shard has
 * too. So every sum comes from one shard, and adding the shards' rows is exact. */
int32_t host_square_place(const struct head_layout *heads, int32_t query_heads, int32_t head);

/* Rotates values[2 * pairs] by one row of rotations. */
void host_rotate_pairs(float *values, const float *rotation, size_t pairs, bool are_adjacent);
