/* How a checkpoint was quantized, from `quantization_config` in config.json. The tensors show which
 * modules are quantized, and in which of the formats that the config declares. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "base/types/dtype.h"
#include "model/module_rules.h"

struct cJSON;

/* The values of --quantization. */
enum quantization_method {
    QUANTIZATION_NONE,
    QUANTIZATION_INT8, /* only made at load, never a checkpoint's method */
    QUANTIZATION_INT4, /* likewise */
    QUANTIZATION_FP8,
    QUANTIZATION_GPTQ,
    QUANTIZATION_AWQ,
    QUANTIZATION_COMPRESSED_TENSORS,
    QUANTIZATION_MODELOPT,
    QUANTIZATION_MXFP4,
    QUANTIZATION_BITSANDBYTES,
};

/* What a config says of the modules in one format. */
struct quantization_scheme {
    int32_t group_size; /* the inputs that share a scale; 0 for all */
    int32_t block_rows; /* the outputs that share a scale */
    bool is_declared;
    bool has_zeros;       /* every module must have zero points */
    bool zeros_less_one;  /* as GPTQ's first format stores them */
    bool has_group_index; /* every module must say which group each input is in */
};

/* Plain data, which crosses the link. */
struct quantization_config {
    enum quantization_method method;
    enum weight_format format; /* of the declared ones, the first with the fewest bits */
    struct quantization_scheme schemes[WEIGHT_FORMAT_COUNT];
    struct module_rules modules;
};

const char *quantization_method_name(enum quantization_method method);

/* `root` is the config.json of `folder`. Refuses, by name, any method or option that would be misread. */
bool quantization_config_read(const char *folder, const struct cJSON *root,
                              struct quantization_config *config, struct error *error);

/* Turns the value of --quantization into the `enum weight_format` that is to be made at load. With `dummy`
 * weights that is the nearest to the checkpoint's own, and `config` is cleared. */
bool quantization_config_resolve(struct quantization_config *config, int32_t *option, bool dummy,
                                 struct error *error);
