/* From a setup message to a model that is ready to step: device, weights, scratch and KV pool. */
#pragma once

#include "comm/link/link.h"
#include "shard/adapters/layout.h"
#include "shard/load/identity.h"
#include "shard/memory/kv_cache.h"
#include "shard/offload/offload.h"
#include "shard/serve/drafter_start.h"
#include "shard/serve/model_files.h"

/* Its parts point to each other, so it must stay where it is. */
struct started {
    struct model_config config; /* that of the files */
    struct model_slice *slice;
    struct backend *backend;
    struct model model;
    struct kv_cache cache;
    struct started_drafter drafter;
    struct offload *offload; /* NULL without any */
    struct adapter_layout adapters;
    const struct model_files
        *files; /* the caller's. After the start, adapters and `start_refill` read them */
    struct identity identity;
    struct link_ready limits; /* the same on every shard, but for its place */
    struct link_shard report;
};

/* The next three are collective over the job that `stage` is part of. If any shard fails, all do, with that
 * shard's reason. Call `start_undo` even after a failure. */

/* The setup's `threads` are those that `cores_claim` has given. */
bool start_model(struct started *started, const struct link_setup *setup, struct model_files *files,
                 struct collectives *stage, struct error *error);
/* Writes other weights over those of a started model, which runs no step meanwhile. Its memory, kernels and
 * graphs stay. The result has the bits of a start from `files`, or else this fails. The caller must use no KV
 * page, supplied row or adapter slot of the old weights again. */
bool start_refill(struct started *started, const struct link_setup *setup, struct model_files *files,
                  struct collectives *stage, struct error *error);
/* For a program that takes no adapters and no other weights: claims the cores, opens the files, and starts.
 */
bool start_once(struct started *started, struct link_setup *setup, struct collectives *stage,
                struct error *error);

void start_undo(struct started *started);
