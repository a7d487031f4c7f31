/* A drafter's part in the phases of a shard's start. Only the shards of the last pipeline stage hold one. */
#pragma once

#include "comm/link/link.h"
#include "shard/load/load.h"
#include "shard/memory/kv_cache.h"

/* All zeros is no drafter. Its parts point to each other, so it must stay where it is. */
struct started_drafter {
    struct model_config config;
    struct model_slice *slice; /* NULL on a shard that holds none */
    struct model model;
    struct kv_cache cache;
};

/* Finds its files, which may mean a download. `served_folder` is that of the served model on this host. The
 * caller frees the result. */
char *drafter_find_folder(const struct link_drafter *order, const char *served_folder, struct error *error);
/* Opens its checkpoint, and checks that against its config. Close it even after a failure. */
bool drafter_open(struct checkpoint *checkpoint, const char *folder, const struct link_drafter *order,
                  struct error *error);

/* Makes `model` from `slice`, and ties it to its target. */
void drafter_create_model(struct started_drafter *drafter, struct model *target);
/* Adds the size of its weights to `*bytes`. `source->checkpoint` is its own, or NULL. */
bool drafter_create_weights(struct started_drafter *drafter, const struct weight_source *source,
                            uint64_t *bytes, struct error *error);
bool drafter_fill_weights(const struct started_drafter *drafter, const struct weight_source *source,
                          struct error *error);

/* Frees `model` and `slice`. */
void drafter_free_model(struct started_drafter *drafter);
