/* Finds a model's parameters in a checkpoint, under the names that its family gives them. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "shard/models/parameters.h"

struct locator {
    const struct checkpoint *checkpoint; /* may be NULL, where only names are wanted */
    const struct model_config *config;
    const struct family *family;
    struct name_prefixes prefixes;
    struct partition whole;
};

struct tensor_name {
    char text[160];
};

/* Where one part of a parameter lies. Rows and columns are the parameter's, however the tensor is stored. */
struct location {
    const struct tensor *tensor; /* NULL if it is missing */
    int32_t first_row;           /* above 0 where the tensor has other parts before this one */
    int32_t tensor_rows;
    bool transposed;
};

struct locator locator_create(const struct checkpoint *checkpoint, const struct model_config *config);
struct tensor_name locate_name(const struct locator *locator, const struct parameter *parameter, int part);
struct location locate(const struct locator *locator, const struct parameter *parameter, int part);

/* Whether a tensor belongs to a part of such models that the language model does without. */
bool locate_family_ignores(const struct locator *locator, const char *name);

/* Fails unless the tensor has floats, in the shape `wanted`. `source` is such as "config.json implies". */
bool locate_check_tensor(const struct tensor *tensor, const int64_t *wanted, int32_t rank, const char *source,
                         struct error *error);

/* The tensor that holds the output head's rows. */
struct tensor_name locate_output_head(const struct locator *locator);

bool locate_is_output_head(const struct locator *locator, const char *name);

/* Gives the embedding and the output head. True if the config ties them, both were saved, and the task needs
 * the head. */
bool locate_tied_pair(const struct locator *locator, const struct tensor *pair[2]);

/* False where quantized parts can be fused only as floats. */
bool locate_parts_alike(const struct locator *locator, const struct parameter *parameter);

/* Fails on a missing or misshapen tensor, and on a spare one that cannot be passed over. Quantized modules
 * must have been joined. `*dtype` is the type that holds all its matrices exactly. */
bool load_check(struct checkpoint *checkpoint, const struct model_config *config, enum dtype *dtype,
                struct error *error);

/* Whether some parameter of a checked checkpoint has parts that are not alike. */
bool load_widens_any(const struct checkpoint *checkpoint, const struct model_config *config);
