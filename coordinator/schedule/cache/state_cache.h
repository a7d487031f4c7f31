/* The slots that hold the states of recurrent layers. docs/internals/caches.md has the design.
 *
 * Each running sequence owns one slot. The others hold snapshots: states at page boundaries, named by the
 * page pool's id for the prefix before them. A snapshot never changes, and is evicted least recently used
 * first. The books are a page pool of their own, in which each block has one page, and that page is the slot.
 */
#pragma once

#include "comm/link/plan.h"
#include "coordinator/schedule/cache/block_tables.h"
#include "coordinator/schedule/cache/page_pool.h"

/* All zeros in a model without recurrent layers. */
struct state_cache {
    struct page_pool *pool;
    int32_t slots;
    int32_t owned;     /* by running sequences */
    int32_t trailing;  /* how many of those sequences have a trailing snapshot */
    int32_t fallbacks; /* and how many have a fallback */
    /* The snapshots that the plan being made leaves. They are held until that plan is complete. */
    ARRAY(int32_t) pending;
    ARRAY(struct page_copy) copies; /* for the next plan that has runs */
};

struct state_cache state_cache_create(int32_t slots);
void state_cache_destroy(struct state_cache *states);

/* The snapshot at the end of that prefix, or NO_BLOCK. */
int32_t state_cache_find(const struct state_cache *states, uint64_t prefix);
/* Whether the plan being made leaves that snapshot, so that no sequence can start from it before the next. */
bool state_cache_is_pending(const struct state_cache *states, int32_t snapshot);

/* Makes a snapshot that is written before the copies of the plan being made. Returns its slot, or -1. */
int32_t state_cache_restore(struct state_cache *states, uint64_t prefix);

/* Where a sequence starts, and where later prompts are likely to start. */
struct state_start {
    int32_t position;
    uint64_t prefix;    /* unless `position` is 0, a snapshot that is not pending has this name */
    int32_t parting;    /* the page boundary up to which an earlier sequence had the same tokens */
    int32_t prompt_end; /* 0 for a sequence that leaves no snapshots */
};

/* Gives the sequence a slot with the state at its start. A slot must be available. */
void state_cache_enter(struct state_cache *states, struct held_state *state, struct state_start start);
/* Does nothing if the sequence has no slot. */
void state_cache_leave(struct state_cache *states, struct held_state *state);
/* Makes `state` a copy of what the plans so far leave in the leader's slot. */
void state_cache_follow(struct state_cache *states, const struct held_state *state,
                        const struct held_state *leader);

/* The furthest position at which the sequence's next run may end, since a run writes one snapshot at most. */
static inline int32_t held_state_reach(const struct held_state *state)
{
    return state->marks[1] > 0 ? state->marks[1] - 1 : INT32_MAX;
}

struct state_run {
    struct range positions;
    uint64_t first_prefix; /* 0 unless the run starts at a page boundary, after tokens that are all known */
    uint64_t mark_prefix;  /* 0 unless the run reaches the sequence's next mark */
    int32_t reserved;      /* slots that snapshots must leave for the sequences that this plan may admit */
};

struct plan_state state_cache_plan_run(struct state_cache *states, struct held_state *state,
                                       struct state_run run);
/* A state cannot be cut back. So a run with proposals also writes the state before them into a second slot,
 * which this returns. One must be available. */
int32_t state_cache_take_fallback(struct state_cache *states, struct held_state *state);
/* Frees that slot if all proposals were accepted, and otherwise the other. Does nothing without a fallback.
 */
void state_cache_settle(struct state_cache *states, struct held_state *state, bool all_accepted);

void state_cache_end_plan(struct state_cache *states, struct plan *plan);
