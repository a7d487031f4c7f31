#include "coordinator/engine/routing.h"

#include "coordinator/engine/adapter_loads.h"

#define DEATHS_TO_SUSPECT 2
#define DEATHS_TO_BLAME 2
/* A cached prefix justifies a busier replica: one more generation for each this many cached tokens. */
#define TOKENS_PER_GENERATION 64
/* A resident adapter justifies this many more generations. */
#define GENERATIONS_PER_LOAD 4

static bool is_suspect(const struct generation *generation)
{
    return generation->placement.deaths >= DEATHS_TO_SUSPECT &&
           generation->token_count == generation->placement.tokens_at_death;
}

/* Returns NULL if no replica can take the generation. */
static struct replica *choose_replica(const struct router *router, const struct generation *generation)
{
    if (router->admittance == ADMIT_NONE ||
        (router->admittance == ADMIT_TRIALS && !generation->placement.is_trial))
        return NULL;
    struct replica *best = NULL;
    int64_t least = INT64_MAX;
    bool several = TAILQ_FIRST(router->replicas) != TAILQ_LAST(router->replicas, replica_list);
    struct replica *replica;
    TAILQ_FOREACH (replica, router->replicas, all) {
        if (!replica->scheduler || (router->on_trial && router->on_trial->placement.replica == replica))
            continue;
        int64_t cost = (int64_t)replica->generations * TOKENS_PER_GENERATION;
        if (several)
            cost -= scheduler_cached_tokens(replica->scheduler, &generation->sequence);
        uint64_t adapter = generation->sequence.request.adapter;
        bool must_load = adapter && !scheduler_holds_adapter(replica->scheduler, adapter);
        if (must_load)
            cost += (int64_t)GENERATIONS_PER_LOAD * TOKENS_PER_GENERATION;
        /* On a tie replicas take turns at loading, so that all their slots come into use. */
        if (!best || cost < least ||
            (cost == least && must_load && replica->adapters->last_begun < best->adapters->last_begun)) {
            least = cost;
            best = replica;
        }
    }
    return best;
}

static void place(struct router *router, struct generation *generation, struct replica *replica)
{
    if (!replica)
        return;
    generation->placement.replica = replica;
    replica->generations++;
    router->held--;
    generation_enter(generation, replica->scheduler);
}

static void hold(struct router *router, struct generation *generation)
{
    if (!generation->placement.replica)
        return;
    generation_leave(generation);
    generation->placement.replica->generations--;
    generation->placement.replica = NULL;
    router->held++;
    if (router->on_trial == generation)
        router->on_trial = NULL;
}

static void hold_all_of(struct router *router, const struct replica *replica)
{
    struct generation *generation;
    TAILQ_FOREACH (generation, &router->generations, placement.all)
        if (generation->placement.replica == replica)
            hold(router, generation);
}

void routing_hold_all(struct router *router)
{
    struct generation *generation;
    TAILQ_FOREACH (generation, &router->generations, placement.all)
        hold(router, generation);
}

void routing_add(struct router *router, struct generation *generation)
{
    TAILQ_INSERT_TAIL(&router->generations, generation, placement.all);
    /* A new generation does not overtake those that are already held. */
    if (router->held++ == 0)
        place(router, generation, choose_replica(router, generation));
}

void routing_remove(struct router *router, struct generation *generation)
{
    hold(router, generation);
    router->held--;
    TAILQ_REMOVE(&router->generations, generation, placement.all);
}

static void open_trial(struct router *router)
{
    struct generation *generation;
    TAILQ_FOREACH (generation, &router->generations, placement.all) {
        if (generation->placement.replica || !is_suspect(generation))
            continue;
        struct replica *replica = choose_replica(router, generation);
        if (replica) {
            hold_all_of(router, replica);
            place(router, generation, replica);
            router->on_trial = generation;
        }
        return;
    }
}

void routing_place_held(struct router *router)
{
    if (router->on_trial && !is_suspect(router->on_trial))
        router->on_trial = NULL;
    if (router->held == 0)
        return;
    if (!router->on_trial)
        open_trial(router);
    struct generation *generation;
    TAILQ_FOREACH (generation, &router->generations, placement.all)
        if (!generation->placement.replica && !is_suspect(generation))
            place(router, generation, choose_replica(router, generation));
}

void routing_recall_waiting(struct router *router)
{
    struct generation *generation;
    TAILQ_FOREACH (generation, &router->generations, placement.all)
        if (!generation_has_started(generation) && generation != router->on_trial)
            hold(router, generation);
}

struct generation *routing_evacuate(struct router *router, struct replica *replica)
{
    struct generation *running = NULL;
    int32_t running_count = 0;
    struct generation *generation;
    TAILQ_FOREACH (generation, &router->generations, placement.all) {
        struct placement *placement = &generation->placement;
        if (placement->replica != replica || !generation_is_in_flight(generation))
            continue;
        if (placement->tokens_at_death != generation->token_count)
            placement->deaths = placement->deaths_alone = 0;
        placement->tokens_at_death = generation->token_count;
        placement->deaths++;
        running = generation;
        running_count++;
    }
    router->replayed += (uint64_t)replica->generations;
    hold_all_of(router, replica);
    return running_count == 1 && ++running->placement.deaths_alone >= DEATHS_TO_BLAME ? running : NULL;
}
