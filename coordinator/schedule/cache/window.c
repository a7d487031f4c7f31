/* The window rule: a sequence keeps the blocks that a later query can see, and a prefix hit needs only those.
 *
 * A block is named by the prefix that ends with it, so it is found whether or not the group's earlier blocks
 * are still cached. Every block is published, since another prompt may part from this one anywhere. */
#include "coordinator/schedule/cache/rule.h"

static int32_t find(const struct page_pool *pool, int32_t group, struct prefix_walk *walk)
{
    return page_pool_find(pool, &(struct block_name){(uint64_t)group, .prefix = walk->prefix});
}

static void publish(struct page_pool *pool, int32_t group, int32_t block, struct prefix_walk *walk)
{
    page_pool_publish(pool, block, &(struct block_name){(uint64_t)group, .prefix = walk->prefix});
}

const struct cache_rule cache_rule_window = {cache_group_first_block, find, publish};
