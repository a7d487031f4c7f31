/* Which of the pool's blocks a sequence can share. A hit is the longest prefix that every group can serve. In
 * a model with recurrent layers, it must also end at a snapshot of their state. */
#pragma once

#include "coordinator/schedule/cache/cache.h"
#include "coordinator/schedule/sequence.h"

/* Where a walk over the sequence's blocks starts, and what it needs at each. */
uint64_t prefix_cache_root(const struct cache *cache, const struct sequence *sequence);
struct block_inputs prefix_cache_inputs(const struct sequence *sequence, int32_t entry);

/* The length of the sequence's hit, in blocks and at most `most`. */
int32_t prefix_cache_count(const struct cache *cache, const struct sequence *sequence, int32_t most);

/* Whether the next block that `running` will publish looks like one that `waiting` could share. The blocks
 * before it are not compared. */
bool prefix_cache_will_serve(const struct cache *cache, const struct sequence *running,
                             const struct sequence *waiting);

/* Whether the sequence's hit ends at a snapshot that the plan being made leaves. The sequence cannot claim it
 * before the next plan. */
bool prefix_cache_is_pending(const struct cache *cache, const struct sequence *sequence, int32_t most);

/* Gives a sequence with empty tables the blocks of its hit, at most `most`, and a state slot if the model has
 * states. Fails unless the pool can also provide the rest of the `needed` pages. */
bool prefix_cache_claim(struct cache *cache, struct sequence *sequence, int32_t most, int64_t needed);

/* Publishes the sequence's complete blocks as soon as they are planned. That is safe because a sequence that
 * finds such a block runs in the same step or a later one. */
void prefix_cache_publish(const struct cache *cache, struct sequence *sequence);

/* The state slots of a run at `positions`, whose snapshots this publishes. Call it before the run's blocks
 * are published. `reserved` is as in `struct state_run`. */
struct plan_state prefix_cache_plan_state(struct cache *cache, struct sequence *sequence,
                                          struct range positions, int32_t reserved);
