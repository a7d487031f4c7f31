/* What differs between cache groups. Each `enum cache_kind` that a group can have has a rule, in a file of
 * its own, and a row in the table of cache.c. */
#pragma once

#include "coordinator/schedule/cache/page_pool.h"
#include "model/cache_groups.h"

/* The state of a walk over a sequence's blocks. At each block, the groups are visited in order. */
struct prefix_walk {
    /* The id of the prefix before this block; once the full group has been visited, of the prefix that ends
     * with this block. */
    uint64_t prefix;
    struct block_inputs inputs;
};

struct cache_rule {
    /* The first block that a sequence needs in order to continue at `position`. The sequence releases earlier
     * blocks, and a prefix hit that ends at `position` must find every block from this one on. The result
     * never decreases as `position` grows. */
    int32_t (*first_needed)(const struct cache_group *group, int32_t position);
    /* The cached block of group number `group` at the walk's position, or NO_BLOCK. */
    int32_t (*find)(const struct page_pool *pool, int32_t group, struct prefix_walk *walk);
    /* Offers a complete block to the prefix cache. A rule need not keep every one. */
    void (*publish)(struct page_pool *pool, int32_t group, int32_t block, struct prefix_walk *walk);
};

extern const struct cache_rule cache_rule_full;
extern const struct cache_rule cache_rule_window;
