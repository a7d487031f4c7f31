/* What a back end is told of attention over caches of entries; base/types/entries.h has their layout.
 * Pointers to numbers are device memory. */
#pragma once

#include <stdbool.h>

#include "base/types/entries.h"
#include "base/types/team.h"

struct weight;

/* One layer's cache. An operation takes the step's whole batch, and finds the cache's table by itself. */
struct entry_cache {
    char *pages;   /* page 0; NULL while warming up */
    size_t stride; /* bytes from one page to the next; a multiple of 64 */
    struct entry_layout layout;
    enum dtype dtype;
    int32_t table; /* for `batch_of_table` */
};

/* Some heads in each row of a matrix. Strides count elements. */
struct head_rows {
    void *values; /* the first head of the first row */
    int32_t row_stride;
    int32_t head_stride;
    enum dtype dtype; /* float32 or the activation type */
};

/* A norm of some of a head's elements, and then a rotation of some. With neither, it is a copy. */
struct head_change {
    int32_t size;
    struct range normed;
    float epsilon;
    const float *scale; /* [normed.count]; NULL for a norm without weights */
    const float *bias;  /* likewise, and NULL for an RMS norm; with it, the mean is subtracted first */
    struct range rotated;
    const float *frequencies; /* [rotated.count / 2]; these two as for `rope_rotations` */
    float amplitude;
    bool adjacent_pairs; /* as in `struct attention_shape` */
    bool turns_back;     /* by the negated angles */
};

/* Each head's product with some rows of its own part of a matrix. */
struct head_product {
    const struct weight *weight; /* [heads, head_lines, columns], floats and `read_by_heads` */
    int32_t heads;
    int32_t head_lines;
    struct range lines;
    int32_t columns;
    bool to_columns; /* out[columns] = in[lines.count] x matrix; else out[lines.count] = in x matrix^T */
};

/* Makes an entry from the positions of its period. With W the width of `entries`, a position's vector in
 * `inputs` is W values and then W gates. Element i of the entry is the sum of the positions' values i,
 * weighted by the softmax of their gates i plus `biases`. It is then changed, at the period's first position.
 *
 * If `overlaps`, there are 2W of each. The period before, if there is one, then joins the softmax with its
 * first W, and the entry's own period takes part with its second W. */
struct compressor {
    struct entry_cache inputs; /* of period 1 */
    struct entry_cache entries;
    const float *biases; /* [period, W or 2W], by a position's place in its period */
    struct head_change change;
    bool overlaps;
};

/* A query attends to the vectors of its latest positions, and to complete entries of its sequence. Each is a
 * key for all heads, and its first elements are also the value. */
struct sparse_shape {
    int32_t heads; /* this shard's; may be 0 */
    int32_t size;  /* of a query and of an entry */
    int32_t value_size;
    int32_t window;        /* how many latest positions, the query's own included; may be 0 */
    int32_t period;        /* of the entries; 0 if there are none */
    int32_t most_selected; /* above 0, a query attends only to the entries that an indexer has selected */
    int32_t index_heads;   /* of that indexer, which every shard has whole */
    int32_t index_size;
    struct team team; /* divides the entries and the indexer's keys. Every shard has the whole window */
};

struct sparse_layer {
    struct entry_cache latest; /* of period 1, if there is a window */
    struct entry_cache entries;
    const int32_t *selection; /* NULL, or from `select_entries` */
    float scale;
    const float *sinks; /* as in `struct attention_rule` */
};

/* Entry e scores the sum over the heads h of weights[h] * max(queries[h] . keys[e], 0). */
struct indexer_rows {
    struct entry_cache keys; /* of the shape's period */
    const void *queries;     /* [rows, index heads, index size] */
    const float *weights;    /* [rows, index heads] */
};
