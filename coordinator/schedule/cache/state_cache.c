/* A sequence leaves snapshots of two kinds.
 *
 * Marks are chosen at its admission: where its prompt parts from an earlier sequence, and shortly before the
 * prompt's end. The run that passes a mark writes the state there into a second slot.
 *
 * The trailing snapshot follows its output. A run that starts at a page boundary writes into another slot
 * than it reads, and so leaves a snapshot without a copy. That one replaces the trailing snapshot before it.
 */
#include "coordinator/schedule/cache/state_cache.h"

#include <stdlib.h>

enum {
    /* Chat templates end a prompt with a few tokens, such as "<think>\n", that the next turn's prompt lacks.
     */
    PROMPT_TAIL_TOKENS = 8,
    /* A snapshot is worth a slot if it lies at least this far past the sequence's last one. */
    LEAST_GAIN_TOKENS = 2 * KV_PAGE_TOKENS,
};

struct state_cache state_cache_create(int32_t slots)
{
    return (struct state_cache){slots > 0 ? page_pool_create(slots, 1, 0) : NULL, .slots = slots};
}

void state_cache_destroy(struct state_cache *states)
{
    CHECK(states->owned == 0 && states->trailing == 0);
    if (states->pool)
        page_pool_destroy(states->pool);
    free(states->pending.items);
    free(states->copies.items);
}

int32_t state_cache_find(const struct state_cache *states, uint64_t prefix)
{
    return page_pool_find(states->pool, &(struct block_name){.prefix = prefix});
}

bool state_cache_is_pending(const struct state_cache *states, int32_t snapshot)
{
    return page_pool_holders(states->pool, snapshot) > 0;
}

static int32_t slot_of(const struct state_cache *states, int32_t block)
{
    int32_t slot;
    page_pool_list(states->pool, block, &slot);
    return slot;
}

/* Makes the snapshot of that name the most recently used, and returns it; or NO_BLOCK. */
static int32_t touch(struct state_cache *states, uint64_t prefix)
{
    int32_t snapshot = state_cache_find(states, prefix);
    if (snapshot != NO_BLOCK) {
        page_pool_share(states->pool, snapshot);
        page_pool_release(states->pool, snapshot);
    }
    return snapshot;
}

static bool is_in_a_copy(const struct state_cache *states, int32_t slot)
{
    for (size_t i = 0; i < states->copies.count; i++)
        if (states->copies.items[i].source == slot || states->copies.items[i].target == slot)
            return true;
    return false;
}

int32_t state_cache_restore(struct state_cache *states, uint64_t prefix)
{
    ARRAY(int32_t) taken = {0};
    int32_t slot = -1;
    while (slot < 0 && page_pool_available(states->pool) > 0) {
        int32_t block = page_pool_take(states->pool, 1, 0);
        ARRAY_PUSH(&taken, block);
        if (is_in_a_copy(states, slot_of(states, block)))
            continue;
        slot = slot_of(states, block);
        page_pool_publish(states->pool, block, &(struct block_name){.prefix = prefix});
    }
    for (size_t i = 0; i < taken.count; i++)
        page_pool_release(states->pool, taken.items[i]);
    free(taken.items);
    return slot;
}

static void choose_marks(struct held_state *state, struct state_start start)
{
    int32_t end = MAX(start.prompt_end - PROMPT_TAIL_TOKENS, 0) / KV_PAGE_TOKENS * KV_PAGE_TOKENS;
    const int32_t wanted[] = {MIN(start.parting, end), end};
    int32_t last = start.position;
    for (size_t i = 0, count = 0; i < COUNT_OF(wanted); i++)
        if (wanted[i] >= last + LEAST_GAIN_TOKENS)
            last = state->marks[count++] = wanted[i];
}

void state_cache_enter(struct state_cache *states, struct held_state *state, struct state_start start)
{
    int32_t source = -1;
    if (start.position > 0) {
        int32_t snapshot = touch(states, start.prefix);
        CHECK(snapshot != NO_BLOCK && !state_cache_is_pending(states, snapshot));
        source = slot_of(states, snapshot);
    }
    *state = (struct held_state){.has_slot = true,
                                 .block = page_pool_take(states->pool, 1, 0),
                                 .kept_position = start.position,
                                 .kept_prefix = start.prefix};
    states->owned++;
    /* If no other slot was available, the sequence has taken over the snapshot's. */
    if (source >= 0 && source != slot_of(states, state->block))
        ARRAY_PUSH(&states->copies, (struct page_copy){source, slot_of(states, state->block)});
    choose_marks(state, start);
}

int32_t state_cache_take_fallback(struct state_cache *states, struct held_state *state)
{
    state->fallback = page_pool_take(states->pool, 1, 0);
    state->has_fallback = true;
    states->fallbacks++;
    return slot_of(states, state->fallback);
}

void state_cache_settle(struct state_cache *states, struct held_state *state, bool all_accepted)
{
    if (!state->has_fallback)
        return;
    page_pool_release(states->pool, all_accepted ? state->fallback : state->block);
    state->block = all_accepted ? state->block : state->fallback;
    state->has_fallback = false;
    states->fallbacks--;
}

void state_cache_leave(struct state_cache *states, struct held_state *state)
{
    if (!state->has_slot)
        return;
    state_cache_settle(states, state, true);
    /* The next turn of a chat comes after the reply, however long ago the prompt was read. */
    touch(states, state->kept_prefix);
    page_pool_release(states->pool, state->block);
    states->owned--;
    states->trailing -= state->trailing_prefix != 0;
    *state = (struct held_state){0};
}

void state_cache_follow(struct state_cache *states, const struct held_state *state,
                        const struct held_state *leader)
{
    ARRAY_PUSH(&states->copies,
               (struct page_copy){slot_of(states, leader->block), slot_of(states, state->block)});
}

/* The plan takes over the caller's hold on `block`. */
static void publish(struct state_cache *states, int32_t block, uint64_t prefix)
{
    page_pool_publish(states->pool, block, &(struct block_name){.prefix = prefix});
    ARRAY_PUSH(&states->pending, block);
}

static void drop_trailing(struct state_cache *states, struct held_state *state)
{
    if (!state->trailing_prefix)
        return;
    int32_t snapshot = state_cache_find(states, state->trailing_prefix);
    if (snapshot != NO_BLOCK && !state_cache_is_pending(states, snapshot))
        page_pool_evict(states->pool, snapshot);
    state->trailing_prefix = 0;
    states->trailing--;
}

/* Leaves the state at the run's start as the trailing snapshot, and moves the sequence to another slot.
 *
 * Trailing snapshots are always among the most recently used. So they get at most half of the slots that no
 * sequence owns, or a large batch would evict all others. */
static void trail(struct state_cache *states, struct held_state *state, const struct state_run *run)
{
    if (page_pool_available(states->pool) <= run->reserved)
        return;
    drop_trailing(states, state);
    if (touch(states, run->first_prefix) != NO_BLOCK ||
        2 * (states->trailing + 1) > states->slots - states->owned)
        return;
    publish(states, state->block, run->first_prefix);
    state->block = page_pool_take(states->pool, 1, 0);
    state->trailing_prefix = run->first_prefix;
    states->trailing++;
}

static void pass_mark(struct state_cache *states, struct held_state *state, const struct state_run *run,
                      struct plan_state *slots)
{
    state->kept_position = state->marks[0];
    state->kept_prefix = run->mark_prefix;
    state->marks[0] = state->marks[1];
    state->marks[1] = 0;
    if (touch(states, run->mark_prefix) != NO_BLOCK || page_pool_available(states->pool) <= run->reserved)
        return;
    int32_t snapshot = page_pool_take(states->pool, 1, 0);
    publish(states, snapshot, run->mark_prefix);
    slots->snapshot = slot_of(states, snapshot);
    slots->snapshot_rows = state->kept_position - run->positions.first;
}

struct plan_state state_cache_plan_run(struct state_cache *states, struct held_state *state,
                                       struct state_run run)
{
    struct plan_state slots = {.source = run.positions.first > 0 ? slot_of(states, state->block) : -1,
                               .snapshot = -1};
    if (run.mark_prefix)
        pass_mark(states, state, &run, &slots);
    else if (run.first_prefix && state->marks[0] == 0 &&
             run.positions.first >= state->kept_position + LEAST_GAIN_TOKENS)
        trail(states, state, &run);
    slots.target = slot_of(states, state->block);
    return slots;
}

void state_cache_end_plan(struct state_cache *states, struct plan *plan)
{
    for (size_t i = 0; i < states->pending.count; i++)
        page_pool_release(states->pool, states->pending.items[i]);
    states->pending.count = 0;
    if (plan->runs.count == 0)
        return;
    for (size_t i = 0; i < states->copies.count; i++)
        ARRAY_PUSH(&plan->state_copies, states->copies.items[i]);
    states->copies.count = 0;
}
