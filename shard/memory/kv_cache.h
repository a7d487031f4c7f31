/* A shard's KV pools: how many pages they get, and where in them each block keeps its keys and values. The
 * state slots of recurrent layers share their budget. */
#pragma once

#include "comm/link/link.h"
#include "shard/memory/pool_size.h"
#include "shard/memory/state_pool.h"

/* The caller sets `groups` and `team_place` first. The pools live as long as the back end. */
struct kv_cache {
    struct cache_groups groups;
    int32_t team_place;
    struct pool_units units;
    uint64_t budget_bytes;
    int32_t pages;
    int32_t state_slots;
    int32_t pool_count;
    struct kv_pool *pools[MAX_ATTENTION_KINDS];
    char *entry_pages; /* [pages, `entry_page_bytes`]; see model/entry_pages.h */
    uint64_t entry_page_bytes;
    struct state_pool states;
    uint64_t drafter_page_bytes; /* what a drafter's cache adds to each page; the caller sets it */
    char *features;              /* of a drafter's cache: [pages, `feature_page_bytes`] */
    uint64_t feature_page_bytes;
};

/* The bytes of a page's features on a shard with that slice of a drafter. */
static inline uint64_t kv_cache_feature_bytes(const struct model_slice *slice, enum dtype activation_dtype)
{
    return dtype_size(activation_dtype) * KV_PAGE_TOKENS * (uint64_t)slice->drafter.feature_values;
}

/* The bytes of one page in all of the slice's pools. */
uint64_t kv_cache_page_bytes(const struct cache_groups *groups, const struct model *model);

/* Sets the budget, and `state_slots` to what this shard can hold. `seats` is as for `pool_size_bytes`.
 * Collective. */
bool kv_cache_size(struct kv_cache *cache, const struct model *model, const struct link_setup *setup,
                   int32_t seats, struct error *error);
/* Sets `state_slots` and `pages` to what all shards can hold, makes the pools, and gives each of the model's
 * blocks its place in them. Collective over `job`. */
bool kv_cache_create(struct kv_cache *cache, struct model *model, struct collectives *job,
                     struct error *error);

/* The same for a cache whose `pages` are set, such as a drafter's. False if the device is out of memory. */
bool kv_cache_create_pages(struct kv_cache *cache, struct model *model);

/* In place of that, for a drafter with a `window`: gives it its places in the pages of its target's cache. */
void kv_cache_lend(const struct kv_cache *cache, struct model *drafter);

/* Makes those of a plan's copies whose pages this shard has. Call it between steps. */
void kv_cache_copy(const struct kv_cache *cache, struct backend *backend, const struct page_copy *copies,
                   int32_t count);
