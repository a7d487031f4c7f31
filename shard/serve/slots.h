/* A shard's copy of the running sequences. It applies each plan's changes, and spells the plan out as a
 * batch. */
#pragma once

#include "comm/link/plan.h"
#include "kernels/ops.h"
#include "shard/serve/page_tables.h"

struct slots;

struct slots *slots_create(int32_t count, const struct link_ready *limits, int32_t vocabulary_size,
                           int32_t adapter_slots);
void slots_destroy(struct slots *slots);

/* The batch is valid until the next call. The coordinator validates requests, so a plan that breaks a limit
 * aborts. */
const struct batch *slots_apply(struct slots *slots, const struct plan *plan);

/* What a drafter needs to know of an occupied slot. */
struct slot_view {
    struct sampling sampling;
    struct held_pages held;
};

struct slot_view slots_view(const struct slots *slots, int32_t slot);
