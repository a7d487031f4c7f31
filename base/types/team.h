/* Shards that divide a KV cache by position, as -dcp asks. They are neighbours in one pipeline stage.
 *
 * Block b of every sequence, its positions from b * KV_PAGE_TOKENS, is held by the member at place b % size.
 * Each member holds there the KV heads that any member's queries use. */
#pragma once

#include <stdbool.h>

#include "base/numbers.h"
#include "base/types/kv_page.h"

enum {
    MAX_TEAM_SHARDS = 32
};

/* All zeros for a cache that is not divided. */
struct team {
    int32_t size;
    int32_t place; /* this shard's */
    /* Member m has the model's query heads from first_heads[m] up to first_heads[m + 1]. It may have none. */
    int32_t first_heads[MAX_TEAM_SHARDS + 1];
};

SHARED_INLINE bool team_divides(const struct team *team)
{
    return team->size > 1;
}

SHARED_INLINE struct range team_heads_of(const struct team *team, int32_t member)
{
    struct range heads = {team->first_heads[member],
                          team->first_heads[member + 1] - team->first_heads[member]};
    return heads;
}

SHARED_INLINE struct range team_all_heads(const struct team *team)
{
    struct range heads = {team->first_heads[0], team->first_heads[team->size] - team->first_heads[0]};
    return heads;
}

SHARED_INLINE int32_t team_most_heads(const struct team *team)
{
    int32_t most = 0;
    for (int32_t member = 0; member < team->size; member++)
        most = MAX(most, team_heads_of(team, member).count);
    return most;
}

/* How many of the positions before `end` the member at `place` holds. */
SHARED_INLINE int32_t team_positions_held(int32_t size, int32_t place, int32_t end)
{
    int32_t round = size * KV_PAGE_TOKENS;
    int32_t rest = end % round - place * KV_PAGE_TOKENS;
    return end / round * KV_PAGE_TOKENS + MIN(MAX(rest, 0), (int32_t)KV_PAGE_TOKENS);
}

/* The position that is number `index` among those that the member holds. */
SHARED_INLINE int32_t team_held_position(int32_t size, int32_t place, int32_t index)
{
    return (index / KV_PAGE_TOKENS * size + place) * KV_PAGE_TOKENS + index % KV_PAGE_TOKENS;
}
