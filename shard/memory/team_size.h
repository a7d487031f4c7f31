/* What `-dcp auto` comes to. A starting shard and `trireme plan` both ask here. */
#pragma once

#include "comm/link/link.h"

/* Gives the longest context, up to the one that was asked for, that a replica would hold with teams of a
 * size. */
struct context_estimator {
    int32_t (*longest)(void *context, int32_t team_shards);
    void *context;
};

/* `setup->options.layout` is decided, except perhaps for its teams. A latent cache is always divided. Any
 * other is divided among the fewest shards with which the context fits; and if it never does, among those
 * that hold the most of it. */
int32_t team_size_choose(const struct link_setup *setup, struct context_estimator estimator);
