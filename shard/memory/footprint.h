/* The memory that a shard will take, worked out from the config alone: from the lists and limits by which the
 * shard allocates, and from each back end's own statement of its scratch memory. */
#pragma once

#include "comm/link/link.h"
#include "model/partition.h"
#include "shard/memory/pool_size.h"

/* Some of a shard's weights. */
struct weight_total {
    uint64_t bytes;
    uint64_t values;
};

struct footprint {
    struct partition partition;
    enum dtype weight_dtype;
    enum dtype kv_dtype;
    uint64_t weight_bytes;  /* with the adapter slots and a drafter */
    uint64_t scratch_bytes; /* the largest step's, in the model and in the back end */
    struct cache_groups groups;
    struct pool_units units;

    /* What a step reads, for estimates of speed. */
    struct weight_total layers;                         /* all but the experts */
    struct weight_total experts[STACK_MAX_BLOCK_SPECS]; /* by block spec */
    struct weight_total output_head;
};

/* `setup->options.layout` must be decided. This can fail only for the CPU, whose back end is created in order
 * to measure it. */
bool footprint_of(const struct link_setup *setup, enum dtype checkpoint_dtype, bool on_gpu, int32_t shard,
                  struct footprint *footprint, struct error *error);
