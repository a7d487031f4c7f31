/* Orders that change which weights a group of shards has on its devices, if any.
 *
 * The coordinator sends LINK_ORDER, a `struct link_order`, to every shard of the group. The shards obey it
 * together, once the plans before it have been answered. Each answers with LINK_ORDER_DONE, whose payload is
 * empty or else the reason for a failure. There are two exceptions: ORDER_FORGET has no answer, and an
 * ORDER_LOAD that succeeds is answered with LINK_READY.
 *
 * A shard keeps the files of each version open until ORDER_FORGET. So it can go back to a version, or wake up
 * with it, even if those files have been deleted or replaced meanwhile. */
#pragma once

#include <string.h>

#include "comm/link/link.h"

/* One version of the served model's weights. */
struct link_weights {
    uint64_t number; /* 0 for those that the server started with; never used twice */
    uint64_t config_hash;
    int32_t load_format;   /* enum load_format */
    bool has_other_folder; /* than the first version, so a shard's own MODEL does not stand for it */
    char folder[4096];     /* these two as in `link_setup` */
    char repository[256];
};

enum order_kind {
    ORDER_CHECK, /* opens the version's files and checks them; the device is not touched */
    /* Puts the version on the device. Slots, caches and adapters start empty, and plans are numbered from 0
     * again. After a failure the device holds nothing. */
    ORDER_LOAD,
    ORDER_UNLOAD, /* gives all of the device's memory back */
    ORDER_FORGET, /* closes the files of all other versions */
};

struct link_order {
    int32_t kind;        /* enum order_kind */
    int32_t max_context; /* that the server has promised */
    struct link_weights weights;
};

static inline struct link_weights link_weights_of(const struct link_setup *setup)
{
    struct link_weights weights = {setup->weights_number, setup->config_hash, setup->options.load_format,
                                   .has_other_folder = setup->has_other_folder};
    memcpy(weights.folder, setup->folder, sizeof weights.folder);
    memcpy(weights.repository, setup->repository, sizeof weights.repository);
    return weights;
}

/* A drafter that has no folder of its own is a layer of the served model, and changes with it. */
static inline void link_setup_take_weights(struct link_setup *setup, const struct link_weights *weights)
{
    setup->weights_number = weights->number;
    setup->config_hash = weights->config_hash;
    setup->options.load_format = weights->load_format;
    setup->has_other_folder = weights->has_other_folder;
    memcpy(setup->folder, weights->folder, sizeof setup->folder);
    memcpy(setup->repository, weights->repository, sizeof setup->repository);
    if (setup->drafter.model.drafter.kind && !*setup->drafter.folder && !*setup->drafter.subfolder)
        setup->drafter.config_hash = weights->config_hash;
}
