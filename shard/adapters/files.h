/* A LoRA adapter's tensors, matched with the modules of the base model. */
#pragma once

#include "common/adapter_config.h"
#include "shard/adapters/layout.h"
#include "shard/locate.h"

struct adapter_files {
    struct adapter_config config;
    struct checkpoint tensors;
    struct locator base; /* its checkpoint is empty with dummy weights */
};

/* What an adapter has for one part of a target. Any tensor may be NULL. */
struct adapted_module {
    struct tensor_name path;        /* as PEFT's patterns see it */
    const struct tensor *a;         /* [rank, inputs] */
    const struct tensor *b;         /* [outputs, rank] */
    const struct tensor *magnitude; /* [outputs] */
    const struct tensor *whole;     /* in place of the base's, and stored like it */
    const struct tensor *bias;      /* of a classifier */
    struct location base;
};

struct adapted_module adapter_find_module(const struct adapter_files *files,
                                          const struct adapter_target *target, int part);

/* The base checkpoint's MODULE.SUFFIX, or NULL. */
const struct tensor *adapter_find_base(const struct adapter_files *files, const char *module,
                                       const char *suffix);

/* Fails on a missing, misshapen or unexpected tensor anywhere in the model. `whole` is the layout of a shard
 * that is alone. */
bool adapter_check_tensors(const struct adapter_files *files, const struct adapter_layout *whole,
                           struct error *error);

/* Part of a matrix, or of a vector as one row, as float32. The caller frees it. NULL after a failure. */
float *adapter_read_floats(const struct checkpoint *checkpoint, const struct tensor *tensor,
                           struct range rows, struct range columns, struct error *error);
/* How many rows of this width to read at a time. */
int32_t adapter_rows_at_once(int32_t width);
/* Frees values[rows, columns], and returns them as [columns, rows]. */
float *adapter_transpose(float *values, int32_t rows, int32_t columns);
