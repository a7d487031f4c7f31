/* A shard's state slots: one array of [slots, its recurrent layers, floats], so one copy moves a state. */
#pragma once

#include "shard/models/model.h"

/* The memory lives as long as the back end. */
struct state_pool {
    float *values; /* NULL if the shard has no recurrent layer, or no head of one */
    size_t slot_floats;
};

/* Makes the pool, and gives each of the model's recurrent layers its place in it. False if the device is out
 * of memory. */
bool state_pool_create(struct state_pool *pool, struct model *model, int32_t slots);

/* Makes the copies one after the other. Call it between steps. */
void state_pool_copy(const struct state_pool *pool, struct backend *backend, const struct page_copy *copies,
                     size_t count);
