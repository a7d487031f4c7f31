/* A shard's KV pools: how many pages they get, and where in them each block keeps its keys and values. */
#pragma once

#include "comm/link/link.h"
#include "shard/models/model.h"

/* The caller sets `groups` first. The pools live as long as the back end. */
struct kv_cache {
    struct cache_groups groups;
    int32_t pages;
    uint64_t bytes;
    int32_t pool_count;
    struct kv_pool *pools[MAX_ATTENTION_KINDS];
};

/* The bytes of one page in all of the slice's pools. */
uint64_t kv_cache_page_bytes(const struct cache_groups *groups, const struct model *model);

/* Sets `pages` to what this shard can hold. `seats` is as for `pool_size_bytes`. Collective. */
bool kv_cache_size(struct kv_cache *cache, const struct model *model, const struct link_setup *setup,
                   int32_t seats, struct error *error);
/* Lowers `pages` to what all shards can hold, makes the pools, and gives each of the model's blocks its place
 * in them. Collective over `job`. */
bool kv_cache_create(struct kv_cache *cache, struct model *model, struct collectives *job,
                     struct error *error);

/* Copies KV pages. Call it between steps. */
void kv_cache_copy(const struct kv_cache *cache, struct backend *backend, const struct page_copy *copies,
                   int32_t count);
