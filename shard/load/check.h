/* Checks that a checkpoint holds the model that its config describes. Every shard checks the whole
 * checkpoint, so all report the same error. */
#pragma once

#include "shard/load/locate.h"

/* Opens the checkpoint in `folder`, and those of the model's Dense modules. Close `checkpoint` even after a
 * failure. */
bool load_open(struct checkpoint *checkpoint, const char *folder, const struct model_config *config,
               struct error *error);

struct checkpoint_types {
    enum dtype matrices; /* the type that holds the body's float matrices exactly */
    /* Some matrices that the device keeps as floats may need float32: dequantized ones, and a Dense module's,
     * which is saved apart. */
    bool has_others;
};

/* Fails on a missing or misshapen tensor, and on a spare one that cannot be passed over. Quantized modules
 * must have been joined. */
bool load_check(struct checkpoint *checkpoint, const struct model_config *config,
                struct checkpoint_types *types, struct error *error);

/* Fails unless the tensor has floats, in the shape `wanted`. `source` is such as "config.json implies". */
bool load_check_tensor(const struct tensor *tensor, const int64_t *wanted, int32_t rank, const char *source,
                       struct error *error);
