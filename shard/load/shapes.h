/* The shape and the size that a tensor has on a device, from its spec alone. `format` is what --quantization
 * asks for. */
#pragma once

#include "kernels/ops.h"
#include "model/slice.h"

/* The columns that one head takes in a matrix whose columns are split by heads. Padding keeps each group of
 * integers inside one head, so that it is the same group however the heads are split. */
int32_t tensor_head_columns(const struct tensor_spec *spec, enum weight_format format);
/* This shard's columns, with that padding. */
int32_t tensor_stored_columns(const struct tensor_spec *spec, enum weight_format format);

/* The shape on the device of a tensor that the checkpoint has as floats. */
struct weight_shape tensor_shape(const struct tensor_spec *spec, enum weight_format format);

/* The bytes that a tensor takes, if float matrices are of `dtype`. For a quantized checkpoint this is an
 * estimate from its config, since no tensor is read. */
uint64_t tensor_bytes(const struct tensor_spec *spec, const struct model_config *config, enum dtype dtype,
                      enum weight_format format);
/* The same for all of a slice's tensors. */
uint64_t slice_weight_bytes(const struct model_slice *slice, enum dtype dtype, enum weight_format format);
