/* Decides which replica runs each generation, and which generation is to blame when a replica dies.
 *
 * A generation whose shards die twice before it gets another token is a suspect. Suspects run one at a time,
 * each alone on a replica, until their next token clears them. A suspect that sees two such deaths while
 * running alone is the cause. */
#pragma once

#include "coordinator/cluster/replica.h"
#include "coordinator/engine/generation.h"

TAILQ_HEAD(generation_list, generation);

enum admittance {
    ADMIT_ALL,
    ADMIT_TRIALS, /* of adapters */
    ADMIT_NONE,
};

struct router {
    const struct replica_list *replicas; /* the ready ones are those with a scheduler */
    struct generation_list generations;  /* oldest first */
    int32_t held;                        /* the number of generations that are on no replica */
    enum admittance admittance;          /* which of them may be placed */
    struct generation *on_trial;
    uint64_t replayed;
    uint64_t adapter_loads; /* loads begun so far, on all replicas */
};

/* Puts the generation on the least busy replica, favouring one that has its prefix cached or its adapter
 * loaded. If none can take it, it is held. */
void routing_add(struct router *router, struct generation *generation);
void routing_remove(struct router *router, struct generation *generation);

/* Places the held generations, as far as ready replicas and suspects allow. Cheap when there is nothing to
 * do. */
void routing_place_held(struct router *router);
/* Takes back the generations that have not started, so that an idle replica gets its share of them. */
void routing_recall_waiting(struct router *router);
/* Takes all generations off a dead replica and holds them. Returns the one to blame, or NULL. */
struct generation *routing_evacuate(struct router *router, struct replica *replica);
/* Holds every generation, with no blame. Their complete pages stay in the prefix caches. */
void routing_hold_all(struct router *router);
