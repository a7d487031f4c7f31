/* Hyper-connections: a residual of several streams, which each block reads and writes with weights that
 * depend on the token. Pointers to numbers are device memory. */
#pragma once

#include <stdbool.h>

#include "base/numbers.h"

enum {
    MAX_STREAMS = 8
};

/* With S streams, a row's logits are `projection` times the RMS norm, without weights, of all its streams as
 * one vector. The first S logits are for reading, the next S for writing, and the last S * S for carrying.
 * Each of the three sets is multiplied by its one of `scales`, and then `biases` are added.
 *
 * - The block reads the sum of the streams, each times sigmoid(its logit) + epsilon.
 * - Its output is written to stream j times 2 * sigmoid(logit j).
 * - Stream i is carried to stream j times carry[i, j]. That matrix starts as the softmax of each of its rows,
 * plus epsilon. Its columns are then divided by their sums plus epsilon; and `rounds` - 1 times, its rows and
 * then its columns. */
struct stream_mixing {
    int32_t streams;
    int32_t rounds;
    float epsilon;
    const float *projection; /* [logits, S * hidden] */
    const float *biases;     /* [logits] */
    const float *scales;     /* [3] */
    bool is_first;           /* no block has run, and every stream becomes the embedding */
    bool is_last;            /* no block follows, so there are only the S logits and one scale for reading */
};

SHARED_INLINE int32_t stream_logits(const struct stream_mixing *mixing)
{
    return mixing->streams * (mixing->is_last ? 1 : 2 + mixing->streams);
}

/* What a row keeps while a block runs: the weights for writing, and then those for carrying. */
SHARED_INLINE int32_t stream_weights(int32_t streams)
{
    return streams * (1 + streams);
}
