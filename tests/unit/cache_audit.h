/* Compares the books of pages and of state slots with what the running sequences hold, and with what a step
 * touches. */
#pragma once

#include "tests/unit/unit.h"

#include <string.h>

#include "coordinator/schedule/state.h"
#include "kernels/ops.h"

enum {
    AUDIT_MAX_TEAM = 3,
    AUDIT_MAX_BLOCKS = 1024, /* and pages */
};

struct audit {
    const struct cache *cache;
    int16_t holders[AUDIT_MAX_BLOCKS];
    int16_t block_of_page[AUDIT_MAX_BLOCKS]; /* counted from 1 */
    int32_t pages_held[AUDIT_MAX_TEAM];
};

static inline void audit_hold(struct audit *audit, int32_t group, int32_t block)
{
    assert_in_range(block, 0, AUDIT_MAX_BLOCKS - 1);
    if (audit->holders[block]++ > 0)
        return;
    int32_t pages[MAX_PAGE_TABLES * AUDIT_MAX_TEAM];
    int32_t team = cache_groups_team(&audit->cache->groups);
    int32_t count = page_pool_list(audit->cache->pool, block, pages);
    assert_int_equal(count, audit->cache->groups.items[group].tables * (group == 0 ? 1 : team));
    for (int32_t i = 0; i < count; i++) {
        assert_in_range(pages[i], 0, audit->cache->pages * team - 1);
        assert_int_equal(audit->block_of_page[pages[i]], 0);
        audit->block_of_page[pages[i]] = (int16_t)(block + 1);
        audit->pages_held[pages[i] % team]++;
    }
}

/* The first position that a layer of the group sees from `position`, worked out apart from the product. */
static inline int32_t first_seen_by(const struct cache_group *group, int32_t position)
{
    return group->window > 0 && position >= group->window ? position - group->window + 1 : 0;
}

/* A sequence with a run holds exactly the blocks from the first that the run reads. */
static inline void audit_run(const struct cache *cache, const struct sequence *sequence,
                             const struct plan *plan)
{
    for (const struct plan_run *run = plan->runs.items; run < plan->runs.items + plan->runs.count; run++) {
        for (int32_t group = 0; run->slot == sequence->placement.slot && group < cache->groups.count;
             group++) {
            int32_t first = first_seen_by(&cache->groups.items[group], run->first_position) / KV_PAGE_TOKENS;
            /* A copy at its admission may have taken it into the next block. */
            assert_in_range(sequence->placement.tables.groups[group].first_held,
                            MAX(first - (run->kept_blocks == 0), 0), first);
        }
    }
}

/* Each running sequence has a state slot that is no snapshot and no other's, and only a fallback is held
 * beside those. */
static inline void audit_states(const struct scheduler *scheduler, const struct plan *plan)
{
    const struct state_cache *states = &scheduler->cache.states;
    bool owned[AUDIT_MAX_BLOCKS] = {false};
    int32_t running = 0;
    int32_t trailing = 0;
    int32_t fallbacks = 0;
    for (const struct sequence *sequence = TAILQ_FIRST(&scheduler->running); sequence;
         sequence = TAILQ_NEXT(sequence, placement.queue), running++) {
        const struct held_state *state = &sequence->placement.tables.state;
        int32_t slot = -1;
        page_pool_list(states->pool, state->block, &slot);
        assert_in_range(slot, 0, states->slots - 1);
        assert_true(state->has_slot && !owned[slot] && page_pool_prefix(states->pool, state->block) == 0);
        owned[slot] = true;
        trailing += state->trailing_prefix != 0;
        fallbacks += state->has_fallback;
        assert_int_equal(state->has_fallback, sequence->progress.verifies_from > 0);
        for (size_t i = 0; i < plan->runs.count; i++)
            assert_int_equal(plan->runs.items[i].slot == sequence->placement.slot,
                             plan->states.items[i].target == slot);
    }
    assert_in_range(running, 0, scheduler_counts(scheduler).most_running);
    assert_true(states->owned == running && states->trailing == trailing && states->fallbacks == fallbacks);
    assert_int_equal(page_pool_available(states->pool), states->slots - running - fallbacks);
    assert_in_range(page_pool_cached(states->pool), 0, states->slots - running - fallbacks);
}

/* Call it straight after the plan was made. No page is leaked, is in two blocks, or is touched while free. */
static inline void audit_cache(const struct scheduler *scheduler, const struct plan *plan,
                               const struct batch *batch)
{
    const struct cache *cache = &scheduler->cache;
    struct audit audit = {.cache = cache};
    for (const struct sequence *sequence = TAILQ_FIRST(&scheduler->running); sequence;
         sequence = TAILQ_NEXT(sequence, placement.queue)) {
        const struct block_tables *tables = &sequence->placement.tables;
        for (int32_t group = 0; group < cache->groups.count; group++) {
            const struct block_table *table = &tables->groups[group];
            for (int32_t entry = table->first_held; entry < block_tables_length(tables); entry++)
                audit_hold(&audit, group, table->blocks.items[entry]);
            if (tables->awaits_copy && table->to_copy != NO_BLOCK)
                audit_hold(&audit, group, table->to_copy);
        }
        audit_run(cache, sequence, plan);
    }
    for (int32_t block = 0; block < AUDIT_MAX_BLOCKS; block++)
        if (audit.holders[block] > 0)
            assert_int_equal(page_pool_holders(cache->pool, block), audit.holders[block]);
    for (int32_t member = 0; member < cache_groups_team(&cache->groups); member++)
        assert_int_equal(page_pool_available_on(cache->pool, member),
                         cache->pages - audit.pages_held[member]);
    for (int32_t i = 0; i < batch->page_count; i++)
        assert_int_not_equal(audit.block_of_page[batch->pages[i]], 0);
    if (cache_has_states(cache))
        audit_states(scheduler, plan);
}
