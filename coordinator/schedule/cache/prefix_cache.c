#include "coordinator/schedule/cache/prefix_cache.h"

#include <string.h>

#include "base/numbers.h"

static bool uses_cache(const struct cache *cache, const struct sequence *sequence)
{
    return (cache->prefix_caching || sequence->request.fork_group) && cache->pages > 0;
}

/* Sequences share blocks only if their salt and adapter are equal. Without prefix caching, their fork group
 * must be equal too. */
static uint64_t root_of(const struct cache *cache, const struct sequence *sequence)
{
    return page_pool_root(sequence->request.cache_salt ^ sequence->request.adapter ^
                          (cache->prefix_caching ? 0 : sequence->request.fork_group));
}

static struct block_inputs inputs_of(const struct sequence *sequence, int32_t entry)
{
    int32_t first = entry * KV_PAGE_TOKENS;
    struct block_inputs inputs = {
        .supplied = span_list_digest(sequence->request.spans, first, first + KV_PAGE_TOKENS)};
    sequence_copy_tokens(sequence, (struct range){first, KV_PAGE_TOKENS}, inputs.tokens);
    return inputs;
}

void prefix_cache_publish(const struct cache *cache, struct sequence *sequence)
{
    struct block_tables *tables = &sequence->placement.tables;
    int32_t complete = MIN(sequence->progress.planned, sequence_token_count(sequence)) / KV_PAGE_TOKENS;
    for (; tables->published < complete && uses_cache(cache, sequence); tables->published++) {
        struct prefix_walk walk = {tables->prefix, inputs_of(sequence, tables->published)};
        for (int32_t group = 0; group < cache->groups.count; group++) {
            /* With a very short window, a block may be released before its last token has come back. */
            const struct block_table *table = &tables->groups[group];
            if (tables->published >= table->first_held)
                cache->rules[group]->publish(cache->pool, group, table->blocks.items[tables->published],
                                             &walk);
        }
        tables->prefix = walk.prefix;
    }
}

struct hit {
    int32_t blocks;
    uint64_t prefix;
};

/* Unless `tables` is NULL, every block that is looked up is appended to it, even past the end of the hit. */
static struct hit find_hit(const struct cache *cache, const struct sequence *sequence, int32_t most,
                           struct block_tables *tables)
{
    struct hit hit = {0, root_of(cache, sequence)};
    struct prefix_walk walk = {.prefix = hit.prefix};
    int32_t cached_from[MAX_CACHE_GROUPS] = {0}; /* each group has all blocks from this entry to `entry` */
    for (int32_t entry = 0; entry < most && uses_cache(cache, sequence); entry++) {
        walk.inputs = inputs_of(sequence, entry);
        bool serves = true;
        for (int32_t group = 0; group < cache->groups.count; group++) {
            int32_t block = cache->rules[group]->find(cache->pool, group, &walk);
            if (block == NO_BLOCK && group == 0)
                return hit; /* without the full group's block, no longer prefix can be looked up */
            if (block == NO_BLOCK)
                cached_from[group] = entry + 1;
            if (tables)
                ARRAY_PUSH(&tables->groups[group].blocks, block);
            serves &= cached_from[group] <= cache_first_needed(cache, group, (entry + 1) * KV_PAGE_TOKENS);
        }
        if (serves)
            hit = (struct hit){entry + 1, walk.prefix};
    }
    return hit;
}

int32_t prefix_cache_count(const struct cache *cache, const struct sequence *sequence, int32_t most)
{
    return find_hit(cache, sequence, most, NULL).blocks;
}

bool prefix_cache_will_serve(const struct cache *cache, const struct sequence *running,
                             const struct sequence *waiting)
{
    int32_t entry = running->placement.tables.published;
    if (!uses_cache(cache, running) || root_of(cache, running) != root_of(cache, waiting) ||
        entry >= sequence_token_count(running) / KV_PAGE_TOKENS || entry >= sequence_sharable_blocks(waiting))
        return false;
    struct block_inputs coming = inputs_of(running, entry);
    struct block_inputs wanted = inputs_of(waiting, entry);
    return memcmp(&coming, &wanted, sizeof coming) == 0;
}

bool prefix_cache_claim(const struct cache *cache, struct sequence *sequence, int32_t most, int64_t needed)
{
    struct block_tables *tables = &sequence->placement.tables;
    struct hit hit = find_hit(cache, sequence, most, tables);
    int32_t position = hit.blocks * KV_PAGE_TOKENS;
    for (int32_t group = 0; group < cache->groups.count; group++)
        for (int32_t entry = cache_first_needed(cache, group, position); entry < hit.blocks; entry++)
            if (page_pool_holders(cache->pool, tables->groups[group].blocks.items[entry]) > 0)
                needed -= cache->groups.items[group].tables;
    bool fits = needed <= page_pool_available(cache->pool);
    if (!fits)
        hit.blocks = position = 0;

    for (int32_t group = 0; group < cache->groups.count; group++) {
        struct block_table *table = &tables->groups[group];
        table->blocks.count = (size_t)hit.blocks;
        table->first_held = cache_first_needed(cache, group, position);
        for (int32_t entry = table->first_held; entry < hit.blocks; entry++)
            page_pool_share(cache->pool, table->blocks.items[entry]);
    }
    tables->published = hit.blocks;
    tables->prefix = hit.prefix;
    return fits;
}
