/* Carries out the adapter loads that a replica's scheduler decides on: sends each to the shards, collects
 * their answers, and fails the generations of an adapter that cannot be loaded. Event loop only. */
#pragma once

#include "coordinator/engine/routing.h"

struct resident {
    struct adapter *adapter; /* NULL if the slot is empty */
    int32_t unanswered;      /* shards that are still loading it */
    int32_t failures;
    struct adapter_answer *first_failure;
};

/* The adapter slots of a ready replica. Other modules may read this struct. */
struct adapter_loads {
    struct resident *slots;
    int32_t slot_count;
    uint64_t begun;
    uint64_t last_begun; /* `router.adapter_loads` when this replica's latest load began */
};

struct adapter_loads *adapter_loads_create(int32_t slot_count);
void adapter_loads_destroy(struct adapter_loads *loads);

/* Starts the loads that the scheduler wants. Call it before each round of plans. */
void adapter_loads_begin(struct router *router, const struct replica *replica);
/* Returns false if the answer matches no load. */
bool adapter_loads_take(struct router *router, const struct replica *replica,
                        const struct adapter_answer *answer);
/* Call after `routing_evacuate`. An adapter that was being loaded at several consecutive replica losses is
 * taken to be their cause. Returns whether there was one, and fails its generations. */
bool adapter_loads_blame(struct router *router, const struct replica *replica);
