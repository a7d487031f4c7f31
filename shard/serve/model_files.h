/* One version of a model's weights as open files, which have been checked against the config on every shard.
 * No device is needed for that. */
#pragma once

#include "base/types/collectives.h"
#include "checkpoint/checkpoint.h"
#include "comm/link/link.h"

struct model_files {
    uint64_t number;            /* `link_setup.weights_number` */
    struct model_config config; /* the setup's, unless the checkpoint turned out to have an untied head */
    bool is_dummy;              /* then both checkpoints are empty */
    enum dtype dtype;           /* of the matrices */
    struct checkpoint checkpoint;
    struct checkpoint drafter_checkpoint;
    bool was_loaded;
    uint64_t weights_hash; /* if it was */
};

/* Collective over `job`. If any shard fails, all return NULL, with that shard's reason. `own_model` is a
 * folder or hub id to use in place of the one that the coordinator started with, or NULL. */
struct model_files *model_files_open(const struct link_setup *setup, const char *own_model,
                                     struct collectives *job, struct error *error);
/* Accepts NULL. */
void model_files_close(struct model_files *files);
