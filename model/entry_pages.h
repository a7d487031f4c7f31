/* Where caches of entries lie in a shard's pages. A page is one piece of memory, in which the caches that use
 * its table lie side by side. So the caches may have any sizes, and one copy moves a page. */
#pragma once

#include "model/cache_groups.h"

struct entry_place {
    int32_t table; /* counted through all groups */
    uint64_t offset;
};

struct entry_pages {
    uint64_t bytes;        /* of a page; 0 if the layers have no such cache */
    int32_t fullest_group; /* whose table sets that size */
};

/* `places` is NULL, or gets [layers.count, LAYER_MAX_ENTRY_CACHES]. */
struct entry_pages entry_pages_of(const struct model_config *config, struct range layers,
                                  const struct cache_groups *groups, enum dtype kv_dtype,
                                  struct entry_place *places);
