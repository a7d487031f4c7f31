#include "planner/estimate.h"

#include <stdlib.h>

#include "base/memory.h"
#include "planner/speed.h"
#include "shard/memory/limits.h"
#include "shard/memory/team_size.h"

/* What a shard on a host holds besides the model: the program, MPI, and its buffers for loading. */
#define PROCESS_BYTES (36 * MIB)

static uint64_t room_for_kv(const struct shard_estimate *shard)
{
    uint64_t taken = shard->footprint.weight_bytes + shard->footprint.scratch_bytes;
    return shard->budget_bytes - MIN(shard->budget_bytes, taken);
}

/* What the shard gives to its caches; 0 if --kv-cache-memory-bytes asks for more than it has. */
static uint64_t cache_bytes(const struct question *question, const struct shard_estimate *shard)
{
    uint64_t bytes = pool_size_bytes(&question->setup.options, &shard->footprint.units, room_for_kv(shard),
                                     question->hardware.on_gpu ? 0 : question->hardware.per_host);
    return bytes > room_for_kv(shard) ? 0 : bytes;
}

struct pools {
    int32_t pages;
    int32_t state_slots;
};

/* The numbers of slots and pages are common to a replica's shards, so the smallest pools count. */
static struct pools smallest_pools(const struct question *question, const struct shard_estimate *shards,
                                   int32_t count)
{
    struct pools pools = {INT32_MAX, INT32_MAX};
    for (const struct shard_estimate *shard = shards; shard < shards + count; shard++) {
        int32_t slots =
            pool_size_slots(&question->setup.options, &shard->footprint.units, cache_bytes(question, shard));
        pools.state_slots = MIN(pools.state_slots, slots);
    }
    for (const struct shard_estimate *shard = shards; shard < shards + count; shard++) {
        uint64_t bytes = cache_bytes(question, shard);
        int32_t pages = bytes > 0 ? pool_size_pages(&shard->footprint.units, bytes, pools.state_slots) : 0;
        pools.pages = MIN(pools.pages, pages);
    }
    return pools.pages > 0 ? pools : (struct pools){0};
}

static struct pools fill_replica(const struct question *question, const struct layout *layout,
                                 int32_t first_device, struct shard_estimate *shards)
{
    const struct hardware *hardware = &question->hardware;
    const struct device_figures *devices = hardware->devices + first_device;
    for (int32_t i = 0; i < layout_shards(layout); i++)
        shards[i].budget_bytes =
            hardware->on_gpu
                ? cuda_usable_bytes(devices[i].memory, question->setup.options.compute.gpu_memory_utilization)
                : devices[i].memory.free_bytes;
    struct pools pools = smallest_pools(question, shards, layout_shards(layout));
    for (int32_t i = 0; i < layout_shards(layout); i++) {
        const struct footprint *footprint = &shards[i].footprint;
        shards[i].kv_bytes = (uint64_t)pools.pages * footprint->units.page_bytes;
        shards[i].state_bytes = (uint64_t)pools.state_slots * footprint->units.state_bytes;
        shards[i].memory_bytes = footprint->weight_bytes + footprint->scratch_bytes + shards[i].kv_bytes +
                                 shards[i].state_bytes +
                                 (hardware->on_gpu ? devices[i].memory.reserved_bytes : PROCESS_BYTES);
        shards[i].sent_bytes = speed_sent_bytes(question, layout, footprint);
    }
    return pools;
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

struct trial {
    const struct question *question;
    struct estimate *estimate;
};

/* Of the first replica. */
static int32_t longest_context(void *context, int32_t team_shards)
{
    const struct trial *trial = context;
    struct estimate *estimate = trial->estimate;
    struct error unused; /* the estimate proper meets it again */
    estimate->layout.team_shards = team_shards;
    if (!find_footprints(trial->question, estimate, &unused))
        return 0;
    struct pools pools = fill_replica(trial->question, &estimate->layout, 0, estimate->shards);
    return cache_groups_longest_context(&estimate->shards->footprint.groups, pools.pages,
                                        limits_context(&trial->question->setup));
}

/* Leaves the estimate with its teams, and with the footprints that go with them. */
static bool choose_teams(const struct question *question, struct estimate *estimate, struct error *error)
{
    struct link_setup setup = question->setup;
    setup.options.layout = estimate->layout;
    int32_t size = team_size_choose(
        &setup, (struct context_estimator){longest_context, &(struct trial){question, estimate}});
    estimate->layout.team_shards = size;
    return find_footprints(question, estimate, error);
}

bool estimate_layout(const struct question *question, const struct layout *layout, int32_t replicas,
                     struct estimate *estimate, struct error *error)
{
    const struct engine_options *engine = &question->setup.options;
    int32_t count = layout_shards(layout);
    *estimate =
        (struct estimate){.layout = *layout,
                          .replicas = replicas,
                          .declines_teams = layout->team_shards == 1,
                          .shards = memory_new((size_t)count * (size_t)replicas, sizeof *estimate->shards),
                          .kv_tokens = INT64_MAX,
                          .state_slots = INT32_MAX,
                          .fits = true};
    if (!choose_teams(question, estimate, error))
        return false;
    layout = &estimate->layout;
    struct speed all = {0};
    int32_t all_sequences = 0;
    for (int32_t first = 0; first < count * replicas; first += count) {
        const struct cache_groups *groups = &estimate->shards[first].footprint.groups;
        struct pools pools = fill_replica(question, layout, first, estimate->shards + first);
        int64_t tokens = tokens_held(groups, pools.pages, question->sequence_length);
        int32_t longest = MAX(question->sequence_length, engine->max_context);
        estimate->kv_tokens = MIN(estimate->kv_tokens, tokens);
        estimate->state_slots = MIN(estimate->state_slots, pools.state_slots);
        estimate->fits &= cache_groups_most_pages(groups, longest, CACHE_CHUNK_ROWS) <= pools.pages;
        if (!estimate->fits)
            continue;
        int32_t sequences =
            (int32_t)MIN(tokens / ROUND_UP((int64_t)question->sequence_length, KV_PAGE_TOKENS),
                         link_most_running(engine->max_sequences, pools.state_slots));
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
