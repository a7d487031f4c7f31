#include "coordinator/engine/adapter_loads.h"

#include <stdlib.h>

#include "base/log.h"

/* A request that kills shards is isolated after two deaths, so a third is not its doing. */
#define DEATHS_TO_BLAME 3

struct adapter_loads *adapter_loads_create(int32_t slot_count)
{
    struct adapter_loads *loads = memory_new(1, sizeof *loads);
    *loads = (struct adapter_loads){.slots = memory_new((size_t)slot_count, sizeof(struct resident)),
                                    .slot_count = slot_count};
    return loads;
}

static void vacate(struct resident *resident)
{
    adapter_release(resident->adapter);
    free(resident->first_failure);
    *resident = (struct resident){0};
}

void adapter_loads_destroy(struct adapter_loads *loads)
{
    for (int32_t i = 0; i < loads->slot_count; i++)
        vacate(&loads->slots[i]);
    free(loads->slots);
    free(loads);
}

/* The first generation on `replica` that uses the adapter; with `replica` NULL, the first held one. */
static struct generation *first_user(const struct router *router, const struct replica *replica, uint64_t key)
{
    struct generation *generation;
    TAILQ_FOREACH (generation, &router->generations, placement.all)
        if (generation->sequence.request.adapter == key && generation->placement.replica == replica)
            break;
    return generation;
}

void adapter_loads_begin(struct router *router, const struct replica *replica)
{
    for (struct adapter_load load; scheduler_next_load(replica->scheduler, &load);) {
        struct adapter *adapter = first_user(router, replica, load.adapter)->adapter;
        struct resident *resident = &replica->adapters->slots[load.slot];
        vacate(resident);
        *resident = (struct resident){.adapter = adapter_keep(adapter), .unanswered = replica->group->count};
        struct link_adapter order = adapter_order(adapter, load.slot + 1);
        shard_group_load_adapter(replica->group, &order);
        replica->adapters->begun++;
        replica->adapters->last_begun = ++router->adapter_loads;
    }
}

/* A generation's owner may cancel others when it fails, so the search restarts after each. */
static void fail_users(struct router *router, const struct replica *replica, const struct adapter *adapter,
                       enum finish_reason finish, struct error *error)
{
    error_prefix(error, "the adapter `%s` cannot be loaded", adapter->name);
    log_warning("%s", error->message);
    for (struct generation *generation; (generation = first_user(router, replica, adapter->key));)
        generation_fail(generation, finish, error->message);
}

static void end_load(struct router *router, const struct replica *replica, int32_t slot)
{
    struct resident *resident = &replica->adapters->slots[slot];
    resident->adapter->deaths = 0;
    scheduler_end_load(replica->scheduler, slot, resident->failures == 0);
    if (resident->failures == 0)
        return;
    struct adapter_answer *failure = resident->first_failure;
    const struct link_identity *shard = &failure->member->identity;
    if (resident->failures < replica->group->count)
        error_prefix(&failure->reason, "shard %d on %s", shard->rank, shard->host);
    fail_users(router, replica, resident->adapter,
               failure->loaded.outcome == ADAPTER_CHANGED ? FINISH_FAILED : FINISH_REFUSED, &failure->reason);
    vacate(resident);
}

bool adapter_loads_take(struct router *router, const struct replica *replica,
                        const struct adapter_answer *answer)
{
    if (answer->loaded.slot < 1 || answer->loaded.slot > replica->adapters->slot_count)
        return false;
    int32_t slot = answer->loaded.slot - 1;
    struct resident *resident = &replica->adapters->slots[slot];
    if (resident->unanswered == 0 || resident->adapter->key != answer->loaded.ticket)
        return false;
    if (answer->loaded.outcome != ADAPTER_LOADED && resident->failures++ == 0)
        resident->first_failure = memory_duplicate(answer, 1, sizeof *answer);
    if (--resident->unanswered == 0)
        end_load(router, replica, slot);
    return true;
}

bool adapter_loads_blame(struct router *router, const struct replica *replica)
{
    bool found = false;
    for (int32_t i = 0; i < replica->adapters->slot_count; i++) {
        const struct resident *resident = &replica->adapters->slots[i];
        if (resident->unanswered == 0 || ++resident->adapter->deaths < DEATHS_TO_BLAME)
            continue;
        struct error error;
        error_format(&error, "the shards died %d times while loading it: %s", resident->adapter->deaths,
                     replica->last_failure.message);
        fail_users(router, NULL, resident->adapter, FINISH_FAILED, &error);
        found = true;
    }
    return found;
}
