/* Shares a host's cores among its shards. */
#pragma once

#include <stdint.h>

#include "base/types/collectives.h"

/* Returns this shard's thread count: `requested`, or with 0 one per physical core of its fair share. Shards
 * that were given the same cores each bind to a stretch of them in topological order, so that with one shard
 * per NUMA node each has a node, and its memory comes from there. Call before starting threads or filling
 * memory. Collective. */
int32_t cores_claim(struct collectives *collectives, int32_t requested);
