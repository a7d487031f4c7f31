/* Which of the pool's blocks a sequence can share. A hit is the longest prefix that every group can serve. */
#pragma once

#include "coordinator/schedule/cache/cache.h"
#include "coordinator/schedule/sequence.h"

/* The length of the sequence's hit, in blocks and at most `most`. */
int32_t prefix_cache_count(const struct cache *cache, const struct sequence *sequence, int32_t most);

/* Whether the next block that `running` will publish looks like one that `waiting` could share. The blocks
 * before it are not compared. */
bool prefix_cache_will_serve(const struct cache *cache, const struct sequence *running,
                             const struct sequence *waiting);

/* Gives a sequence with empty tables the blocks of its hit, at most `most`. Fails unless the pool can also
 * provide the rest of the `needed` pages. */
bool prefix_cache_claim(const struct cache *cache, struct sequence *sequence, int32_t most, int64_t needed);

/* Publishes the sequence's complete blocks as soon as they are planned. That is safe because a sequence that
 * finds such a block runs in the same step or a later one. */
void prefix_cache_publish(const struct cache *cache, struct sequence *sequence);
