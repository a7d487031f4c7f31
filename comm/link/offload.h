/* KV outside the device. docs/internals/caches.md has the design.
 *
 * An item is one cache group's block, or a snapshot of the recurrent state. Each shard keeps its own part of
 * it. These frames go to the first shard of each stage, in order with the plans:
 *
 *   LINK_OFFLOAD_SAVE     items, which the plans so far have computed. With none, no plan follows soon
 *   LINK_OFFLOAD_FIND     struct offload_query, then its entries
 *   LINK_OFFLOAD_RESTORE  a ticket, then items that were found for it; it ends the ticket, and cannot fail
 *
 * Every shard answers a query, at any time, with LINK_OFFLOAD_FOUND: the ticket, then for each entry the
 * parts that the shard has ready in host memory. It keeps those until the ticket ends. */
#pragma once

#include "comm/link/link.h"

/* A part is the number of a cache group, or this. */
enum {
    OFFLOAD_STATE = MAX_CACHE_GROUPS
};

/* A bit for each part. */
typedef uint8_t offload_parts;

/* A SHA-256 of all that a prefix was computed from, except the model and its settings. */
struct offload_key {
    uint8_t bytes[32];
};

/* Its pages follow it, as an int32_t each in a plan's numbering. A snapshot has its slot there. */
struct offload_item {
    struct offload_key key; /* of the prefix that ends with it */
    double stamp;           /* seconds since 1970; the lowest is evicted first */
    int32_t part;
    int32_t page_count;
};

struct offload_query {
    uint64_t ticket;
    int32_t first; /* the device can serve a hit of so many blocks */
    int32_t count; /* of the entries after those */
};

struct offload_entry {
    struct offload_key key;
    offload_parts on_device;
};

/* The parts that a hit of `blocks` needs of an entry before that. */
static inline offload_parts offload_needed(const struct cache_groups *groups, bool has_states, int32_t entry,
                                           int32_t blocks)
{
    unsigned parts = has_states && entry == blocks - 1 ? 1U << OFFLOAD_STATE : 0;
    for (int32_t group = 0; group < groups->count; group++)
        if (entry >= cache_group_first_block(&groups->items[group], blocks * KV_PAGE_TOKENS))
            parts |= 1U << group;
    return (offload_parts)parts;
}

/* The longest hit, in blocks, if `present[i]` is there of entry `entries.first + i`. It is at least
 * `entries.first`. */
static inline int32_t offload_longest_hit(const struct cache_groups *groups, bool has_states,
                                          struct range entries, const offload_parts *present)
{
    int32_t hit = entries.first;
    int32_t whole_from[MAX_CACHE_GROUPS] = {0};
    for (int32_t i = 0; i < entries.count; i++) {
        int32_t end = entries.first + i + 1;
        bool serves = !has_states || present[i] >> OFFLOAD_STATE & 1;
        for (int32_t group = 0; group < groups->count; group++) {
            whole_from[group] = present[i] >> group & 1 ? whole_from[group] : end;
            serves &=
                whole_from[group] <= cache_group_first_block(&groups->items[group], end * KV_PAGE_TOKENS);
        }
        hit = serves ? end : hit;
    }
    return hit;
}
