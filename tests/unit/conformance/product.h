/* Running `linear` and `gated_linear` on a rig. `in` is [rows, shape.inputs]. */
#pragma once

#include "tests/unit/conformance/rig.h"

void rig_record_product(struct rig *rig, const struct weight *weight, struct weight_shape shape,
                        const float *in, int32_t rows, enum dtype out_dtype);
/* Once for each type of result that the product can have. */
void rig_record_products(struct rig *rig, const struct weight *weight, struct weight_shape shape,
                         const float *in, int32_t rows);

/* Multiplies random rows all at once, and again in batches that grow by the factor `growth`, plus one. */
void rig_require_same_bits_in_any_batch(struct rig *rig, const struct weight *weight,
                                        struct weight_shape shape, int32_t rows, int32_t growth);
