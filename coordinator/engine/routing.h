/* Which replica runs which generation, and which generation is to blame for a replica's death.
 *
 * A generation whose shards die twice before it gets another token is a suspect. Suspects run one at a time,
 * each alone on a replica, until their next token clears them. One that sees two such deaths alone is the
 * cause. */
#pragma once

#include "coordinator/cluster/replica.h"
#include "coordinator/engine/generation.h"

TAILQ_HEAD(generation_list, generation);

struct router {
    const struct replica_list *replicas; /* those with a scheduler are ready */
    struct generation_list generations;  /* oldest first */
    int32_t held;                        /* generations that are on no replica */
    struct generation *on_trial;
    uint64_t replayed;
    uint64_t adapter_loads; /* begun on any replica */
};

/* Puts it on the replica with the least to do for it, or holds it. */
void routing_add(struct router *router, struct generation *generation);
void routing_remove(struct router *router, struct generation *generation);

/* Places what is held, as far as replicas and trials allow. Cheap when there is nothing to do. */
void routing_place_held(struct router *router);
/* Holds what has not started yet, so that an idle replica gets its share. */
void routing_recall_waiting(struct router *router);
/* Holds all of a dead replica's generations. Returns the one to blame, or NULL. */
struct generation *routing_evacuate(struct router *router, struct replica *replica);
