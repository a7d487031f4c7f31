/* How much of its free memory a shard gives to its caches, and how that is divided between KV pages and the
 * state slots of recurrent layers. Both counts are common to a replica's shards. So the slots are the fewest
 * that any shard's `pool_size_slots` gives, and the pages then the fewest from `pool_size_pages`. */
#pragma once

#include "comm/link/link.h"

/* What one shard's layers keep. Either size may be 0. */
struct pool_units {
    uint64_t page_bytes;
    uint64_t state_bytes;  /* of one slot */
    int64_t context_pages; /* for one sequence of the whole context */
    bool has_states;       /* some layer of some stage is recurrent */
};

struct partition;

struct pool_units pool_size_units(const struct link_setup *setup, const struct partition *partition,
                                  const struct cache_groups *groups, uint64_t page_bytes);

/* The size of a shard's caches, with `available` bytes left for them. `seats` is how many shards share the
 * host's memory, or 0 on a GPU. */
uint64_t pool_size_bytes(const struct engine_options *engine, const struct pool_units *units,
                         uint64_t available, int32_t seats);

/* The state slots for caches of `bytes`. A model with states gets at least one, whether or not that fits. */
int32_t pool_size_slots(const struct engine_options *engine, const struct pool_units *units, uint64_t bytes);
/* The pages that fit beside `slots` state slots; 0 if those do not fit. */
int32_t pool_size_pages(const struct pool_units *units, uint64_t bytes, int32_t slots);

/* The size of caches in which the KV pages get `kv_bytes`, and the states their usual share. */
uint64_t pool_size_with_states(const struct engine_options *engine, const struct pool_units *units,
                               uint64_t kv_bytes);
