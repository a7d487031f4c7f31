#include "shard/serve/team.h"

#include <stdlib.h>

#include "shard/memory/footprint.h"
#include "shard/memory/limits.h"
#include "shard/memory/team_size.h"

struct trial {
    const struct link_setup *setup;
    enum dtype checkpoint_dtype;
    struct backend *backend;
    struct collectives *stage;
};

/* As `kv_cache_size` and `kv_cache_create` will find it, but from an estimate of what the weights leave. */
static int32_t longest_context(void *context, int32_t team_shards)
{
    const struct trial *trial = context;
    struct backend *backend = trial->backend;
    struct collectives *job = collectives_job(trial->stage);
    struct link_setup *setup = memory_duplicate(trial->setup, 1, sizeof *setup);
    setup->options.layout.team_shards = team_shards;
    struct footprint footprint;
    struct error unused;
    uint64_t room = backend->ops->memory_available(backend);
    bool known =
        footprint_of(setup, trial->checkpoint_dtype, !backend->host_memory, job->rank, &footprint, &unused);
    room -= MIN(room, footprint.weight_bytes + footprint.scratch_bytes);
    const struct pool_units *units = &footprint.units;
    uint64_t bytes =
        pool_size_bytes(&setup->options, units, room, backend->host_memory ? trial->stage->seats : 0);
    int32_t slots = collectives_least(job, pool_size_slots(&setup->options, units, bytes));
    int32_t pages = collectives_least(job, known ? pool_size_pages(units, bytes, slots) : 0);
    free(setup);
    return cache_groups_longest_context(&footprint.groups, pages, limits_context(trial->setup));
}

int32_t team_choose(const struct link_setup *setup, enum dtype checkpoint_dtype, struct backend *backend,
                    struct collectives *stage)
{
    struct trial trial = {setup, checkpoint_dtype, backend, stage};
    return team_size_choose(setup, (struct context_estimator){longest_context, &trial});
}
