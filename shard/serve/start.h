/* From a setup message to a model that is ready to step: device, weights, scratch and KV pool. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "comm/link/link.h"
#include "shard/adapters/layout.h"
#include "shard/load/identity.h"
#include "shard/memory/kv_cache.h"
#include "shard/offload/offload.h"
#include "shard/serve/drafter_start.h"

/* Its parts point to each other, so it must stay where it is. */
struct started {
    struct model_config config; /* the setup's, unless the checkpoint turned out to have an untied head */
    struct model_slice *slice;
    struct backend *backend;
    struct model model;
    struct kv_cache cache;
    struct started_drafter drafter;
    struct offload *offload; /* NULL without any */
    struct adapter_layout adapters;
    struct checkpoint checkpoint; /* stays open for adapters; empty with dummy weights */
    struct identity identity;
    struct link_ready limits; /* the same on every shard, but for its place */
    struct link_shard report;
};

/* Collective over the job that `stage` is part of. If any shard fails, all do, with that shard's reason. Call
 * `start_undo` even after a failure. `own_model` is a folder or hub id to use in place of the coordinator's,
 * or NULL. */
bool start_model(struct started *started, const struct link_setup *setup, const char *own_model,
                 struct collectives *stage, struct error *error);
void start_undo(struct started *started);
