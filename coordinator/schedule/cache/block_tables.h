/* A running sequence's block tables, one for each cache group. Entry i of a table is the block for positions
 * from i * KV_PAGE_TOKENS. All zeros is empty. */
#pragma once

#include <stdbool.h>

#include "base/memory.h"
#include "model/cache_groups.h"

struct block_table {
    ARRAY(int32_t) blocks;
    int32_t first_held; /* earlier entries have been released, and are not valid */
    int32_t to_copy;    /* see `awaits_copy` */
};

struct block_tables {
    struct block_table groups[MAX_CACHE_GROUPS]; /* all of one length */
    int32_t sent;                                /* how many entries the shards have been sent */
    int32_t published;                           /* how many entries have been offered to the prefix cache */
    uint64_t prefix; /* the page pool's id for the tokens of the published entries */
    /* The sequence holds each table's `to_copy` block. Its next run first copies that block over the table's
     * last block. */
    bool awaits_copy;
};

static inline int32_t block_tables_length(const struct block_tables *tables)
{
    return (int32_t)tables->groups[0].blocks.count;
}
