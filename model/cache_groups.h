/* How a model's layers share one budget of KV pages. docs/internals/caches.md has the design.
 *
 * Layers whose caches follow one rule form a group. A group keeps KV_PAGE_TOKENS positions of a sequence in
 * one cache block, and a block is a whole number of pages. All pages of a shard have one size, so any page
 * can serve any group. Page i of each of a group's blocks makes up one page table, which some of its layers
 * use.
 *
 * If teams of shards divide the cache, a block of the full group has its pages on one member of each team,
 * and a block of any other group has as many on every member. Counts of pages here are those of one shard. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/types/dtype.h"
#include "base/types/kv_page.h"
#include "model/cache_spec.h"

enum {
    MAX_MODEL_GROUPS = 4, /* layers whose window would need a further group keep all their pages */
    MAX_MODEL_TABLES = 32,
    MAX_CACHE_GROUPS = MAX_MODEL_GROUPS + 1, /* with a drafter's */
    /* A context fits a pool if its prompt can be read there in chunks of this many rows. */
    CACHE_CHUNK_ROWS = 128,
};

struct cache_group {
    enum cache_kind kind;
    int32_t window;
    int32_t tables; /* the pages in one of its blocks */
};

/* Plain data, the same on every shard of a replica. The first group is of CACHE_FULL. It has no tables if all
 * layers slide. */
struct cache_groups {
    int32_t count;
    struct cache_group items[MAX_CACHE_GROUPS];
    int32_t team_shards; /* 0 without teams */
    /* 0, or the last group is a drafter's, whose features need pages of at least this size. */
    int32_t drafter_page_bytes;
};

static inline int32_t cache_groups_team(const struct cache_groups *groups)
{
    return MAX(groups->team_shards, 1);
}

/* Among how many shards the blocks of group number `group` go round. */
static inline int32_t cache_groups_spread(const struct cache_groups *groups, int32_t group)
{
    return group == 0 ? cache_groups_team(groups) : 1;
}

/* The number of the group for a layer with this window, or with none if that is 0. A window that has no group
 * of its own uses the full group, which keeps every position. */
static inline int32_t cache_groups_find(const struct cache_groups *groups, int32_t window)
{
    for (int32_t group = 1; group < groups->count; group++)
        if (groups->items[group].window == window)
            return group;
    return 0;
}

/* One table for all layers, which keeps every page. */
static inline struct cache_groups cache_groups_plain(void)
{
    return (struct cache_groups){1, .items = {{CACHE_FULL, .tables = 1}}};
}

struct layout;

/* The groups that waste the least memory. Without teams, the result is `cache_groups_plain` unless groups
 * make a sequence of `context` tokens smaller. */
struct cache_groups cache_groups_of(const struct model_config *config, const struct layout *layout,
                                    int32_t context);

/* Adds a group for the setup's drafter, which has a `window`. Its first table has the drafter's KV cache, and
 * the others share each token's features. All of them lie in the target's pages of entries. So the features,
 * which are several times as large as the target's own cache of a token, take memory for one window only. */
void cache_groups_add_drafter(struct cache_groups *groups, const struct model_config *target,
                              const struct layout *layout, const struct model_config *drafter,
                              enum dtype kv_dtype);

/* The group whose tables a drafter uses, and the first of them. A drafter without a group of its own uses
 * only the first table of all. */
static inline int32_t cache_groups_drafter_group(const struct cache_groups *groups)
{
    return groups->drafter_page_bytes > 0 ? groups->count - 1 : 0;
}
int32_t cache_groups_drafter_table(const struct cache_groups *groups);

/* The number of tables in all groups, which is also the pages that KV_PAGE_TOKENS positions take in all
 * layers. */
int32_t cache_groups_tables(const struct cache_groups *groups);

/* The pages that KV_PAGE_TOKENS positions take in all layers, on all members of a team together. */
int32_t cache_groups_team_pages(const struct cache_groups *groups);

/* The first block that a row at `position`, or any later row, reads. */
static inline int32_t cache_group_first_block(const struct cache_group *group, int32_t position)
{
    return group->kind == CACHE_WINDOW ? MAX(position + 1 - group->window, 0) / KV_PAGE_TOKENS : 0;
}

/* The most blocks, or pages, that a sequence of up to `length` tokens needs at once, if none of its runs has
 * more than `rows` rows. */
int32_t cache_group_most_blocks(const struct cache_group *group, int32_t length, int32_t rows);
int64_t cache_groups_most_pages(const struct cache_groups *groups, int32_t length, int32_t rows);

/* The longest context, up to `wanted`, that fits in `pages`. */
int32_t cache_groups_longest_context(const struct cache_groups *groups, int64_t pages, int32_t wanted);

/* One shard's KV pools: one for each head layout among its layers, the largest first. */
struct cache_pools {
    int32_t count;
    struct {
        struct head_layout heads;
        int32_t layers; /* not set for a view */
    } items[MAX_ATTENTION_KINDS];
    bool has_views; /* every pool but the first is a view of the first; see `kv_pool_view` in kernels/ops.h */
    uint64_t page_bytes; /* of one page in all of them */
};

struct cache_place {
    int32_t pool;  /* -1 for a layer without a KV cache */
    int32_t layer; /* in that pool */
    int32_t table; /* counted through all groups */
};

/* A callback that gives the bytes of one layer's page. */
struct page_sizer {
    size_t (*bytes)(void *context, const struct head_layout *heads);
    void *context;
};

/* `places` is NULL, or gets one for each of the partition's layers. */
struct cache_pools cache_pools_of(const struct model_config *config, const struct partition *partition,
                                  const struct cache_groups *groups, struct page_sizer sizer,
                                  struct cache_place *places);
