#include "shard/memory/pool_size.h"

#include "shard/memory/limits.h"

/* Without --kv-cache-memory-bytes, the pool takes at most HOST_KV_SHARE of the host memory that the weights
 * leave. The pools of one host also have a fixed cap, unless one context needs more. */
#define HOST_KV_SHARE 0.5
#define HOST_KV_BYTES (4 * GIB)

enum {
    /* A running sequence has its own state, and snapshots near the ends of its prompt and of its output. */
    SLOTS_PER_SEQUENCE = 3,
    SLOTS_FOR_PAST_SEQUENCES = 64,
    MOST_PAGES = INT32_MAX / KV_PAGE_TOKENS,
};

struct pool_units pool_size_units(const struct link_setup *setup, const struct partition *partition,
                                  const struct cache_groups *groups, uint64_t page_bytes)
{
    return (struct pool_units){
        .page_bytes = page_bytes,
        .state_bytes = partition_state_floats(&setup->model, partition) * sizeof(float),
        .context_pages = cache_groups_most_pages(groups, limits_context(setup), CACHE_CHUNK_ROWS),
        .has_states = model_has_states(&setup->model)};
}

static uint64_t wanted_slots(const struct engine_options *engine)
{
    return (uint64_t)engine->max_sequences * SLOTS_PER_SEQUENCE + SLOTS_FOR_PAST_SEQUENCES;
}

static uint64_t context_bytes(const struct pool_units *units)
{
    return (uint64_t)units->context_pages * units->page_bytes;
}

uint64_t pool_size_with_states(const struct engine_options *engine, const struct pool_units *units,
                               uint64_t kv_bytes)
{
    return kv_bytes + MAX(MIN(wanted_slots(engine) * units->state_bytes, kv_bytes), units->state_bytes);
}

uint64_t pool_size_bytes(const struct engine_options *engine, const struct pool_units *units,
                         uint64_t available, int32_t seats)
{
    if (engine->kv_bytes)
        return (uint64_t)engine->kv_bytes;
    if (seats == 0)
        return available;
    uint64_t bytes =
        MAX(HOST_KV_BYTES / (uint64_t)seats, pool_size_with_states(engine, units, context_bytes(units)));
    /* An explicit --max-model-len may take more than HOST_KV_SHARE. */
    uint64_t one_sequence = context_bytes(units) + units->state_bytes;
    uint64_t share = (uint64_t)((double)available * HOST_KV_SHARE);
    return MIN(bytes, engine->max_context && one_sequence < available ? MAX(share, one_sequence) : share);
}

/* States get at most half of the memory, and an explicit --max-model-len comes before them. A restarted
 * replica is given the context that fitted before, and so fits it again. */
int32_t pool_size_slots(const struct engine_options *engine, const struct pool_units *units, uint64_t bytes)
{
    if (units->state_bytes == 0)
        return units->has_states ? (int32_t)wanted_slots(engine) : 0;
    uint64_t room = units->page_bytes > 0 ? bytes / 2 : bytes;
    if (engine->max_context)
        room = MIN(room, bytes - MIN(context_bytes(units), bytes));
    return (int32_t)MAX(MIN(room / units->state_bytes, wanted_slots(engine)), 1);
}

int32_t pool_size_pages(const struct pool_units *units, uint64_t bytes, int32_t slots)
{
    uint64_t states = (uint64_t)slots * units->state_bytes;
    if (states > bytes)
        return 0;
    /* A stage without attention could have any number. Pages are of no use without a state at their end. */
    uint64_t pages = units->page_bytes > 0 ? (bytes - states) / units->page_bytes
                                           : (uint64_t)slots * (uint64_t)units->context_pages;
    return (int32_t)MIN(pages, (uint64_t)MOST_PAGES);
}
