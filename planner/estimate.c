#include "planner/estimate.h"

#include <stdlib.h>

#include "base/memory.h"
#include "planner/speed.h"
#include "shard/memory/pool_size.h"

/* What a shard on a host holds besides the model: the program, MPI, and its buffers for loading. */
#define PROCESS_BYTES (36 * MIB)

static uint64_t room_for_kv(const struct shard_estimate *shard)
{
    uint64_t taken = shard->footprint.weight_bytes + shard->footprint.scratch_bytes;
    return shard->budget_bytes - MIN(shard->budget_bytes, taken);
}

static int64_t pages_of(const struct question *question, const struct shard_estimate *shard)
{
    const struct link_setup *setup = &question->setup;
    int32_t context = setup->options.max_context ? setup->options.max_context : setup->model.max_context;
    uint64_t page = shard->footprint.page_bytes;
    int64_t context_pages = cache_groups_most_pages(&shard->footprint.groups, context, CACHE_CHUNK_ROWS);
    uint64_t bytes = pool_size_bytes(&setup->options, room_for_kv(shard), (uint64_t)context_pages * page,
                                     question->hardware.on_gpu ? 0 : question->hardware.per_host);
    return bytes > room_for_kv(shard) ? 0 : (int64_t)MIN(bytes / page, (uint64_t)INT32_MAX / KV_PAGE_TOKENS);
}

/* Returns the pages of the replica's KV cache. Page numbers are common to its shards, so the
 * smallest pool counts. */
static int64_t fill_replica(const struct question *question, const struct layout *layout,
                            int32_t first_device, struct shard_estimate *shards)
{
    const struct hardware *hardware = &question->hardware;
    const struct cuda_device_memory *memory[HARDWARE_MAX_DEVICES];
    int64_t pages = INT64_MAX;
    for (int32_t i = 0; i < layout_shards(layout); i++) {
        memory[i] = &hardware->devices[first_device + i].memory;
        shards[i].budget_bytes =
            hardware->on_gpu
                ? cuda_usable_bytes(*memory[i], question->setup.options.compute.gpu_memory_utilization)
                : memory[i]->free_bytes;
        pages = MIN(pages, pages_of(question, &shards[i]));
    }
    for (int32_t i = 0; i < layout_shards(layout); i++) {
        const struct footprint *footprint = &shards[i].footprint;
        shards[i].kv_bytes = (uint64_t)pages * footprint->page_bytes;
        shards[i].memory_bytes = footprint->weight_bytes + footprint->scratch_bytes + shards[i].kv_bytes +
                                 (hardware->on_gpu ? memory[i]->reserved_bytes : PROCESS_BYTES);
        shards[i].sent_bytes = speed_sent_bytes(&question->setup.model, layout, &footprint->partition);
    }
    return pages;
}

/* How many tokens fit in `pages` pages, as decoding sequences of `length` tokens each. */
static int64_t tokens_held(const struct cache_groups *groups, int64_t pages, int32_t length)
{
    int64_t blocks = DIVIDE_UP((int64_t)length, KV_PAGE_TOKENS);
    return pages * blocks / cache_groups_most_pages(groups, length, 1) * KV_PAGE_TOKENS;
}

static bool find_footprints(const struct question *question, struct estimate *estimate, struct error *error)
{
    struct link_setup setup = question->setup;
    setup.options.layout = estimate->layout;
    enum dtype stored = setup.model.dtype == DTYPE_AUTO ? DTYPE_BFLOAT16 : setup.model.dtype;
    int32_t count = layout_shards(&estimate->layout);
    for (int32_t i = 0; i < count; i++)
        if (!footprint_of(&setup, stored, question->hardware.on_gpu, i, &estimate->shards[i].footprint,
                          error))
            return false;
    for (int32_t i = count; i < count * estimate->replicas; i++)
        estimate->shards[i] = estimate->shards[i - count];
    return true;
}

bool estimate_layout(const struct question *question, const struct layout *layout, int32_t replicas,
                     struct estimate *estimate, struct error *error)
{
    const struct engine_options *engine = &question->setup.options;
    int32_t count = layout_shards(layout);
    *estimate =
        (struct estimate){.layout = *layout,
                          .replicas = replicas,
                          .shards = memory_new((size_t)count * (size_t)replicas, sizeof *estimate->shards),
                          .kv_tokens = INT64_MAX,
                          .fits = true};
    if (!find_footprints(question, estimate, error))
        return false;
    struct speed all = {0};
    int32_t all_sequences = 0;
    for (int32_t first = 0; first < count * replicas; first += count) {
        const struct cache_groups *groups = &estimate->shards[first].footprint.groups;
        int64_t pages = fill_replica(question, layout, first, estimate->shards + first);
        int64_t tokens = tokens_held(groups, pages, question->sequence_length);
        int32_t longest = MAX(question->sequence_length, engine->max_context);
        estimate->kv_tokens = MIN(estimate->kv_tokens, tokens);
        estimate->fits &= cache_groups_most_pages(groups, longest, CACHE_CHUNK_ROWS) <= pages;
        if (!estimate->fits)
            continue;
        int32_t sequences = (int32_t)MIN(
            tokens / ROUND_UP((int64_t)question->sequence_length, KV_PAGE_TOKENS), engine->max_sequences);
        struct speed one = speed_of_replica(question, layout, first, estimate->shards + first, sequences);
        all = (struct speed){MAX(all.token_seconds, one.token_seconds), all.decode_rate + one.decode_rate,
                             all.prefill_rate + one.prefill_rate};
        all_sequences += sequences;
    }
    if (estimate->fits) {
        estimate->speed = all;
        estimate->sequences = all_sequences;
    }
    return true;
}
