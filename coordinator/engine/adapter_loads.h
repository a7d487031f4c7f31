/* Carries out what a replica's scheduler decides about its adapter slots: asks the shards for each load,
 * gathers their answers, and fails the generations of an adapter that cannot be loaded. Loop thread only. */
#pragma once

#include "coordinator/engine/routing.h"

struct resident {
    struct adapter *adapter; /* NULL if the slot is empty */
    int32_t unanswered;      /* shards that are still loading it */
    int32_t failures;
    struct adapter_answer *first_failure;
};

/* A ready replica's. Others may read it. */
struct adapter_loads {
    struct resident *slots;
    int32_t slot_count;
    uint64_t begun;
    uint64_t last_begun; /* the router's count at the last of them */
};

struct adapter_loads *adapter_loads_create(int32_t slot_count);
void adapter_loads_destroy(struct adapter_loads *loads);

/* Before each round of plans. */
void adapter_loads_begin(struct router *router, const struct replica *replica);
/* False if it answers no load. */
bool adapter_loads_take(struct router *router, const struct replica *replica,
                        const struct adapter_answer *answer);
/* After a replica's generations were evacuated. An adapter that was being loaded at several deaths in a row
 * is taken for their cause: returns whether there was one, and fails its generations. */
bool adapter_loads_blame(struct router *router, const struct replica *replica);
