/* The quantized modules of a checkpoint. Each library stores one as several tensors, in a packing of its own.
 * Here they become one matrix "NAME.weight" of [outputs, inputs], whose parts are read in the form of
 * `struct weight_codes`. Stacked experts become one tensor of [experts, outputs, inputs], under the name that
 * they have as floats, and its rows are counted through all the experts. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "model/quantization_config.h"

/* If the module lacks one of these tensors, that tensor's name is NULL. */
struct quantized_tensor {
    enum quantization_method method;
    enum weight_format format;
    bool zeros_less_one;
    bool has_one_scale; /* for all its experts */
    int32_t experts;    /* 0 unless it is stacked */
    int32_t outputs;    /* of one expert */
    int32_t inputs;
    int32_t group_size; /* inputs that share a scale */
    int32_t block_rows; /* outputs that share a scale */
    int32_t groups;
    struct tensor codes;
    struct tensor scales;
    struct tensor zeros;
    struct tensor group_index;
    struct tensor factor; /* NVFP4's scale for the whole tensor, or for each expert */
    /* Only in NF4, whose blocks run through the rows. If its scales are quantized too, they are bytes. */
    struct {
        int32_t block;
        int32_t nested_block; /* of scales */
        float nested_offset;
        struct tensor nested_scales;
        struct tensor nested_table;
    } nf4;
};

/* The largest size that divides both. */
static inline int32_t quantized_common_size(int32_t a, int32_t b)
{
    while (b != 0) {
        int32_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* Checks each module's tensors, replaces its tensor of codes by the joined matrix, and marks its other
 * tensors as spare. */
bool quantized_tensors_join(struct checkpoint *checkpoint, const struct quantization_config *config,
                            struct error *error);

/* Whether a tensor of this name is a static scale for activations or the KV cache. A model need not use
 * such a scale. */
bool quantized_scales_activations(const char *name);

/* groups[columns.count] = the group of each of these inputs. */
bool quantized_read_groups(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                           struct range columns, int32_t *groups, struct error *error);

/* Whether two tensors with equally many columns can be fused into one weight: neither is quantized, or both
 * are, in one format and with the same groups. If the groups cannot be read, loading will report why. */
bool quantized_alike(const struct checkpoint *checkpoint, const struct tensor *first,
                     const struct tensor *second);

/* Both are [rows.count, tensor->groups], and mean what they do in `struct weight_codes`. */
bool quantized_read_scales(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                           struct range rows, float *scales, uint8_t *zeros, struct error *error);

/* Codes are packed in words or bytes. Returns `columns` widened to whole ones, which is what a read covers.
 */
struct range quantized_cover(const struct quantized_tensor *tensor, struct range columns);

/* codes[rows.count, quantize_row_bytes of the cover], whose padding is left as it is. */
bool quantized_read_codes(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                          struct range rows, struct range cover, uint8_t *codes, struct error *error);

/* values[rows.count, columns.count] = the weights that the codes stand for. */
bool quantized_read_floats(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                           struct range rows, struct range columns, float *values, struct error *error);
