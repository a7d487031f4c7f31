/* Where a quantized weight's codes and scales lie on the device. Loading repacks them from the order of
 * base/types/quantize.h into this one, which suits the pipelined product and cuBLASLt alike.
 *
 * - 8-bit codes are row-major, as cuBLASLt needs them. An int8 code has its top bit flipped, which makes it
 *   the signed number code - 128.
 * - 4-bit codes are cut into steps of 128 inputs, and all rows' first steps come first, so that a block reads
 *   one run of memory for each step. Rows that are not whole steps stay row-major. In a word of eight codes,
 * the even inputs fill the low half and the odd ones the high half. Only NF4's stay in order. An E2M1
 * code has its sign moved to its lowest bit.
 * - Scales and zeros are [spans, outputs], so a step's are consecutive too. A weight that is not coded has a
 *   span for each group. So has NVFP4, whose two scales of a group lie side by side. */
#pragma once

#include "kernels/ops.h"

enum {
    WEIGHT_STEP_BYTES = 64,     /* of one row */
    WEIGHT_SCALE_MULTIPLE = 16, /* a span's scales are padded to so many, and in a gated weight each half's */
    WEIGHT_INT8_FLIP = 0x80,
};

struct device_weight {
    void *data;     /* floats, row-major, or codes */
    void *scales;   /* bytes or float32 if the weight is coded, and otherwise bfloat16 */
    uint8_t *zeros; /* NULL unless `weight_has_zeros` */
    float *factors; /* NVFP4's, placed like a span's scales; otherwise NULL */
    /* Of a quantized weight: the pipelined product divides the scales by two to this power, so that its
     * operands cannot overflow, and multiplies the sums by it. */
    int32_t *scale_shift;
    const int32_t *sources; /* NULL, or the input of each column, from `weight_reorder` */
    struct weight_shape shape;
    enum dtype dtype; /* of a float matrix, and of the activations that any matrix multiplies */
};

/* The outputs of the gate, or all of them without one. */
SHARED_INLINE int32_t weight_width(struct weight_shape shape)
{
    return shape.gated ? shape.outputs / 2 : shape.outputs;
}

/* A float weight's elements count as 16-bit. */
SHARED_INLINE int32_t weight_row_bytes(struct weight_shape shape)
{
    return shape.format == WEIGHT_FLOAT ? 2 * shape.inputs
                                        : (int32_t)quantize_row_bytes(shape.format, shape.inputs);
}

/* In bytes. */
struct code_strides {
    uint32_t row;
    uint32_t step;
};

SHARED_INLINE struct code_strides weight_code_strides(struct weight_shape shape)
{
    struct code_strides strides = {(uint32_t)weight_row_bytes(shape), WEIGHT_STEP_BYTES};
    if (quantize_codes_per_byte(shape.format) == 2 && strides.row % WEIGHT_STEP_BYTES == 0) {
        strides.row = WEIGHT_STEP_BYTES;
        strides.step = (uint32_t)shape.outputs * WEIGHT_STEP_BYTES;
    }
    return strides;
}

/* The inputs that share a place in `scales`. */
SHARED_INLINE int32_t weight_span(struct weight_shape shape)
{
    return MAX(shape.scale_span, (int32_t)QUANTIZE_GROUP);
}

SHARED_INLINE int32_t weight_spans(struct weight_shape shape)
{
    return DIVIDE_UP(shape.inputs, weight_span(shape));
}

SHARED_INLINE int32_t weight_scale_bytes(struct weight_shape shape)
{
    if (quantize_byte_scale_span(shape.format))
        return shape.format == WEIGHT_NVFP4 ? 2 : 1;
    return shape.scale_span > 0 ? 4 : 2;
}

SHARED_INLINE bool weight_has_zeros(struct weight_shape shape)
{
    return shape.format == WEIGHT_INT4 || (shape.format == WEIGHT_INT8 && shape.scale_span > 0);
}

/* From one span's scales to the next's. */
SHARED_INLINE int32_t weight_scale_stride(struct weight_shape shape)
{
    return ROUND_UP(weight_width(shape), WEIGHT_SCALE_MULTIPLE) * (shape.gated ? 2 : 1);
}

/* In `scales`, `zeros` and `factors`. */
SHARED_INLINE int64_t weight_scale_index(struct weight_shape shape, int32_t row, int32_t span)
{
    int32_t width = weight_width(shape);
    int32_t padding = row < width ? 0 : ROUND_UP(width, WEIGHT_SCALE_MULTIPLE) - width;
    return (int64_t)span * weight_scale_stride(shape) + row + padding;
}
