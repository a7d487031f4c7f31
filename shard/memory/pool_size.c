#include "shard/memory/pool_size.h"

/* Without --kv-cache-memory-bytes, the pool takes at most HOST_KV_SHARE of the host memory that the weights
 * leave. The pools of one host also have a fixed cap, unless one context needs more. */
#define HOST_KV_SHARE 0.5
#define HOST_KV_BYTES (4 * GIB)

uint64_t pool_size_bytes(const struct engine_options *engine, uint64_t available, uint64_t one_context,
                         int32_t seats)
{
    if (engine->kv_bytes)
        return (uint64_t)engine->kv_bytes;
    if (seats == 0)
        return available;
    uint64_t bytes = MAX(HOST_KV_BYTES / (uint64_t)seats, one_context);
    /* An explicit --max-model-len may take more than HOST_KV_SHARE. */
    uint64_t share = (uint64_t)((double)available * HOST_KV_SHARE);
    return MIN(bytes, engine->max_context && one_context < available ? MAX(share, one_context) : share);
}
