/* The quantized modules of a checkpoint. Each library stores one as several tensors, in a packing of its own.
 * Here they become one matrix "NAME.weight" of [outputs, inputs], whose parts are read in the form of
 * `struct weight_codes`. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "model/quantization_config.h"

/* If the module lacks one of these tensors, that tensor's name is NULL. */
struct quantized_tensor {
    struct quantization_config config;
    int32_t outputs;
    int32_t inputs;
    int32_t group_size; /* inputs that share a scale */
    int32_t block_rows; /* outputs that share a scale */
    int32_t groups;
    struct tensor codes;
    struct tensor scales;
    struct tensor zeros;
    struct tensor group_index;
};

/* Checks each module's tensors, replaces its tensor of codes by the joined matrix, and marks its other
 * tensors as spare. */
bool quantized_tensors_join(struct checkpoint *checkpoint, const struct quantization_config *config,
                            struct error *error);

/* Whether a tensor of this name is a static scale for activations or the KV cache. Such scales go unused,
 * since activations and the KV cache are kept more precisely than the scales would allow. */
bool quantized_scales_activations(const char *name);

/* groups[columns.count] = the group of each of these inputs. */
bool quantized_read_groups(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                           struct range columns, int32_t *groups, struct error *error);

/* Whether two tensors with equally many columns can be fused into one weight: neither is quantized, or both
 * are, with the same groups. If the groups cannot be read, loading will report why. */
bool quantized_alike(const struct checkpoint *checkpoint, const struct tensor *first,
                     const struct tensor *second);

/* Both are [rows.count, tensor->groups]. */
bool quantized_read_scales(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                           struct range rows, float *scales, uint8_t *zeros, struct error *error);

/* Codes are packed in words. Returns `columns` widened to whole words, which is what a read covers. */
struct range quantized_cover(const struct quantized_tensor *tensor, struct range columns);

/* codes[rows.count, quantize_row_bytes of the cover], whose padding is left as it is. */
bool quantized_read_codes(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                          struct range rows, struct range cover, uint8_t *codes, struct error *error);

/* values[rows.count, columns.count] = the weights that the codes stand for. */
bool quantized_read_floats(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                           struct range rows, struct range columns, float *values, struct error *error);
