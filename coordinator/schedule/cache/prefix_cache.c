#include "coordinator/schedule/cache/prefix_cache.h"

#include <string.h>

#include "base/types/team.h"

static bool uses_cache(const struct cache *cache, const struct sequence *sequence)
{
    return (cache->prefix_caching || sequence->request.fork_group) && cache->pages > 0;
}

/* Sequences share blocks only if their salt and adapter are equal. Without prefix caching, their fork group
 * must be equal too. */
uint64_t prefix_cache_root(const struct cache *cache, const struct sequence *sequence)
{
    return page_pool_root(cache->salt ^ sequence->request.cache_salt ^ sequence->request.adapter ^
                          (cache->prefix_caching ? 0 : sequence->request.fork_group));
}

struct block_inputs prefix_cache_inputs(const struct sequence *sequence, int32_t entry)
{
    int32_t first = entry * KV_PAGE_TOKENS;
    struct block_inputs inputs = {
        .supplied = span_list_digest(sequence->request.spans, first, first + KV_PAGE_TOKENS)};
    sequence_copy_tokens(sequence, (struct range){first, KV_PAGE_TOKENS}, inputs.tokens);
    return inputs;
}

static void publish_blocks(const struct cache *cache, struct sequence *sequence, int32_t complete)
{
    struct block_tables *tables = &sequence->placement.tables;
    for (; tables->published < complete && uses_cache(cache, sequence); tables->published++) {
        struct prefix_walk walk = {tables->prefix, prefix_cache_inputs(sequence, tables->published)};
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

void prefix_cache_publish(const struct cache *cache, struct sequence *sequence)
{
    publish_blocks(cache, sequence,
                   MIN(sequence->progress.planned, sequence_token_count(sequence)) / KV_PAGE_TOKENS);
}

/* A snapshot gets its name from a published block, and so only from tokens that the coordinator knows. */
struct plan_state prefix_cache_plan_state(struct cache *cache, struct sequence *sequence,
                                          struct range positions, int32_t reserved)
{
    struct block_tables *tables = &sequence->placement.tables;
    struct state_run run = {positions, .reserved = reserved};
    if (tables->published * KV_PAGE_TOKENS == positions.first)
        run.first_prefix = tables->prefix;
    int32_t mark = tables->state.marks[0];
    if (mark > 0 && mark <= positions.first + positions.count) {
        publish_blocks(cache, sequence, mark / KV_PAGE_TOKENS);
        run.mark_prefix = tables->prefix;
    }
    return state_cache_plan_run(&cache->states, &tables->state, run);
}

struct hit {
    int32_t blocks;
    uint64_t prefix;
    int32_t known_blocks; /* how many the full group has, whether or not they can be used */
};

/* Unless `tables` is NULL, every block that is looked up is appended to it, even past the end of the hit. */
static struct hit find_hit(const struct cache *cache, const struct sequence *sequence, int32_t most,
                           struct block_tables *tables)
{
    struct hit hit = {.prefix = prefix_cache_root(cache, sequence)};
    struct prefix_walk walk = {.prefix = hit.prefix};
    int32_t cached_from[MAX_CACHE_GROUPS] = {0}; /* each group has all blocks from this entry to `entry` */
    for (int32_t entry = 0; entry < most && uses_cache(cache, sequence); entry++) {
        walk.inputs = prefix_cache_inputs(sequence, entry);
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
        hit.known_blocks = entry + 1;
        if (serves &&
            (!cache_has_states(cache) || state_cache_find(&cache->states, walk.prefix) != NO_BLOCK)) {
            hit.blocks = entry + 1;
            hit.prefix = walk.prefix;
        }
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
    if (!uses_cache(cache, running) ||
        prefix_cache_root(cache, running) != prefix_cache_root(cache, waiting) ||
        entry >= sequence_token_count(running) / KV_PAGE_TOKENS || entry >= sequence_sharable_blocks(waiting))
        return false;
    struct block_inputs coming = prefix_cache_inputs(running, entry);
    struct block_inputs wanted = prefix_cache_inputs(waiting, entry);
    return memcmp(&coming, &wanted, sizeof coming) == 0;
}

bool prefix_cache_is_pending(const struct cache *cache, const struct sequence *sequence, int32_t most)
{
    struct hit hit = find_hit(cache, sequence, most, NULL);
    return hit.blocks > 0 &&
           state_cache_is_pending(&cache->states, state_cache_find(&cache->states, hit.prefix));
}

/* The blocks that a resumed sequence finds are its own, so their end is no parting. A beam may be resumed at
 * every step, so its output counts as part of its prompt. */
static struct state_start start_of(const struct cache *cache, const struct sequence *sequence, struct hit hit)
{
    int32_t end = sequence->request.steering == STEER_TOKENS ? sequence_token_count(sequence)
                                                             : sequence->request.prompt_length;
    return (struct state_start){.position = hit.blocks * KV_PAGE_TOKENS,
                                .prefix = hit.prefix,
                                .parting =
                                    sequence->progress.was_admitted ? 0 : hit.known_blocks * KV_PAGE_TOKENS,
                                .prompt_end = uses_cache(cache, sequence) ? end : 0};
}

/* Whether each shard has `needed` pages, counting those among the first `blocks` entries that others hold. */
static bool has_room(const struct cache *cache, const struct block_tables *tables, int32_t blocks,
                     int64_t needed)
{
    int64_t held_on[MAX_TEAM_SHARDS] = {0};
    for (int32_t group = 0; group < cache->groups.count; group++) {
        for (int32_t entry = cache_first_needed(cache, group, blocks * KV_PAGE_TOKENS); entry < blocks;
             entry++) {
            if (page_pool_holders(cache->pool, tables->groups[group].blocks.items[entry]) == 0)
                continue;
            int32_t member = cache_member_of(cache, group, entry);
            if (member == EVERY_MEMBER)
                needed -= cache->groups.items[group].tables;
            else
                held_on[member] += cache->groups.items[group].tables;
        }
    }
    for (int32_t member = 0; member < cache_groups_team(&cache->groups); member++)
        if (needed - held_on[member] > page_pool_available_on(cache->pool, member))
            return false;
    return true;
}

bool prefix_cache_claim(struct cache *cache, struct sequence *sequence, int32_t most, int64_t needed)
{
    struct block_tables *tables = &sequence->placement.tables;
    struct hit hit = find_hit(cache, sequence, most, tables);
    int32_t position = hit.blocks * KV_PAGE_TOKENS;
    bool fits = has_room(cache, tables, hit.blocks, needed);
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
    if (fits && cache_has_states(cache))
        state_cache_enter(&cache->states, &tables->state, start_of(cache, sequence, hit));
    return fits;
}
