/* From a setup message to a model that is ready to step: device, weights, scratch and KV pool. */
#pragma once

#include "comm/link/link.h"
#include "shard/models/decoder.h"

struct started {
    struct decoder model;
    struct link_ready limits; /* the same on every shard */
    struct link_shard report;
};

/* Collective. If any shard fails, all do, with that shard's reason. Call `start_undo` either way. */
bool start_model(struct started *started, const struct link_setup *setup, struct collectives *collectives,
                 struct error *error);
void start_undo(struct started *started);
