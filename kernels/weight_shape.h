/* What a back end is told of a weight before it creates one. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/numbers.h"
#include "base/types/activation.h"
#include "base/types/dtype.h"
#include "base/types/quantize.h"

/* A matrix [outputs, inputs] in the back end's own layout. Either size may be 0. A gated one has the gate's
 * rows and then as many rows of the up projection. */
struct weight_shape {
    int32_t outputs;
    int32_t inputs;
    bool gated;
    enum weight_format format; /* what `weight_write` makes of the values */
    /* Above 0, only on a host and under --deterministic: the inputs are this shard's whole blocks of this
     * many. `linear` is then collective, and leaves on rank 0 a sum over all shards that does not depend on
     * the split, and zeros on the others. */
    int32_t exact_block;
    /* Above 0 the weight is coded, and so many inputs share a scale: a multiple of QUANTIZE_GROUP, or the
     * format's `quantize_byte_scale_span` if it has one. */
    int32_t scale_span;
    int32_t experts;            /* above 0, each of so many experts of a mixture will have a weight like it */
    enum activation activation; /* of the gate */
    bool read_by_heads;         /* only `latent_attention` and `multiply_by_heads` take it */
    /* Above 0, the gate is at most this before its activation, and the up projection within plus and minus
     * this.
     */
    float gate_limit;
};

/* `dtype` is that of a float weight. A back end's padding comes on top. */
static inline uint64_t weight_shape_bytes(struct weight_shape shape, enum dtype dtype)
{
    uint64_t inputs = (uint64_t)shape.inputs;
    if (shape.format == WEIGHT_FLOAT)
        return shape.outputs * inputs * dtype_size(dtype);
    if (shape.scale_span == 0)
        return shape.outputs * DIVIDE_UP(inputs, QUANTIZE_GROUP) * quantize_group_bytes(shape.format);
    return shape.outputs * (quantize_row_bytes(shape.format, shape.inputs) +
                            DIVIDE_UP(inputs, shape.scale_span) * quantize_span_bytes(shape.format) +
                            quantize_factor_bytes(shape.format));
}
