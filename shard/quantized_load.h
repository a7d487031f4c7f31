/* Brings a shard's slice of quantized tensors onto its device as a coded weight, with every value as it is.
 */
#pragma once

#include "kernels/ops.h"
#include "shard/quantized_tensor.h"

/* A fused weight has the rows of several parts, one under the other. */
struct weight_part {
    const struct tensor *tensor;
    struct range rows;
};

/* All parts are quantized, and alike. */
struct quantized_slice {
    const struct weight_part *parts;
    int part_count;
    struct range columns;
};

enum quantized_outcome {
    QUANTIZED_LOADED,
    QUANTIZED_NO_MEMORY,
    QUANTIZED_FAILED, /* `error` says why */
};

/* `*shape` comes as that of a float weight, and becomes that of `*weight`. */
enum quantized_outcome quantized_load(const struct checkpoint *checkpoint, struct backend *backend,
                                      struct quantized_slice slice, struct weight_shape *shape,
                                      struct weight **weight, struct error *error);

/* What a float weight's shape is likely to become, for sizing memory before any tensor is read. */
struct weight_shape quantized_estimate(const struct quantization_config *config, struct weight_shape shape);
