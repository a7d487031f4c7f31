/* The scheduler's KV cache: one pool of pages, from which each sequence fills a block table for each cache
 * group, and the state slots of recurrent layers. docs/internals/caches.md has the design. */
#pragma once

#include "comm/link/plan.h"
#include "coordinator/schedule/cache/block_tables.h"
#include "coordinator/schedule/cache/rule.h"
#include "coordinator/schedule/cache/state_cache.h"

struct cache {
    struct page_pool *pool;
    struct cache_groups groups;
    const struct cache_rule *rules[MAX_CACHE_GROUPS];
    int32_t pages;       /* of each shard; an encoder has none */
    int32_t entry_pages; /* the pages that one table entry takes in all groups, on the shard that has its full
                            block */
    bool prefix_caching; /* otherwise only the sequences of one fork group share */
    uint64_t salt;       /* part of every name; see `scheduler_forget_prefixes` */
    /* The blocks that the current plan copies from. They are held until that plan is complete. */
    ARRAY(int32_t) copied;
    struct state_cache states;
};

/* At most `slots` sequences of `context` tokens hold blocks at once. */
struct cache cache_create(const struct cache_groups *groups, int32_t pages, int32_t state_slots,
                          int32_t slots, int32_t context, bool prefix_caching);
void cache_destroy(struct cache *cache);

/* Whether a running sequence releases blocks as it advances, which is so with sliding windows. */
static inline bool cache_frees_blocks(const struct cache *cache)
{
    return cache->groups.count > 1;
}

static inline bool cache_has_states(const struct cache *cache)
{
    return cache->states.slots > 0;
}

static inline int32_t cache_first_needed(const struct cache *cache, int32_t group, int32_t position)
{
    return cache->rules[group]->first_needed(&cache->groups.items[group], position);
}

/* The member of a team that has a group's block at that entry, or EVERY_MEMBER. */
static inline int32_t cache_member_of(const struct cache *cache, int32_t group, int32_t entry)
{
    return group == 0 ? entry % cache_groups_team(&cache->groups) : EVERY_MEMBER;
}

/* The most pages that a sequence still needs on one shard to reach `length`, if it may be prefilled in small
 * chunks. */
int64_t cache_pages_to_come(const struct cache *cache, const struct block_tables *tables, int32_t length);

/* Takes blocks for the positions before `end`, as far as pages are available. True if it has them all. */
bool cache_cover(struct cache *cache, struct block_tables *tables, int32_t end);
/* The largest `end` for which `cache_cover` would succeed. */
int64_t cache_reach(const struct cache *cache, const struct block_tables *tables);

/* Gives up the blocks that no row from `position` on reads. The plan being made must have no run of the
 * sequence, since others may write to those pages in that plan's step. */
void cache_trim(struct cache *cache, struct block_tables *tables, int32_t position);
/* Releases all of a sequence's blocks and its state slot, and leaves its tables empty. */
void cache_release(struct cache *cache, struct block_tables *tables);

/* Whether every group still holds its block at that entry. */
bool cache_holds_entry(const struct cache *cache, const struct block_tables *tables, int32_t entry);
/* Appends an entry of new blocks, which the plan copies from the same entry of `source`. */
void cache_append_copy(struct cache *cache, struct block_tables *tables, const struct block_tables *source,
                       struct plan *plan);
/* Makes `tables` share the leader's complete blocks, and await a copy of its incomplete last block and of its
 * state. Both sequences must have computed the positions before `position`. Returns how many leading entries
 * had the same tokens already. */
int32_t cache_follow(struct cache *cache, struct block_tables *tables, const struct block_tables *leader,
                     int32_t position);

/* Fills in the run's blocks, and adds their pages and any awaited copy to the plan. */
void cache_plan_run(struct cache *cache, struct block_tables *tables, struct plan_run *run,
                    struct plan *plan);
void cache_end_plan(struct cache *cache, struct plan *plan);
