/* The rule for full attention: a sequence keeps every block, and a prefix hit needs them all.
 *
 * A block's name is its inputs and the id of the prefix before it. Once published, the block gets an id for
 * the prefix that ends with it. So a look-up compares every token of a prefix, and the other groups need only
 * that id. If all layers slide, this group's blocks have no pages and exist only to provide the ids. */
#include "coordinator/schedule/cache/rule.h"

static int32_t first_needed(const struct cache_group *group, int32_t position)
{
    (void)group, (void)position;
    return 0;
}

static int32_t find(const struct page_pool *pool, int32_t group, struct prefix_walk *walk)
{
    int32_t block = page_pool_find(pool, &(struct block_name){(uint64_t)group, walk->prefix, walk->inputs});
    if (block != NO_BLOCK)
        walk->prefix = page_pool_prefix(pool, block);
    return block;
}

static void publish(struct page_pool *pool, int32_t group, int32_t block, struct prefix_walk *walk)
{
    block = page_pool_publish(pool, block, &(struct block_name){(uint64_t)group, walk->prefix, walk->inputs});
    walk->prefix = page_pool_prefix(pool, block);
}

const struct cache_rule cache_rule_full = {first_needed, find, publish};
