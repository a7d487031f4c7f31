/* A running sequence's block tables, one for each cache group. Entry i of a table is the block for positions
 * from i * KV_PAGE_TOKENS. All zeros is empty. */
#pragma once

#include <stdbool.h>

#include "base/memory.h"
#include "comm/link/offload.h"
#include "model/cache_groups.h"

struct block_table {
    ARRAY(int32_t) blocks;
    int32_t first_held; /* earlier entries have been released, and are not valid */
    int32_t to_copy;    /* see `awaits_copy` */
};

/* What the sequence has in the state cache; see state_cache.c. A prefix is an id of the page pool's. */
struct held_state {
    bool has_slot;
    bool has_fallback;
    int32_t block;         /* in the state cache's pool */
    int32_t fallback;      /* likewise: the state before the proposals that are being verified */
    int32_t marks[2];      /* the positions ahead at which it leaves snapshots, ascending; 0 for none */
    int32_t kept_position; /* of the last mark that it passed, or else of its start */
    uint64_t kept_prefix;
    uint64_t trailing_prefix; /* the name of its trailing snapshot, which may have been evicted; or 0 */
};

/* The entries that have been saved outside the device. */
struct saved_prefix {
    int32_t entries;
    struct offload_key key; /* these two are the last one's */
    double stamp;
};

struct block_tables {
    struct block_table groups[MAX_CACHE_GROUPS]; /* all of one length */
    int32_t sent;                                /* how many entries the shards have been sent */
    int32_t published;                           /* how many entries have been offered to the prefix cache */
    uint64_t prefix; /* the page pool's id for the tokens of the published entries */
    /* The sequence holds each table's `to_copy` block. Its next run first copies that block over the table's
     * last block. */
    bool awaits_copy;
    struct held_state state;
    struct saved_prefix saved;
};

static inline int32_t block_tables_length(const struct block_tables *tables)
{
    return (int32_t)tables->groups[0].blocks.count;
}
