/* A running sequence's share of the cache. Entry i of a table is the block for positions from
 * i * KV_PAGE_TOKENS. All zeros is empty. */
#pragma once

#include <stdbool.h>

#include "base/memory.h"
#include "model/cache_groups.h"

struct block_table {
    ARRAY(int32_t) blocks;
    int32_t first_held; /* the entries before it mean nothing */
    int32_t to_copy;    /* see `awaits_copy` */
};

struct block_tables {
    struct block_table groups[MAX_CACHE_GROUPS]; /* all of one length */
    int32_t sent;                                /* entries that the shards know */
    int32_t published;                           /* entries that the prefix cache has been offered */
    uint64_t prefix;                             /* the page pool's number for the tokens of those */
    bool
        awaits_copy; /* it holds each table's `to_copy`, until its next run copies that over its last block */
};

static inline int32_t block_tables_length(const struct block_tables *tables)
{
    return (int32_t)tables->groups[0].blocks.count;
}
