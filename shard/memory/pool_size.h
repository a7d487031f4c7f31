/* How much of its free memory a shard gives to its KV pool. */
#pragma once

#include "comm/link/link.h"

/* The size of a shard's KV pool, with `available` bytes left for it. `seats` is how many shards share the
 * host's memory, or 0 on a GPU. */
uint64_t pool_size_bytes(const struct engine_options *engine, uint64_t available, uint64_t one_context,
                         int32_t seats);
