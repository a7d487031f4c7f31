#include "coordinator/schedule/cache/cache.h"

#include <stdlib.h>

#include "base/types/team.h"

static const struct cache_rule *const rules[] = {
    [CACHE_FULL] = &cache_rule_full,
    [CACHE_WINDOW] = &cache_rule_window,
};

struct cache cache_create(const struct cache_groups *groups, int32_t pages, int32_t state_slots,
                          int32_t slots, int32_t context, bool prefix_caching)
{
    CHECK(groups->count > 0 && groups->count <= MAX_CACHE_GROUPS && groups->items[0].kind == CACHE_FULL);
    int64_t empty_blocks =
        groups->items[0].tables == 0 ? (int64_t)slots * DIVIDE_UP(context, KV_PAGE_TOKENS) : 0;
    struct cache cache = {
        .pool = page_pool_create(pages, cache_groups_team(groups), (int32_t)MIN(empty_blocks, INT32_MAX / 4)),
        .groups = *groups,
        .pages = pages,
        .entry_pages = cache_groups_tables(groups),
        .prefix_caching = prefix_caching,
        .states = state_cache_create(state_slots)};
    for (int32_t group = 0; group < groups->count; group++) {
        enum cache_kind kind = groups->items[group].kind;
        CHECK(kind < COUNT_OF(rules) && rules[kind]);
        cache.rules[group] = rules[kind];
    }
    return cache;
}

void cache_destroy(struct cache *cache)
{
    page_pool_destroy(cache->pool);
    free(cache->copied.items);
    state_cache_destroy(&cache->states);
}

int64_t cache_pages_to_come(const struct cache *cache, const struct block_tables *tables, int32_t length)
{
    int64_t pages = 0;
    for (int32_t group = 0; cache->pages > 0 && group < cache->groups.count; group++) {
        const struct cache_group *rule = &cache->groups.items[group];
        int32_t held = block_tables_length(tables) - tables->groups[group].first_held;
        int32_t blocks = MAX(cache_group_most_blocks(rule, length, KV_PAGE_TOKENS) - held, 0);
        pages += (int64_t)rule->tables * DIVIDE_UP(blocks, cache_groups_spread(&cache->groups, group));
    }
    return pages;
}

static void append_entry(struct cache *cache, struct block_tables *tables)
{
    int32_t entry = block_tables_length(tables);
    for (int32_t group = 0; group < cache->groups.count; group++)
        ARRAY_PUSH(&tables->groups[group].blocks,
                   page_pool_take(cache->pool, cache->groups.items[group].tables,
                                  cache_member_of(cache, group, entry)));
}

/* How many entries, from `entry` on, the available pages are enough for. */
static int64_t entries_available(const struct cache *cache, int32_t entry)
{
    int32_t team = cache_groups_team(&cache->groups);
    int32_t on_every_member = cache->entry_pages - cache->groups.items[0].tables;
    int32_t round_pages = cache_groups_team_pages(&cache->groups); /* on each member, for one entry of each */
    int64_t fewest = INT32_MAX;
    for (int32_t member = 0; member < team; member++) {
        int32_t available = page_pool_available_on(cache->pool, member);
        int64_t entries = (int64_t)(available / round_pages) * team;
        for (int32_t left = available % round_pages;; entries++) {
            left -= (entry + entries) % team == member ? cache->entry_pages : on_every_member;
            if (left < 0)
                break;
        }
        fewest = MIN(fewest, entries);
    }
    return fewest;
}

bool cache_cover(struct cache *cache, struct block_tables *tables, int32_t end)
{
    int32_t wanted = cache->pages > 0 ? DIVIDE_UP(end, KV_PAGE_TOKENS) - block_tables_length(tables) : 0;
    int64_t taken = wanted > 0 ? MIN(entries_available(cache, block_tables_length(tables)), wanted) : 0;
    for (int64_t i = 0; i < taken; i++)
        append_entry(cache, tables);
    return taken >= wanted;
}

int64_t cache_reach(const struct cache *cache, const struct block_tables *tables)
{
    int32_t length = block_tables_length(tables);
    return (length + entries_available(cache, length)) * KV_PAGE_TOKENS;
}

void cache_trim(struct cache *cache, struct block_tables *tables, int32_t position)
{
    for (int32_t group = 0; group < cache->groups.count; group++) {
        struct block_table *table = &tables->groups[group];
        for (int32_t first = cache_first_needed(cache, group, position); table->first_held < first;)
            page_pool_release(cache->pool, table->blocks.items[table->first_held++]);
    }
}

/* The pool evicts blocks in the order of their release. So the last entries are released first. The full
 * group is released last, since the other groups' blocks cannot be looked up without the full group's. */
void cache_release(struct cache *cache, struct block_tables *tables)
{
    for (int32_t group = cache->groups.count - 1; group >= 0; group--) {
        struct block_table *table = &tables->groups[group];
        if (tables->awaits_copy && table->to_copy != NO_BLOCK)
            page_pool_release(cache->pool, table->to_copy);
        for (int32_t entry = (int32_t)table->blocks.count - 1; entry >= table->first_held; entry--)
            page_pool_release(cache->pool, table->blocks.items[entry]);
        free(table->blocks.items);
    }
    state_cache_leave(&cache->states, &tables->state);
    *tables = (struct block_tables){0};
}

bool cache_holds_entry(const struct cache *cache, const struct block_tables *tables, int32_t entry)
{
    for (int32_t group = 0; group < cache->groups.count; group++)
        if (entry < tables->groups[group].first_held)
            return false;
    return entry < block_tables_length(tables);
}

static void plan_copy(const struct cache *cache, int32_t source, int32_t target, struct plan *plan)
{
    int32_t sources[MAX_PAGE_TABLES * MAX_TEAM_SHARDS];
    int32_t targets[MAX_PAGE_TABLES * MAX_TEAM_SHARDS];
    page_pool_list(cache->pool, source, sources);
    int32_t count = page_pool_list(cache->pool, target, targets);
    for (int32_t i = 0; i < count; i++)
        ARRAY_PUSH(&plan->copies, (struct page_copy){sources[i], targets[i]});
}

void cache_append_copy(struct cache *cache, struct block_tables *tables, const struct block_tables *source,
                       struct plan *plan)
{
    int32_t entry = block_tables_length(tables);
    append_entry(cache, tables);
    for (int32_t group = 0; group < cache->groups.count; group++)
        plan_copy(cache, source->groups[group].blocks.items[entry], tables->groups[group].blocks.items[entry],
                  plan);
}

/* Makes `table` share the leader's blocks in [first, end), going backwards. It stops at a block that both
 * already share, since their tokens are equal up to there. Returns the first entry that has changed. */
static int32_t share_entries(struct cache *cache, struct block_table *table, const struct block_table *leader,
                             int32_t first, int32_t end)
{
    int32_t *blocks = table->blocks.items;
    for (; end > first && blocks[end - 1] != leader->blocks.items[end - 1]; end--) {
        page_pool_release(cache->pool, blocks[end - 1]);
        blocks[end - 1] = leader->blocks.items[end - 1];
        page_pool_share(cache->pool, blocks[end - 1]);
    }
    return end;
}

int32_t cache_follow(struct cache *cache, struct block_tables *tables, const struct block_tables *leader,
                     int32_t position)
{
    int32_t complete = position / KV_PAGE_TOKENS;
    int32_t same = 0;
    tables->awaits_copy = position % KV_PAGE_TOKENS > 0;
    for (int32_t group = 0; group < cache->groups.count; group++) {
        struct block_table *table = &tables->groups[group];
        int32_t kept = share_entries(cache, table, &leader->groups[group],
                                     cache_first_needed(cache, group, position), complete);
        same = group == 0 ? kept : same;
        tables->sent = MIN(tables->sent, kept);
        bool copies = tables->awaits_copy && cache->groups.items[group].tables > 0;
        table->to_copy = copies ? leader->groups[group].blocks.items[complete] : NO_BLOCK;
        if (copies)
            page_pool_share(cache->pool, table->to_copy);
    }
    tables->published = leader->published;
    tables->prefix = leader->prefix;
    if (cache_has_states(cache))
        state_cache_follow(&cache->states, &tables->state, &leader->state);
    return same;
}

void cache_plan_run(struct cache *cache, struct block_tables *tables, struct plan_run *run, struct plan *plan)
{
    int32_t length = block_tables_length(tables);
    run->kept_blocks = tables->sent;
    run->new_blocks = length - tables->sent;
    for (int32_t group = 0; run->new_blocks > 0 && group < cache->groups.count; group++) {
        size_t pages = (size_t)cache->groups.items[group].tables * cache_groups_team(&cache->groups);
        int32_t first = cache_first_needed(cache, group, run->first_position);
        for (int32_t entry = MAX(tables->sent, first); pages > 0 && entry < length; entry++) {
            ARRAY_RESERVE(&plan->pages, plan->pages.count + pages);
            plan->pages.count +=
                (size_t)page_pool_list(cache->pool, tables->groups[group].blocks.items[entry],
                                       plan->pages.items + plan->pages.count);
        }
    }
    tables->sent = length;

    for (int32_t group = 0; tables->awaits_copy && group < cache->groups.count; group++) {
        const struct block_table *table = &tables->groups[group];
        if (table->to_copy == NO_BLOCK)
            continue;
        plan_copy(cache, table->to_copy, table->blocks.items[run->first_position / KV_PAGE_TOKENS], plan);
        ARRAY_PUSH(&cache->copied, table->to_copy);
    }
    tables->awaits_copy = false;
}

void cache_end_plan(struct cache *cache, struct plan *plan)
{
    state_cache_end_plan(&cache->states, plan);
    while (cache->copied.count > 0)
        page_pool_release(cache->pool, cache->copied.items[--cache->copied.count]);
}
